"""The rows of a CSV or TSV file, whichever delimiter it has."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from lightning_debias.errors import InputError
from lightning_debias.files.text import read_text

Row = tuple[int, list[str]]

SAMPLE = 60
"""The rows at the top of a file, from which its delimiter and header are settled."""
_DELIMITERS = "\t,;| "  # In order of preference. The last stands for any run of spaces.
_PADDED_QUOTES = re.compile(r'(?<![^,;|\s])("[^"]*(?:""[^"]*)*")(?: +(?=[,;|\t\r\n]))?')


def read_rows(file: Path, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    """Yield the rows that are not blank: the line on which each ends, and its stripped cells.

    The delimiter is the one that lays bare a header, or else splits most rows alike.
    ``csv.Sniffer`` cannot tell it from the separator in a list of labels, or see past a title.
    """
    text = read_text(file).rstrip(" \r\n").removesuffix("\n```")
    text = re.sub(r"\A(sep=.(?=\s)|```\w*)", "", text)  # Excel's hint, or Markdown.
    if '" ' in text:  # Spaces after a closing quote are a fault to csv, but not to a reader.
        text = _PADDED_QUOTES.sub(r"\1", text)
    content = text.encode()  # A StringIO would take four bytes a character.

    def fit(delimiter: str) -> tuple[bool, float]:
        rows = []
        with suppress(InputError):
            rows = [cells for _, cells in islice(_rows(file, content, delimiter, False), SAMPLE)]
        wide = [cells for cells in rows if len(cells) > 1]
        even = max(Counter(map(len, wide)).values(), default=0)
        share = (len(wide) + even) / (len(rows) or 1)
        # Spaces also split titles and lists of labels, so they count only if nothing else does.
        return (False, share / 4) if delimiter == " " else (any(map(is_header, wide)), share)

    return _rows(file, content, max(_DELIMITERS, key=fit), strict=True)


def _rows(file: Path, content: bytes, delimiter: str, strict: bool) -> Iterator[Row]:
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    done = 0
    try:
        for row in reader:
            cells, done = list(map(str.strip, row)), reader.line_num
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield done, cells
    except csv.Error as error:
        message = f"{file}, line {done + 1}: {error}. Is a quotation mark left open?"
        raise InputError(message) from error
