"""``lightning compare``."""

import argparse
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml

from lightning_debias.cli.mistakes import as_input_error
from lightning_debias.cli.training import fit_settings, run_training_command
from lightning_debias.errors import InputError
from lightning_debias.training.classifier import MultiLabelClassifier
from lightning_debias.workflows import compare
from lightning_debias.workflows.comparing.commands import fit_in_subprocess
from lightning_debias.workflows.comparing.layers import flags_as_settings

# Branching resumes a run in another folder and with other callbacks, on purpose.
_NEEDLESS_WARNINGS = (
    "The dirpath has changed",
    "Be aware that when using `ckpt_path`",
    "The number of training batches",
)


def run_compare(args: list[str], model_class: type[MultiLabelClassifier] | None) -> None:
    """Run the command."""
    given, flags = _parser().parse_known_args(args)
    only = given.only and [name.strip() for name in given.only.split(",")]
    try:
        pairs = yaml.safe_load(given.pairs) if (given.pairs or "").startswith("[") else given.pairs
    except yaml.YAMLError as error:
        raise InputError("--pairs is not a list such as '[[skis, person]]'.") from error
    options, fit = flags_as_settings(flags), partial(fit_here_or_with_ddp, model_class)
    with _quiet():
        result = compare(given.config, given.out, pairs, only, given.seed, given.runs, options, fit)
    print(f"{result}\n\nReport: {Path(given.out, 'report.html')}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning compare",
        description="Train several methods on equal terms, and say which to use.",
        epilog="Any --data, --model or --trainer option of fit, such as --data.root, goes to every "
        "run. Run the same command again to continue.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", required=True, help="Such as examples/compare_voc.yaml.")
    parser.add_argument("--out", required=True, help="The report's folder. Jobs can share one.")
    parser.add_argument("--pairs", help="A CSV file, a preset or a list, for the recipe's pairs.")
    parser.add_argument("--only", metavar="A,B", help="The methods to train in this job.")
    parser.add_argument("--seed", type=int, help="The one seed to train in this job.")
    parser.add_argument("--runs", help="Where the checkpoints go, or are. By default, OUT/runs.")
    return parser


def fit_here_or_with_ddp(model_class: type[MultiLabelClassifier] | None, args: list[str]) -> None:
    """Train in this process, unless DDP would start copies of it."""
    if "--print_config" not in args and _needs_ddp(fit_settings(model_class, args)):
        if model_class is not None:
            raise InputError("With a subclass, compare trains on one device: --trainer.devices 1.")
        return fit_in_subprocess(args)
    with as_input_error():
        run_training_command("fit", args, model_class)


def _needs_ddp(settings: dict[str, Any]) -> bool:
    trainer = settings["trainer"]
    if trainer["num_nodes"] > 1:
        raise InputError("compare runs on one node. Give each node a job, with --only or --seed.")
    devices = trainer["devices"]
    if devices in ("auto", -1):
        devices = 1 if trainer["accelerator"] == "cpu" else max(torch.cuda.device_count(), 1)
    count = len(devices) if isinstance(devices, list) else devices
    return str(count) != "1" or trainer["strategy"] != "auto"


@contextmanager
def _quiet() -> Iterator[None]:
    """Leave out the notes that Lightning would repeat for each run."""
    loggers = {
        log: log.level for log in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric"))
    }
    try:
        with warnings.catch_warnings():
            for message in _NEEDLESS_WARNINGS:
                warnings.filterwarnings("ignore", message)
            for log in loggers:
                log.setLevel(logging.WARNING)
            yield
    finally:
        for log, level in loggers.items():
            log.setLevel(level)
