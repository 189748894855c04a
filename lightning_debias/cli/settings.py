"""Put a command's sources of settings in order: a checkpoint, config files and flags."""

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from lightning_debias.checkpoints.checkpoint import Checkpoint
from lightning_debias.errors import InputError
from lightning_debias.files.examples import locate_example

_NETWORK = ("backbone", "backbone_args", "head", "pretrained", "init_from")
_FROM_THE_DATA = ("classes", "image_size")


def find_ckpt_path(args: list[str]) -> str | None:
    """Return the checkpoint that a flag names, or else the last config file to name one."""
    path: str | None = _separate(args)[1] or in_configs(args, "ckpt_path")
    return path


def in_configs(args: list[str], key: str) -> Any:
    """Return a top-level setting from the last config file that has it, or None."""
    for config in reversed(_separate(args)[0]):
        with suppress(OSError, yaml.YAMLError, KeyError, TypeError):  # The real parser reports it.
            text = config if config.startswith("{") else Path(config).read_bytes()
            if (value := yaml.safe_load(text)[key]) is not None:
                return value
    return None


def flags_last(args: list[str]) -> list[str]:
    """Return ``args`` in the order in which a flag overrides every config file."""
    configs, path, flags = _separate(args)
    ckpt_path = [f"--ckpt_path={path}"] if path else []
    return [*(f"--config={config}" for config in configs), *flags, *ckpt_path]


def with_run_config(args: list[str], ckpt_path: Path) -> list[str]:
    """Return ``args`` with the config of the run that is resumed, if they name no other."""
    saved = ckpt_path.absolute().parent.parent / "config.yaml"
    if _separate(args)[0]:
        return args
    if not saved.is_file():
        raise InputError(f"To resume, give the run's --config too. There is none at {saved}.")
    return [f"--config={saved}", *args]


def with_checkpoint_settings(args: list[str], checkpoint: Checkpoint, path: str) -> list[str]:
    """Return ``args`` with the checkpoint's settings worked in.

    In rising precedence: the checkpoint's other settings; config files; the checkpoint's network
    and preprocessing, which the weights depend on; flags.
    """
    configs, _, flags = _separate(args)
    model = {k: v for k, v in checkpoint.arguments.items() if k not in _FROM_THE_DATA}
    network = {key: model.pop(key) for key in _NETWORK if key in model}
    if network.get("head") is None:
        network.pop("head", None)
    if _holds_tensor(model.get("loss")):
        del model["loss"]  # No config can state it. The command restores it afterwards.
    data = checkpoint.data_settings
    if any(flag.startswith(("--data.val_split", "--data.val_fraction")) for flag in flags):
        data = data | {"val_split": None, "val_fraction": None}
    saved = checkpoint.record.preprocessing
    steps = {key: getattr(saved, key) for key in ("image_size", "resize", "mean", "std")}
    layers = [
        _dump({"model": model, "data": data}),
        *configs,
        _dump({"model": network, "data": steps}),
    ]
    return [*(f"--config={layer}" for layer in layers), *flags, f"--ckpt_path={path}"]


def _holds_tensor(spec: dict[str, Any] | None) -> bool:
    return any(isinstance(value, Tensor) for value in (spec or {}).get("init_args", {}).values())


def _dump(settings: dict[str, Any]) -> str:
    return json.dumps(settings, default=lambda tensor: tensor.tolist())


def _separate(args: list[str]) -> tuple[list[str], str | None, list[str]]:
    parser = argparse.ArgumentParser(prog="lightning", add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    parser.add_argument("--ckpt_path")
    known, flags = parser.parse_known_args(args)
    configs = [locate_example(config) for config in known.config]
    return configs, None if known.ckpt_path == "null" else known.ckpt_path, flags
