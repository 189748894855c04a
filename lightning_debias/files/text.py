"""Read text files as people save them."""

import codecs
from contextlib import suppress
from pathlib import Path

from lightning_debias.errors import InputError

MAX_BYTES = 4 << 30


def check_size(path: Path) -> None:
    """Raise if a label file is past the limit."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_BYTES >> 30} GB for a label file.")


def read_text(path: Path) -> str:
    """Read a text file saved as UTF-8 or UTF-16, with or without a BOM, or as Windows-1252."""
    try:
        check_size(path)
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    encodings = ["utf-8-sig", "cp1252"]
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in raw[:2]:
        encodings = ["utf-16-le" if raw[0] else "utf-16-be"]
    for encoding in encodings:
        with suppress(UnicodeDecodeError):
            if "\0" not in (text := raw.decode(encoding)):
                return text
    raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252.")


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the lines that are not blank, each with its number and without the spaces round it."""
    lines = enumerate(map(str.strip, read_text(path).splitlines()), start=1)
    return [(number, line) for number, line in lines if line]
