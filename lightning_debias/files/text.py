"""Read text files as people save them."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from bs4 import UnicodeDammit

from lightning_debias.errors import InputError
from lightning_debias.runtime.notes import announce

MAX_BYTES = 4 << 30


@dataclass
class Decoding:
    """How the text files of one data set are decoded.

    Attributes:
        encoding: What the user has stated, if anything.
        remedy: What to do about a file that is in another encoding.
        noted: The kinds of file whose encoding has been announced: a folder may hold thousands.
    """

    encoding: str | None = None
    remedy: str = "save it as UTF-8"
    noted: set[Path] = field(default_factory=set)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Govern every ``read_text`` within the block."""
        token = _DECODING.set(self)
        try:
            yield
        finally:
            _DECODING.reset(token)


_DECODING: ContextVar[Decoding | None] = ContextVar("decoding", default=None)


def current_decoding() -> Decoding:
    """Return the ``Decoding`` that is applied, or the default."""
    return _DECODING.get() or Decoding()


def check_size(path: Path) -> None:
    """Raise if a label file is past the limit."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_BYTES >> 30} GB for a label file.")


def read_text(path: Path) -> str:
    """Read a text file. Any encoding but Unicode's and the stated one is announced."""
    try:
        check_size(path)
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if raw in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return ""  # UnicodeDammit takes empty text for a failure.
    decoding = current_decoding()
    expected = decoding.encoding or json.detect_encoding(raw)
    decoded = UnicodeDammit(raw, user_encodings=[expected, "utf-8", "windows-1252"])
    text, used = decoded.unicode_markup or "", decoded.original_encoding or expected
    if decoded.contains_replacement_characters or "\0" in text:
        raise InputError(f"{path} is not text in {expected}. If it is text, {decoding.remedy}.")
    is_surprise = used != expected and not used.startswith("utf")
    if is_surprise and (kind := path.with_stem("*")) not in decoding.noted:
        decoding.noted.add(kind)
        word = re.search(r"[a-zA-Z]{0,12}[^\0-\x7f][^\0-@|]{0,12}", text)
        announce(
            f"{path} is not in the encoding {expected}, so it is read as {used}. If text such as "
            f"{word and word[0]!r} looks wrong, {decoding.remedy}."
        )
    return text


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the lines that are not blank, each with its number and without the spaces round it."""
    lines = enumerate(map(str.strip, read_text(path).splitlines()), start=1)
    return [(number, line) for number, line in lines if line]
