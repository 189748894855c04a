"""Write files whole or not at all, and CSV files in which names stay text."""

import csv
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_debias.errors import InputError

# Names that already begin with apostrophes gain one too, so that removing one undoes the escape.
_FORMULA = re.compile(r"'*([\t\r]|\s*[=+\-@])")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft beside ``path``, which replaces it only once it is written whole."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file.")
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if draft.exists():
            draft.unlink()


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def with_nulls(value: Any) -> Any:
    """Return plain values with None for NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: with_nulls(own) for key, own in value.items()}
    if isinstance(value, list):
        return [with_nulls(own) for own in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_csv(path: Path, rows: Iterable[Sequence[str | float]]) -> None:
    """Write UTF-8 rows as they come. Text that would be a formula gets a leading apostrophe."""
    with (
        replacing(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows([_as_cell(value) for value in row] for row in rows)


def _as_cell(value: str | float) -> str | float:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def unescape(cell: str) -> str:
    """Return the name that ``write_csv`` was given for a cell."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
