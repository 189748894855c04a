"""How a comparison calls ``lightning fit``."""

import io
import json
import math
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import yaml

from lightning_debias.errors import InputError
from lightning_debias.workflows.comparing.layers import Layer

Fit = Callable[[list[str]], None]
"""Runs ``lightning fit`` with these arguments, and raises ``InputError`` for a user's mistake."""


def fit_in_subprocess(args: list[str]) -> None:
    """Run the command in a new process, which DDP can copy for its other ranks."""
    asks = "--print_config" in args
    command = [sys.executable, "-m", "lightning_debias", "fit", *args]
    with subprocess.Popen(command, stdout=subprocess.PIPE if asks else None, text=True) as child:
        try:
            print(child.communicate()[0] or "", end="")
        except BaseException:
            child.terminate()  # It would otherwise train on, in a folder that is no longer locked.
            raise
    if child.returncode:
        raise InputError(f"`lightning fit` ended with status {child.returncode}, as shown above.")


def arguments(layers: Sequence[Layer], flags: Mapping[str, Any]) -> list[str]:
    """Return the command line of some layers, and of the flags that override them."""
    texts = {name: own if isinstance(own, str) else _inline(own) for name, own in flags.items()}
    configs = [f"--config={_inline(layer)}" for layer in layers]
    return [*configs, *(f"--{name}={text}" for name, text in texts.items())]


def resolved(fit: Fit, args: list[str]) -> dict[str, Any]:
    """Return every setting of a run, as the command understands them. This also checks them."""
    with redirect_stdout(io.StringIO()) as printed:
        try:
            fit([*args, "--print_config"])
        except SystemExit as stop:  # In this process, that is how printing ends.
            if stop.code:
                raise
    settings: dict[str, Any] = yaml.safe_load(printed.getvalue())
    return settings


def as_stored(value: Any) -> Any:
    """Return a value as JSON would give it back."""
    return json.loads(json.dumps(value, default=str))


def _inline(value: Any) -> str:
    text = yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=math.inf)
    return text.removesuffix("...\n").strip()
