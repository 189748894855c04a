"""Find the run that ``--resume`` continues."""

import argparse
from collections.abc import Callable
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info

from lightning_debias.checkpoints.checkpoint import latest_checkpoint
from lightning_debias.cli.settings import in_configs
from lightning_debias.errors import InputError
from lightning_debias.workflows.comparing.checks import callback_arguments

Settings = dict[str, Any]

# A run that differs in one of these is another experiment.
_IDENTITY = (
    "seed_everything",
    "pairs",
    "trainer.callbacks",
    "model.lr",
    "data.augment",
    "data.seed",
)


def with_latest_checkpoint(args: list[str], resolve: Callable[[list[str]], Settings]) -> list[str]:
    """Return ``args`` with the checkpoint to continue from, if they ask for it and there is one."""
    parser = argparse.ArgumentParser(prog="lightning", add_help=False, allow_abbrev=False)
    parser.add_argument("--resume", type=yaml.safe_load)
    parser.add_argument("--ckpt_path")
    flags = parser.parse_known_args(args)[0]
    if flags.ckpt_path not in (None, "null"):
        if flags.resume is True:
            raise InputError("Give --resume or --ckpt_path, not both.")
        return args
    wanted = in_configs(args, "resume") if flags.resume is None else flags.resume
    if wanted is not True or {"--print_config", "--help"} & set(args):
        return args

    settings = resolve(args)
    trainer = settings["trainer"]
    has_own = callback_arguments(settings, ModelCheckpoint) is not None
    if has_own or trainer["logger"] not in (None, True) or trainer["enable_checkpointing"] is False:
        raise InputError(
            "--resume finds only the command's own last.ckpt, so it needs the default logger and "
            "checkpoints. With yours, give --ckpt_path."
        )
    root = Path(trainer["default_root_dir"] or ".").expanduser()
    if (latest := latest_checkpoint(root)) is None:
        rank_zero_info(
            f"No run in {root.absolute()} has finished an epoch, so this one starts anew."
        )
        return args
    _check_same(settings, latest.parent.parent / "config.yaml")
    rank_zero_info(f"Resuming from {latest}.")
    return [*args, f"--ckpt_path={latest}"]


def _check_same(settings: Settings, file: Path) -> None:
    saved = yaml.safe_load(file.read_bytes())
    # A resumed run saves a hub's backbone under its architecture's name.
    named = ["model.backbone"] * (":" not in settings["model"].get("backbone", ":"))
    for name in (*_IDENTITY, *named):
        *parents, key = name.split(".")
        old, new = (reduce(getitem, parents, own).get(key) for own in (saved, settings))
        if old != new:
            raise InputError(
                f"The newest run, {file.parent}, has another {name}. Give each experiment its own "
                "--trainer.default_root_dir, or name a checkpoint with --ckpt_path."
            )
