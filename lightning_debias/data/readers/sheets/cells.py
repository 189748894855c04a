"""Turn a CSV, TSV or JSON Lines file into named columns of text."""

import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from lightning_debias.data.photos.decoding import photo_stem
from lightning_debias.data.readers.sheets.headers import IMAGE, LABELS, plain
from lightning_debias.errors import InputError, some
from lightning_debias.files.documents import load_json, parse_json
from lightning_debias.files.names import tidy_name
from lightning_debias.files.tables import SAMPLE, Row, read_rows
from lightning_debias.files.text import read_text
from lightning_debias.files.writing import unescape
from lightning_debias.runtime.notes import announce

_FOOTERS = ("total", "totals", "sum", "grandtotal")


@dataclass
class Sheet:
    """A file's cells, without the spaces round them.

    Attributes:
        file: Where they are from.
        columns: The cells under each header.
        lines: The line on which each row ends.
    """

    file: Path
    columns: dict[str, list[str]]
    lines: Sequence[int]


def read_sheet(file: Path) -> Sheet:
    """Read a table, however it was saved."""
    if file.suffix.lower() == ".json":
        records = load_json(file)
        records = records if isinstance(records, list) else [None]
        return _from_records(file, list(enumerate(records, start=1)))
    if file.suffix.lower() in (".jsonl", ".ndjson"):
        return _from_records(file, list(_json_lines(file, read_text(file))))
    header, stream = stream_rows(file)
    rows = list(stream)
    columns: dict[str, list[str]] = {name: [] for name in header}
    columns |= zip(header, map(list, zip(*(cells for _, cells in rows), strict=True)), strict=False)
    return Sheet(file, columns, [line for line, _ in rows])


def stream_rows(file: Path) -> tuple[list[str], Iterator[Row]]:
    """Return a CSV or TSV file's header, and its rows one by one, each as long as the header."""
    rows = read_rows(file, _is_header)
    if not (top := list(islice(rows, SAMPLE))):
        raise InputError(f"{file} is empty.")
    header, top = _split_header(top)
    names = [_name(cell) or f"column {number}" for number, cell in enumerate(header, start=1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{file} has more than one column named {some(repeated)}.")

    def body() -> Iterator[Row]:
        for (line, cells), (more, _) in pairwise(chain(top, rows, [(0, [])])):
            if not more and plain(next(filter(None, cells))) in _FOOTERS:
                announce(f"Line {line} of {file.name} is a total, not a photo.")
            elif len(cells) > len(names):
                raise InputError(
                    f"{file}, line {line}: found {len(cells)} cells under {len(names)} headers. A "
                    "list of labels that holds the delimiter must be in quotation marks."
                )
            elif cells != header:
                cells += [""] * (len(names) - len(cells))
                yield line, cells

    return names, body()


def _is_header(cells: list[str]) -> bool:
    return not _has_photo(cells) and any(plain(cell) in (*IMAGE, *LABELS) for cell in cells)


def _has_photo(cells: list[str]) -> bool:
    return any(photo_stem(cell) != cell for cell in cells)


def _split_header(rows: list[Row]) -> tuple[list[str], list[Row]]:
    """Return the header and the rows below it. Whatever stands above it is a title."""
    top = [cells for _, cells in rows]
    first_photo = next((n for n, cells in enumerate(top) if _has_photo(cells)), None)
    if first_photo == 0:
        return [""] * max(map(len, top)), rows
    above = top[:first_photo]
    known = [n for n, cells in enumerate(above) if _is_header(cells) and len(cells) > 1]
    if known:
        place = max(known, key=lambda n: (len(top[n]), sum(plain(c) in IMAGE for c in top[n])))
    elif first_photo:
        place = first_photo - 1
    else:
        usual = Counter(map(len, top)).most_common(1)[0][0]
        place = next(n for n, cells in enumerate(top) if len(cells) >= usual)
    header, body = top[place], top[place + 1 :]
    # CelebA and R leave the column of names without a header.
    if not known and body and all(len(c) == len(header) + 1 and _has_photo(c[:1]) for c in body):
        header = ["", *header]
    return header, rows[place + 1 :]


def _name(cell: str) -> str:
    return tidy_name(unescape(cell.strip()))


def _json_lines(file: Path, text: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if line.strip():
            yield number, parse_json(line, f"{file}, line {number}")


def _from_records(file: Path, records: list[tuple[int, Any]]) -> Sheet:
    columns: dict[str, list[str]] = {}
    for row, (number, record) in enumerate(records):
        if not isinstance(record, dict):
            raise InputError(f"{file}, record {number}: expected an object with a photo's name.")
        for name, cell in _fields(record):
            if name not in columns:
                columns[name] = [""] * len(records)
            columns[name][row] = cell
    return Sheet(file, columns, [number for number, _ in records])


def _fields(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield a record's values as cells. Nested ones get names such as ``objects.category``."""
    for key, value in record.items():
        if isinstance(value, dict) and value.keys() == {"choices"}:
            value = value["choices"]  # Label Studio writes one choice bare, and several so.
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            keys = dict.fromkeys(key for item in value for key in item)
            value = {key: [item[key] for item in value if key in item] for key in keys}
        if isinstance(value, dict):
            yield from _fields(value, f"{prefix}{_name(key)}.")
        elif isinstance(value, list):
            # Each of a photo's objects may have a list of labels.
            items = [item for part in value for item in (part if type(part) is list else [part])]
            if items:  # An empty list of objects would otherwise make a further column.
                yield prefix + _name(key), json.dumps(items)
        else:
            yield prefix + _name(key), "" if value is None else str(value).strip()
