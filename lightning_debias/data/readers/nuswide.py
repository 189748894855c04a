"""NUS-WIDE's official files, in which only the line number ties a label to its photo."""

from functools import partial
from pathlib import Path

import numpy as np

from lightning_debias.data.cache import Parsed, Targets, cached
from lightning_debias.data.readers.base import Found, as_table, blank_targets, find_files
from lightning_debias.data.readers.locate import locate
from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError
from lightning_debias.files.text import read_lines, read_text
from lightning_debias.runtime.notes import announce
from lightning_debias.runtime.progress import tracked

_CLASSES = "Concepts81.txt"
_SPLITS = {"train": "Train", "test": "Test"}
_FLAGS = {"0": 0, "1": 1}


def find(path: Path, options: ReadOptions) -> Found | None:
    """Recognise the three archives, however deep each was unpacked."""
    if path.name == _CLASSES:
        root = path.parent.parent if path.parent.name == "ConceptsList" else path.parent
    elif find_files(path, *(f"{above}{_CLASSES}" for above in ("", "*/", "*/*/"))):
        root = path
    else:
        return None
    patterns = [f"{'*/' * depth}[CILT]*.txt" for depth in range(4)]
    files = {file.name.casefold(): file for file in find_files(root, *patterns)}
    classes = [name for _, name in read_lines(files[_CLASSES.casefold()])]

    def lists(part: str) -> list[Path]:
        names = [
            f"{part}Imagelist.txt",
            *(f"Labels_{c}_{part}".rstrip("_") + ".txt" for c in classes),
        ]
        found = [files.get(name.casefold()) for name in names]
        if found[0] and any(found[1:]) and not all(found):
            raise InputError(f"{root} lacks NUS-WIDE's {names[found.index(None)]}.")
        return list(filter(None, found)) if all(found) else []

    splits = {split: listed for split, part in _SPLITS.items() if (listed := lists(part))}
    if not splits and (listed := lists("")):
        splits = {"train": listed}
    if splits:
        return Found({s: partial(_read, root, classes, f, options) for s, f in splits.items()})
    if path.is_dir() and find_files(root, "*.csv"):
        return None  # nus_wid_data.csv is a table like any other.
    announce("Only NUS-WIDE's class list is here. ImageList and Groundtruth hold its labels.")
    return Found(
        {"train": partial(as_table, Parsed([], classes, blank_targets(0, len(classes))), [])}
    )


def _read(root: Path, classes: list[str], files: list[Path], options: ReadOptions) -> LabelTable:
    def parse() -> Parsed:
        names = [name for _, name in read_lines(files[0])]
        work = tracked(files[1:], len(classes), "Reading NUS-WIDE", slow=len(names) > 10_000)
        return Parsed(names, classes, np.stack([_column(f, len(names)) for f in work], axis=1))

    parsed = cached("nuswide", files, parse)
    usual = [root / "Flickr", root / "images"]
    return as_table(parsed, locate(parsed.names, usual, root, options))


def _column(file: Path, photos: int) -> Targets:
    values = read_text(file).split()
    if len(values) != photos:
        raise InputError(f"{file} has {len(values):,} labels, but the list has {photos:,} photos.")
    column = np.array([_FLAGS.get(value, -1) for value in values], np.int8)
    # One line of the published Labels_lake_Train.txt is reported to be damaged.
    if len(strange := np.flatnonzero(column < 0)):
        fault = f"{file}, label {strange[0] + 1:,}: {values[strange[0]]!r} is neither 0 nor 1"
        if len(strange) > max(1, photos // 1000):
            raise InputError(f"{fault}, and nor are {len(strange) - 1:,} more.")
        announce(f"{fault}, so it is unknown ({len(strange)} such in the file).")
    return column
