"""The CSV file of pairs: the columns ``biased`` and ``context``, and any others."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from lightning_debias.bias.discovery import BiasedPair
from lightning_debias.errors import InputError
from lightning_debias.files.names import tidy_name
from lightning_debias.files.tables import read_rows
from lightning_debias.files.writing import unescape, write_csv

_COLUMNS = ("biased", "context")


def write_pairs(path: str | Path, pairs: Iterable[BiasedPair], classes: Sequence[str]) -> None:
    """Write discovered pairs by name, with their bias and the images that it was measured on."""
    rows = [
        (classes[pair.biased], classes[pair.context], pair.bias, pair.cooccur, pair.exclusive)
        for pair in pairs
    ]
    write_csv(Path(path), [(*_COLUMNS, "bias", "cooccur_images", "exclusive_images"), *rows])


def read_pairs(path: str | Path) -> list[tuple[str, str]]:
    """Return a file's (biased, context) names. Whatever stands above the header is skipped."""
    rows = read_rows(Path(path), lambda cells: bool(_places(cells)))
    if not (places := next(filter(None, (_places(cells) for _, cells in rows)), None)):
        raise InputError(f"{path} needs a header with the columns biased and context.")
    pairs = []
    for line, cells in rows:
        biased, context = (tidy_name(unescape("".join(cells[p : p + 1]))) for p in places)
        if not (biased and context):
            raise InputError(f"{path}, line {line}: expected two class names, but found {cells}.")
        pairs.append((biased, context))
    if not pairs:
        raise InputError(f"{path} lists no pairs.")
    return pairs


def _places(cells: list[str]) -> list[int]:
    """Return where a header has the two columns, or nothing if the row is no header."""
    header = [tidy_name(cell).casefold() for cell in cells]
    return list(map(header.index, _COLUMNS)) if set(_COLUMNS) <= set(header) else []
