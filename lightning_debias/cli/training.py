"""``lightning fit``, ``validate`` and ``test``."""

import argparse
import re
from contextlib import suppress

from lightning_debias.errors import InputError
from lightning_debias.files.documents import parse_yaml
from lightning_debias.recipes import Recipe, Run
from lightning_debias.recipes.resuming import Start
from lightning_debias.training.classifier import MultiLabelClassifier
from lightning_debias.workflows.fitting import fit
from lightning_debias.workflows.refitting import RefitOptions


def run_training_command(
    command: str, args: list[str], model_class: type[MultiLabelClassifier] | None
) -> None:
    """Run one of the three commands."""
    # These say where the other settings come from, so they are read first.
    parser = argparse.ArgumentParser(prog="lightning", add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    for name in ("--ckpt_path", "--resume"):
        parser.add_argument(name, default="null")
    given, flags = parser.parse_known_args(args)
    start = {"resume": parse_yaml(given.resume, "--resume")} if given.resume != "null" else {}
    if given.ckpt_path != "null":
        if start.get("resume") is True:
            raise InputError("Give --resume or --ckpt_path, not both.")
        start = {"ckpt_path": given.ckpt_path, "resume": False}
    shows = [flag for flag in flags if re.fullmatch(r"-h|--help|--print_config(=.*)?", flag)]
    flags = [flag for flag in flags if flag not in shows]
    recipe = Recipe([*given.config, start], flags, model_class, RefitOptions)
    if shows:
        with suppress(InputError):  # Even a recipe that lacks something can be shown.
            recipe = Start.named_by(recipe, command == "fit").recipe
        recipe.parser.parse_args([*recipe.arguments, *shows])
    elif command == "fit":
        fit(recipe)
    else:
        Run(recipe, trains=False).score("test" if command == "test" else "validate")
