"""Which split each row of a table is in."""

import re
from pathlib import Path

from lightning_debias.data.photos.decoding import photo_stem
from lightning_debias.data.readers.base import find_files
from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.data.readers.sheets import headers
from lightning_debias.data.readers.sheets.cells import read_sheet
from lightning_debias.data.readers.sheets.flags import NO, YES, flag_share, kind_of
from lightning_debias.data.readers.sheets.headers import Columns, named, plain
from lightning_debias.data.readers.split_names import NUMBERED_SPLITS, SPLIT_NAMES, split_name
from lightning_debias.errors import InputError, some
from lightning_debias.runtime.notes import announce

PARTITION = "list_eval_partition"


def split_columns(columns: Columns, options: ReadOptions) -> list[str]:
    """Return the column that states the split, or a column of marks for each split, or none."""
    if options.split_column:
        return [named(columns, options.split_column, "split_column")]
    stated = [name for name, cells in columns.items() if _states_splits(name, cells)]
    marks = [name for name in columns if _split_of_marks(name) and flag_share(columns[name]) == 1]
    if len(marks) > 1:
        rows = zip(*(columns[name] for name in marks), strict=True)
        if all(sum(kind_of(cell) == YES for cell in row) == 1 for row in set(rows)):
            return marks
    # A train is a class in COCO and VOC, but nothing called val or test is.
    doubted = [name for name in marks if plain(name) in SPLIT_NAMES]
    if len(doubted) > 1 and not options.label_columns:
        raise InputError(
            f"Are the columns {some(marks)} splits or classes? Not every row is in exactly one. "
            "List the classes with --data.label_columns, or give --data.split_column."
        )
    if len(doubted) > 1:
        stated = [name for name in stated if name not in doubted]
    return sorted(stated, key=marks.__contains__)[:1]


def splits_of_rows(columns: Columns) -> list[str]:
    """Return the split that these columns give each row, or "" where they give none."""
    (name, cells), *others = columns.items()
    if others:
        announce(f"The columns {some(list(columns))} are read as splits, not as classes.")
        splits = [_split_of_marks(name) for name in columns]
        rows = zip(*columns.values(), strict=True)
        return [splits[list(map(kind_of, row)).index(YES)] for row in rows]
    meaning = {cell: split_name(cell) for cell in set(cells)}
    numbers = {cell: cell.removesuffix(".0") for cell in meaning if cell}
    if sides := headers.SPLIT_FLAGS.get(plain(name)):
        announce(f"Rows that {name!r} marks are the {sides[1]} split, and the others {sides[0]}.")
        side: dict[int | None, str] = {NO: sides[0], YES: sides[1]}
        meaning = {cell: side.get(kind_of(cell), "") for cell in meaning}
    elif numbers and all(map(str.isdecimal, numbers.values())) and "fold" not in plain(name):
        used = set(numbers.values())
        # Of two numbers, either may be train: CUB marks it with 1.
        if used == NUMBERED_SPLITS.keys() or (
            plain(name) == "partition" and used <= NUMBERED_SPLITS.keys()
        ):
            announce("The splits 0, 1 and 2 are read as train, val and test, as CelebA has them.")
            meaning |= {cell: NUMBERED_SPLITS[number] for cell, number in numbers.items()}
        else:
            announce(
                f"The splits keep their numbers, {some(sorted(used))}. Say which is which with "
                "--data.train_split, --data.val_split and --data.test_split."
            )
    return [meaning[cell] for cell in cells]


def splits_of_partition(labels: Path, photos: list[str]) -> list[str] | None:
    """Return each photo's split, if a partition file such as CelebA's lies near the labels."""
    files = find_files(labels.parent, f"{PARTITION}.[tc][xs][tv]")
    if not (files := files or find_files(labels.parent.parent, f"Eval/{PARTITION}.txt")):
        return None
    if len(columns := list(read_sheet(files[0]).columns.values())) != 2:
        raise InputError(f"{files[0]} should have two columns: a photo and its split.")
    stems = [photo_stem(name.rpartition("/")[2]) for name in (*columns[0], *photos)]
    wanted = stems[len(columns[0]) :]
    if set(wanted).isdisjoint(stems[: len(columns[0])]):
        return None
    split_of = dict(zip(stems, splits_of_rows({"partition": columns[1]}), strict=False))
    if lacking := [stem for stem in wanted if not split_of.get(stem)]:
        raise InputError(f"{files[0]} states no split for {some(lacking)}.")
    announce(f"The splits are from {files[0]}.")
    return [split_of[stem] for stem in wanted]


def _split_of_marks(header: str) -> str:
    """Return the split that a header such as ``val``, ``is_test`` or ``train_set`` names, or ""."""
    return SPLIT_NAMES.get(re.sub(r"^(is|in|split)|(set|split)$", "", plain(header)), "")


def _states_splits(name: str, cells: list[str]) -> bool:
    if plain(name) in headers.SPLIT:
        return True
    if plain(name) in headers.SPLIT_FLAGS:
        return flag_share(cells) == 1 or plain(name).startswith("is")
    are_splits = any(cells) and all(split_name(cell) in SPLIT_NAMES for cell in set(cells) - {""})
    return are_splits and plain(name) not in headers.LABELS
