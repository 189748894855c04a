"""Animals with Attributes 2: each photo has its animal's attributes."""

import os
import re
from functools import partial
from pathlib import Path

import torch

from lightning_debias.data.photos.decoding import photo_stem
from lightning_debias.data.readers.base import Found, find_files
from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError, some
from lightning_debias.files.text import read_lines
from lightning_debias.runtime.notes import announce

_MATRIX = "predicate-matrix-binary.txt"


def find(path: Path, options: ReadOptions) -> Found | None:
    """Recognise the folder Animals_with_Attributes2, or the one above it."""
    if not (found := find_files(path, _MATRIX, f"*/{_MATRIX}")):
        return None
    root = found[0].parent
    animals, attributes = _names(root / "classes.txt"), _names(root / "predicates.txt")
    matrix = [line.split() for _, line in read_lines(found[0])]
    shape = [len(attributes)] * len(animals)
    if [len(row) for row in matrix] != shape or not all(set(row) <= {"0", "1"} for row in matrix):
        raise InputError(
            f"{found[0]} should have a row for each of the {len(animals)} animals, with a 0 or 1 "
            f"for each of the {len(attributes)} attributes."
        )
    folder = Path(options.images or root / "JPEGImages")
    photos = {animal: _photos(folder / animal) for animal in animals}
    if lacking := [animal for animal, paths in photos.items() if not paths]:
        announce(f"No photos of {some(lacking, 3)} are in {folder}. Each gets one row.")
    rows = [(a, path) for a, paths in photos.items() for path in paths or [folder / a]]

    def read() -> LabelTable:
        flags = torch.tensor([list(map(int, row)) for row in matrix], dtype=torch.int8)
        targets = flags[[animals.index(animal) for animal, _ in rows]]
        return LabelTable([path for _, path in rows], attributes, targets)

    def rows_of(file: Path) -> list[int]:
        wanted = set(_names(file))
        if strange := sorted(wanted - set(animals)):
            raise InputError(f"{file} names {some(strange)}, which classes.txt does not.")
        return [row for row, (animal, _) in enumerate(rows) if animal in wanted]

    lists = {split: root / f"{split}classes.txt" for split in ("train", "test")}
    return Found.of_rows(read, {split: partial(rows_of, file) for split, file in lists.items()})


def _names(file: Path) -> list[str]:
    names = []
    for number, line in read_lines(file):
        if not (match := re.fullmatch(r"(?:\d+[\s,;]+)?([^\W\d][\w+ -]*)", line)):
            raise InputError(f"{file}, line {number}: expected a name, but found {line!r}.")
        names.append(match[1])
    return names


def _photos(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    return [folder / name for name in names if name[0] != "." and photo_stem(name) != name]
