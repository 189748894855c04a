"""The commands that need no Trainer."""

import json

from lightning_debias.cli.parser import Parser
from lightning_debias.data import ReadOptions
from lightning_debias.report.data_summary import print_data_summary
from lightning_debias.workflows import inspect, predict, write_voc_submission


def _predict(parser: Parser, args: list[str]) -> None:
    parser.add_function_arguments(predict, as_group=False)
    options = parser.parse_args(args).as_dict()
    print(f"Wrote {predict(**options):,} photos to {options['out']}.")


def _inspect(parser: Parser, args: list[str]) -> None:
    parser.add_argument("path", help="The data set's folder, or a label file.")
    parser.add_argument("--json", action="store_true", help="Print JSON, with every missing photo.")
    parser.add_class_arguments(ReadOptions, "data")
    options = parser.parse_args(args)
    summary = inspect(options.path, **options.data.as_dict())
    if options.json:
        print(json.dumps(summary, indent=2))
    else:
        print_data_summary(summary)


def _voc_submission(parser: Parser, args: list[str]) -> None:
    parser.add_function_arguments(write_voc_submission, as_group=False)
    print(f"Wrote {write_voc_submission(**parser.parse_args(args).as_dict())}.")


TOOLS = {"predict": _predict, "inspect": _inspect, "voc_submission": _voc_submission}
