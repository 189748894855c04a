"""The CSV file of pairs: the columns ``biased`` and ``context``, and any others."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from lightning_debias.bias.discovery import BiasedPair
from lightning_debias.errors import InputError
from lightning_debias.files.text import read_text
from lightning_debias.files.writing import unescape, write_csv

_COLUMNS = ("biased", "context")
_DELIMITERS = ",;\t|"

Rows = list[tuple[int, list[str]]]


def write_pairs(path: str | Path, pairs: Iterable[BiasedPair], classes: Sequence[str]) -> None:
    """Write discovered pairs by name, with their bias and the images that it was measured on."""
    rows = [
        (classes[pair.biased], classes[pair.context], pair.bias, pair.cooccur, pair.exclusive)
        for pair in pairs
    ]
    write_csv(Path(path), [(*_COLUMNS, "bias", "cooccur_images", "exclusive_images"), *rows])


def read_pairs(path: str | Path) -> list[tuple[str, str]]:
    """Return a file's (biased, context) names. Whatever stands above the header is skipped."""
    path = Path(path)
    text = read_text(path)
    for delimiter in _DELIMITERS:
        rows = _rows(path, text, delimiter)
        for position, (_, cells) in enumerate(rows):
            header = [cell.casefold() for cell in cells]
            if all(name in header for name in _COLUMNS):
                return _pairs(path, rows[position + 1 :], *map(header.index, _COLUMNS))
    raise InputError(f"{path} needs a header with the columns biased and context.")


def _rows(path: Path, text: str, delimiter: str) -> Rows:
    """Return the rows that are not blank, each with its line number."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [unescape(cell.strip()) for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from error
    return [(line, cells) for line, cells in rows if any(cells)]


def _pairs(path: Path, rows: Rows, biased: int, context: int) -> list[tuple[str, str]]:
    for line, cells in rows:
        if len(cells) <= max(biased, context) or not (cells[biased] and cells[context]):
            raise InputError(f"{path}, line {line}: expected two class names, but found {cells}.")
    if not rows:
        raise InputError(f"{path} lists no pairs.")
    return [(cells[biased], cells[context]) for _, cells in rows]
