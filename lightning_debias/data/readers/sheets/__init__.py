"""Tables of labels: CSV, TSV and JSON Lines, with a column of lists or a column a class."""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch

from lightning_debias.data.cache import Targets
from lightning_debias.data.readers.base import Found, find_files
from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.data.readers.sheets import headers
from lightning_debias.data.readers.sheets.book import LABEL_FOLDERS, Book
from lightning_debias.data.readers.sheets.cells import read_sheet
from lightning_debias.data.readers.sheets.flags import (
    BLANK,
    NO,
    YES,
    flag_share,
    kind_of,
    read_flags,
)
from lightning_debias.data.readers.sheets.label_lists import Hint, read_lists
from lightning_debias.data.readers.sheets.roles import Roles, assign
from lightning_debias.data.readers.split_names import files_by_split, folder_split, split_name
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError, some
from lightning_debias.files.writing import unescape
from lightning_debias.runtime.notes import announce

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")


def find(path: Path, options: ReadOptions) -> Found | None:
    """Recognise one table, or a folder with a table for each split."""
    files = label_files(path)
    if not files:
        return None
    root = path.parent if path.is_file() else path
    book = Book(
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
    groups = book.columns[roles.group] if roles.group else None
    owners: dict[tuple[str, str], str] = {}
    for row, group in enumerate(groups or ()):
        if owners.setdefault((splits[row], names[row]), group) != group:
            raise InputError(
                f"{book.where(row)}: {names[row]!r} also has another {roles.group!r}. Give each "
                "photo its whole path."
            )
    paths = book.locate(names, splits, options)
    table = LabelTable(paths, classes, torch.from_numpy(targets), groups)
    rows = _rows_by_split(book, splits, names, targets, roles.is_list)
    found = Found.of_rows(lambda: table, {split: partial(list, own) for split, own in rows.items()})
    if sum(map(len, rows.values())) == len(table):
        return found
    kept = sorted(row for own in rows.values() for row in own)
    return Found(found.splits, partial(table.select, torch.tensor(kept, dtype=torch.long)))


def label_files(path: Path) -> list[Path]:
    """Return the tables in a folder, or else those in its split and annotation folders."""
    if path.is_file():
        return [path] if path.suffix.lower() in (*_SUFFIXES, ".json", ".txt") else []
    below = [f for f in (*path.glob("*"), *path.glob("*/*")) if folder_split(f) and f.is_dir()]
    apart = [folder for folder in path.glob("*") if folder.name.casefold() in LABEL_FOLDERS]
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


def _labels(book: Book, roles: Roles, options: ReadOptions) -> tuple[list[str], Targets]:
    if roles.is_list:
        return _lists(book, roles, options)
    targets = read_flags({name: book.columns[name] for name in roles.labels}, book.where, options)
    outer = {name.partition(".")[0] for name in roles.labels}
    # As in {"labels": {"dog": 1}}.
    nested = len(outer) == 1 and outer != set(roles.labels) and outer <= set(headers.LABELS)
    return [name.partition(".")[2] if nested else name for name in roles.labels], targets


def _lists(book: Book, roles: Roles, options: ReadOptions) -> tuple[list[str], Targets]:
    header, photos = roles.labels[0], book.columns[roles.image]
    for split, sheet in book.sheets.items():
        if split != "test" and header.casefold() not in map(str.casefold, sheet.columns):
            raise InputError(f"{sheet.file} lacks the column {header!r}.")
    cells = book.columns[header]
    hint: Hint = "none"
    if len(roles.labels) > 1:
        rows = zip(*(book.columns[name] for name in roles.labels), strict=True)
        cells = [json.dumps([c for c in row if kind_of(c) != BLANK]) for row in rows]
    elif "." in header:
        hint = "objects"
    elif headers.plain(header) in headers.SINGLE_LABEL:
        hint = "singular header"
    distinct = len(set(photos))
    if distinct < len(photos) and len(set(zip(photos, cells, strict=True))) > 1.05 * distinct:
        hint = "one label" if hint != "objects" else hint
    classes, targets = read_lists(cells, book.where, options, hint)
    if not classes:
        raise InputError(f"The column {header!r} holds no label.")
    for name, marks in book.columns.items():
        if headers.plain(name) in headers.MARK and flag_share(marks) == 1:
            announce(f"A row's label counts only where {name!r} says that it is present.")
            targets *= np.array([kind_of(mark) == YES for mark in marks])[:, None]
    return classes, targets


def _splits(book: Book, roles: Roles) -> list[str]:
    """Return each row's split: by its column, or where a file has none, by the file."""
    by_file = [split for split, sheet in book.sheets.items() for _ in sheet.lines]
    if roles.split is None:
        return by_file
    cells = book.columns[roles.split]
    meaning = {cell: split_name(cell) for cell in set(cells)}
    if sides := headers.SPLIT_FLAGS.get(headers.plain(roles.split)):
        side: dict[int | None, str] = {NO: sides[0], YES: sides[1]}
        meaning = {cell: side.get(kind_of(cell), "") for cell in meaning}
    elif meaning.keys() <= {"0", "1", "2"} and headers.plain(roles.split) == "partition":
        announce("The partitions 0, 1 and 2 are read as train, val and test, as CelebA has them.")
        meaning = {"0": "train", "1": "val", "2": "test"}
    splits = [meaning[cell] for cell in cells]
    if len(book.sheets) > 1:  # Only the training file is divided further.
        splits = [
            s or own if own == "train" else own for s, own in zip(splits, by_file, strict=True)
        ]
    if "" in splits:
        raise InputError(f"{book.where(splits.index(''))}: {roles.split!r} states no split.")
    return splits


def _rows_by_split(
    book: Book, splits: list[str], names: list[str], targets: Targets, is_list: bool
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
