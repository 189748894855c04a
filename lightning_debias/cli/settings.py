"""Put a command's sources of settings in order: a checkpoint, config files and flags."""

import argparse
import json
from pathlib import Path
from typing import Any

import yaml

from lightning_debias.models.checkpoint import Record

_NETWORK = ("backbone", "backbone_args", "head", "pretrained", "init_from")
_FROM_THE_DATA = ("classes", "image_size")


def find_ckpt_path(args: list[str]) -> str | None:
    """Return the checkpoint that a flag names, or else the last config file to name one."""
    configs, path, _ = _separate(args)
    for config in reversed(configs):
        if path is None:
            try:
                path = yaml.safe_load(Path(config).read_bytes()).get("ckpt_path")
            except (OSError, yaml.YAMLError, AttributeError):
                continue  # The real parser reports it.
    return path


def flags_last(args: list[str]) -> list[str]:
    """Return ``args`` in the order in which a flag overrides every config file."""
    configs, _, flags = _separate(args)
    return [*(f"--config={config}" for config in configs), *flags]


def with_checkpoint_settings(args: list[str], checkpoint: dict[str, Any], path: str) -> list[str]:
    """Return ``args`` with the checkpoint's settings worked in.

    In rising precedence: the checkpoint's other settings; config files; the checkpoint's network
    and preprocessing, which the weights depend on; flags.
    """
    configs, _, flags = _separate(args)
    model = {k: v for k, v in checkpoint["hyper_parameters"].items() if k not in _FROM_THE_DATA}
    network = {key: model.pop(key) for key in _NETWORK if key in model}
    if network.get("head") is None:
        network.pop("head", None)
    data: dict[str, Any] = next((v["settings"] for v in checkpoint.values() if _is_data(v)), {})
    saved = Record.of(checkpoint).preprocessing
    steps = {key: getattr(saved, key) for key in ("image_size", "resize", "mean", "std")}
    layers = [
        _dump({"model": model, "data": data}),
        *configs,
        _dump({"model": network, "data": steps}),
    ]
    return [*(f"--config={layer}" for layer in layers), *flags, f"--ckpt_path={path}"]


def _is_data(value: object) -> bool:
    # Lightning files a DataModule's state under its class name, which a subclass changes.
    return isinstance(value, dict) and value.keys() == {"settings", "epoch"}


def _dump(settings: dict[str, Any]) -> str:
    return json.dumps(settings, default=lambda tensor: tensor.tolist())


def _separate(args: list[str]) -> tuple[list[str], str | None, list[str]]:
    parser = argparse.ArgumentParser(prog="lightning", add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    parser.add_argument("--ckpt_path")
    known, flags = parser.parse_known_args(args)
    configs = [_locate(config) for config in known.config]
    return configs, None if known.ckpt_path == "null" else known.ckpt_path, flags


def _locate(config: str) -> str:
    """Find ``examples/...`` in the installed package when the working folder has no such file."""
    if config.startswith("examples/") and not Path(config).exists():
        package = Path(__file__).parent.parent
        for shipped in (package / config, package.parent / config):  # A wheel, or a checkout.
            if shipped.is_file():
                return str(shipped)
    return config
