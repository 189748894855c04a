"""What every reader is given, and what it provides."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError, check_choice

Difficult = Literal["unknown", "present", "absent"]

Splits = dict[str, Callable[[], LabelTable]]
"""A data set's labelled splits by name, each with the function that reads it."""


@dataclass(frozen=True)
class ReadOptions:
    """Choices that the files leave open. ``read_labels`` describes them."""

    year: int | None = None
    difficult: Difficult = "unknown"

    def __post_init__(self) -> None:
        """Check the values."""
        check_choice("difficult", self.difficult, get_args(Difficult))

    def choose_year(self, years: Collection[int], path: Path) -> int:
        """Return the release to read, of those found at ``path``."""
        if self.year is None and len(years) == 1:
            return next(iter(years))
        if self.year is None or self.year not in years:
            raise InputError(
                f"{path} holds the releases {sorted(years)}, and year is {self.year}. "
                f"Choose one, as in --data.year {min(years)}."
            )
        return self.year
