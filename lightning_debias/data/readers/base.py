"""What every reader provides, and the helpers that they share."""

import codecs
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


def read_text(path: Path) -> str:
    """Read a text file saved as UTF-8 or UTF-16, with or without a BOM, or as Windows-1252."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if wide else ["utf-8-sig", "cp1252"]:
        try:
            return raw.decode(encoding)
        except UnicodeDecodeError:
            continue
    raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252.")
