"""Tables of labels: CSV, TSV and JSON Lines, with a column of lists or a column a class."""

from bisect import bisect_right
from collections import defaultdict
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch

from lightning_debias.data.cache import Targets
from lightning_debias.data.notes import announce
from lightning_debias.data.readers.base import (
    Found,
    files_by_split,
    find_files,
    folder_split,
    split_name,
)
from lightning_debias.data.readers.locate import locate
from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.data.readers.sheets import headers
from lightning_debias.data.readers.sheets.cells import Sheet, read_sheet
from lightning_debias.data.readers.sheets.flags import NO, YES, kind_of, read_flags
from lightning_debias.data.readers.sheets.label_lists import read_lists
from lightning_debias.data.readers.sheets.roles import Roles, assign, image_column
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError, some
from lightning_debias.text_files import unescape

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
_FOLDERS = ("annotations", "labels", "anno", "metadata")


def find(path: Path, options: ReadOptions) -> Found | None:
    """Recognise one table, or a folder with a table for each split."""
    files = label_files(path)
    if not files:
        return None
    root = path.parent if path.is_file() else path
    book = _Book(
        {split: read_sheet(file) for split, file in files_by_split(files, root).items()}, options
    )
    try:
        roles = assign(book.columns, options)
        classes, targets = _labels(book, roles, options)
    except InputError as error:
        named = any(str(file) in str(error) for file in files)
        raise InputError(str(error) if named else f"In {some(files)}: {error}") from error
    splits = _splits(book, roles)
    names = [unescape(name) for name in book.columns[roles.image]]
    if "" in names:
        raise InputError(f"{book.where(names.index(''))}: the photo has no name.")
    paths = book.locate(names, splits, options)
    groups = book.columns[roles.group] if roles.group else None
    table = LabelTable(paths, classes, torch.from_numpy(targets), groups)
    rows = _rows_by_split(book, splits, names, targets, roles.is_list)
    kept = sorted(row for own in rows.values() for row in own)
    found = Found.of_rows(lambda: table, {split: partial(list, own) for split, own in rows.items()})
    return Found(found.splits, partial(table.select, torch.tensor(kept, dtype=torch.long)))


def label_files(path: Path) -> list[Path]:
    """Return the tables in a folder, or else those in its split and annotation folders."""
    if path.is_file():
        return [path] if path.suffix.lower() in (*_SUFFIXES, ".json", ".txt") else []
    below = [f for f in (*path.glob("*"), *path.glob("*/*")) if folder_split(f) and f.is_dir()]
    apart = [folder for folder in path.glob("*") if folder.name.casefold() in _FOLDERS]
    for folders in ([path], below, apart):
        files = [
            file
            for folder in sorted(folders)
            for file in find_files(folder, "*.[cCtTjJnN][sSdD]*", "list_attr_celeba.txt")
            if file.suffix.lower() in (*_SUFFIXES, ".txt") and "submission" not in file.name
        ]
        if files:
            return files
    return []


class _Book:
    """The sheets of all splits as one, so that what one shows settles the others too."""

    def __init__(self, sheets: dict[str, Sheet], options: ReadOptions) -> None:
        for split, sheet in list(sheets.items()):
            if not sheet.lines and len(sheets) == 1:
                raise InputError(f"{sheet.file} has no rows.")
            bare = sum(map(any, sheet.columns.values())) < 2 and split != "train"
            if len(sheets) > 1 and (bare or not sheet.lines):
                announce(f"{sheet.file} has no labels, so it is not read.")
                del sheets[split]
        self.sheets = sheets
        self.starts = [0, *accumulate(len(sheet.lines) for sheet in sheets.values())]
        self.columns = next(iter(sheets.values())).columns
        if len(sheets) > 1:
            self._join(options)

    def _join(self, options: ReadOptions) -> None:
        sheets = list(self.sheets.values())
        image, spelling = image_column(self.columns, options), dict[str, str]()
        parts = []
        for sheet in sheets:
            own = {image_column(sheet.columns, options): image}
            parts.append(
                {
                    own.get(name) or spelling.setdefault(name.casefold(), name): cells
                    for name, cells in sheet.columns.items()
                }
            )
        names = list(dict.fromkeys(name for part in parts for name in part))
        self.columns = {name: [] for name in names}
        for sheet, part in zip(sheets, parts, strict=True):
            if len(part) == 1:
                raise InputError(f"{sheet.file} has no column of labels.")
            if not (part.keys() - {image}) & parts[0].keys():
                raise InputError(f"{sheet.file} and {sheets[0].file} have no labels in common.")
            if lacking := [name for name in names if name not in part]:
                announce(f"{sheet.file} lacks the columns {some(lacking)}.")
            # Roboflow leaves out the classes that a split never has.
            fill = ["0" if sheet.file.name == "_classes.csv" else ""] * len(sheet.lines)
            for name, cells in self.columns.items():
                cells += part.get(name, fill)

    def where(self, row: int) -> str:
        """Return a row's file and line."""
        place = bisect_right(self.starts, row) - 1
        sheet = list(self.sheets.values())[place]
        return f"{sheet.file}, line {sheet.lines[row - self.starts[place]]}"

    def locate(self, names: list[str], splits: list[str], options: ReadOptions) -> list[Path]:
        """Return each row's photo. The splits of one file may have a folder each."""
        paths: dict[int, Path] = {}
        for sheet, start in zip(self.sheets.values(), self.starts, strict=False):
            rows = defaultdict(list)
            for row in range(start, start + len(sheet.lines)):
                rows[splits[row]].append(row)
            home = sheet.file.parent
            root = home.parent if home.name.casefold() in _FOLDERS else home
            for split, own in rows.items():
                inner = (split, f"images/{split}", "images", sheet.file.stem)
                usual = [root, home, *(root / name for name in inner)]
                found = locate([names[row] for row in own], usual, root, options, split)
                paths.update(zip(own, found, strict=True))
        return [paths[row] for row in range(len(names))]


def _labels(book: _Book, roles: Roles, options: ReadOptions) -> tuple[list[str], Targets]:
    if roles.is_list:
        (header,), photos = roles.labels, book.columns[roles.image]
        for sheet in book.sheets.values():
            if header.casefold() not in map(str.casefold, sheet.columns):
                raise InputError(f"{sheet.file} lacks the column {header!r}.")
        single = headers.plain(header) in headers.SINGLE_LABEL or len(set(photos)) < len(photos)
        classes, targets = read_lists(book.columns[header], book.where, options, single)
        if not classes:
            raise InputError(f"The column {header!r} holds no label.")
        return classes, targets
    targets = read_flags({name: book.columns[name] for name in roles.labels}, book.where, options)
    outer = {name.partition(".")[0] for name in roles.labels}
    nested = len(outer) == 1 and outer != set(roles.labels)  # As in {"labels": {"dog": 1}}.
    return [name.partition(".")[2] if nested else name for name in roles.labels], targets


def _splits(book: _Book, roles: Roles) -> list[str]:
    """Return each row's split."""
    if roles.split is None or len(book.sheets) > 1:
        return [split for split, sheet in book.sheets.items() for _ in sheet.lines]
    cells = book.columns[roles.split]
    meaning = {cell: split_name(cell) for cell in set(cells)}
    if sides := headers.SPLIT_FLAGS.get(headers.plain(roles.split)):
        side: dict[int | None, str] = {NO: sides[0], YES: sides[1]}
        meaning = {cell: side.get(kind_of(cell), "") for cell in meaning}
    splits = [meaning[cell] for cell in cells]
    if "" in splits:
        raise InputError(f"{book.where(splits.index(''))}: {roles.split!r} states no split.")
    return splits


def _rows_by_split(
    book: _Book, splits: list[str], names: list[str], targets: Targets, is_list: bool
) -> dict[str, list[int]]:
    """Return the first row of each photo in each split, to which its other rows' labels go."""
    firsts: dict[str, dict[str, int]] = defaultdict(dict)
    for row, (split, name) in enumerate(zip(splits, names, strict=True)):
        if (first := firsts[split].setdefault(name, row)) == row:
            continue
        if not is_list and (targets[first] != targets[row]).any():
            raise InputError(
                f"{book.where(row)}: {name!r} has other labels at {book.where(first)}."
            )
        targets[first] = np.maximum(targets[first], targets[row])
    rows = {split: list(own.values()) for split, own in firsts.items()}
    if repeats := len(names) - sum(map(len, rows.values())):
        announce(f"{repeats:,} rows repeat a photo, so their labels are joined to its first row's.")
    if len(rows) > 1 and "test" in rows and not (targets[rows["test"]] == 1).any():
        announce("No test row has a label, so that split is not read.")
        del rows["test"]
    return rows
