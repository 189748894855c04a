"""``lightning compare``."""

import argparse
from pathlib import Path

from lightning_debias.errors import InputError
from lightning_debias.files.documents import parse_yaml
from lightning_debias.training.classifier import MultiLabelClassifier
from lightning_debias.workflows import compare

_OPTIONS = ("--data.", "--model.", "--trainer.", "--test_data.root")


def run_compare(args: list[str], model_class: type[MultiLabelClassifier] | None) -> None:
    """Run the command."""
    given, flags = _parser().parse_known_args(args)
    given.only = given.only and [name.strip() for name in given.only.split(",")]
    given.overwrite = given.overwrite == "true"
    if (given.pairs or "").startswith("["):
        given.pairs = parse_yaml(given.pairs, "--pairs, a list such as '[[skis, person]]',")
    result = compare(**vars(given), options=_by_name(flags), model_class=model_class)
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
    parser.add_argument(
        "--overwrite",
        type=str.lower,
        choices=["true", "false"],
        help="Replace files in OUT that are not as compare wrote them.",
    )
    return parser


def _by_name(flags: list[str]) -> dict[str, str]:
    """Return the ``--name value`` and ``--name=value`` options of a command line."""
    options, words = {}, iter(flags)
    for word in words:
        name, joined, value = word.partition("=")
        given = value if joined else next(words, None)
        if not name.startswith(_OPTIONS) or given is None:
            raise InputError(
                f"Cannot use {word!r}. Beyond its own options, compare takes those of fit that "
                "begin with --data., --model. or --trainer., each with a value."
            )
        options[name[2:]] = given
    return options
