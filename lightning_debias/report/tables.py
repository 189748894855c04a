"""The table of scores that ends a run."""

import math
from collections.abc import Mapping

from rich import box
from rich.columns import Columns
from rich.console import Console
from rich.table import Table
from rich.text import Text

_COLUMNS = ("CP", "CR", "CF1", "CF1_harmonic", "OP", "OR", "OF1")


def print_scores(scores: Mapping[str, float], title: str) -> None:
    """Print the fractions that ``summarise`` returns as percentages."""
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(f"\n{title}: mAP {_percent(scores['mAP'])}", style="bold", soft_wrap=True)

    table = Table("Labels", box=box.SIMPLE_HEAD)
    for name in _COLUMNS:
        table.add_column(name.replace("_", " "), justify="right")
    for label, prefix in (("All", ""), ("Top 3", "top3_")):
        table.add_row(label, *(_percent(scores[prefix + name]) for name in _COLUMNS))
    console.print(table)

    by_class = {key.removeprefix("AP/"): ap for key, ap in scores.items() if key.startswith("AP/")}
    cells = [Text(f"{_percent(ap):>5} {name}") for name, ap in by_class.items()]
    console.print("AP by class", style="bold")
    console.print(Columns(cells, equal=True, column_first=True))
    if undefined := [name for name, ap in by_class.items() if math.isnan(ap)]:
        console.print(f"No positive image, so left out of the means: {', '.join(undefined)}.")


def _percent(fraction: float) -> str:
    return "-" if math.isnan(fraction) else f"{100 * fraction:.1f}"
