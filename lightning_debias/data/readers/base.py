"""What a reader provides, and the steps that several readers share."""

import gc
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from lightning_debias.data.cache import Parsed, Targets
from lightning_debias.data.notes import announce
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError, some

K = TypeVar("K")
Read = Callable[[], LabelTable]

MAX_LABELS = 2_000_000_000
"""The most photos times classes in one table."""

_SPLIT_WORDS = {
    "train": "train training trn",
    "val": "val valid validation validate dev",
    "test": "test testing tst",
    "trainval": "trainval",
}
SPLIT_NAMES = {word: name for name, words in _SPLIT_WORDS.items() for word in words.split()}


@dataclass(frozen=True)
class Found:
    """A data set that a reader has recognised. Nothing slow has been done yet.

    Attributes:
        splits: The function that reads each labelled split. All give the same classes.
        whole: Reads every photo in the files' order, where that is not split after split.
        coco_files: The files with each split's outlines. The first lists its photos, in order.
    """

    splits: Mapping[str, Read]
    whole: Read | None = None
    coco_files: Mapping[str, Sequence[Path]] = field(default_factory=dict)

    @classmethod
    def of_rows(cls, read: Read, rows: Mapping[str, Callable[[], Sequence[int]]]) -> "Found":
        """Describe one table, given the function that returns each split's rows in it."""
        whole = cache(read)

        def split(name: str) -> LabelTable:
            return whole().select(torch.tensor(rows[name](), dtype=torch.long))

        return cls({name: partial(split, name) for name in rows}, whole)

    @classmethod
    def united(cls, splits: Mapping[str, Read]) -> "Found":
        """Describe splits that each list their own classes, and leave out those they never have."""

        @cache
        def read_all() -> dict[str, LabelTable]:
            tables = {name: read() for name, read in splits.items()}
            lists = [table.classes for table in tables.values()]
            if all(classes == lists[0] for classes in lists):
                return tables
            classes = sorted(set().union(*lists))
            announce(
                f"The splits list different classes, so they are joined by name: {len(classes)} "
                "in all. A class that a split does not list is absent there."
            )
            return {name: table.with_classes(classes, 0) for name, table in tables.items()}

        return cls({name: partial(lambda key: read_all()[key], name) for name in splits})


@contextmanager
def collector_paused() -> Iterator[None]:
    """Reading makes many objects and no cycles, and looking for cycles would double its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def split_name(word: str) -> str:
    """Return our name for a split, such as "val" for "Validation". Other words stay."""
    return SPLIT_NAMES.get(word.casefold(), word)


def path_splits(path: Path) -> set[str]:
    """Return the splits that the words of a path name, as in "test_images" and "TrainSet"."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(path))
    return {SPLIT_NAMES[word] for word in map(str.casefold, words) if word in SPLIT_NAMES}


def split_of(file: Path) -> str | None:
    """Return the split that a file's name, or else its folder's, says that it holds."""
    if named := path_splits(Path(file.stem)):
        return named.pop() if len(named) == 1 else None
    inner = file.parent.name.casefold() in ("annotations", "labels")
    return folder_split(file.parent.parent if inner else file.parent)


def folder_split(folder: Path) -> str | None:
    """Return the split after which a folder is named, as in "valid" and "train2017"."""
    return SPLIT_NAMES.get(folder.name.casefold().rstrip("0123456789"))


def files_by_split(files: Sequence[Path], root: Path) -> dict[str, Path]:
    """Return each split's label file. A lone file that names no split is for training."""
    if len(files) == 1:
        return {split_of(files[0]) or "train": files[0]}
    named = [(split, file) for file in files if (split := split_of(file))]
    order = list(_SPLIT_WORDS)
    splits = dict(sorted(named, key=lambda item: order.index(item[0])))
    others = [file.relative_to(root) for file in files if file not in splits.values()]
    if len(splits) < len(named) or (others and "train" not in splits):
        raise InputError(
            f"{root} holds several label files whose names do not say which split each is: "
            f"{some([file.relative_to(root) for file in files])}. Give one as the root, or name "
            "them train, val and test."
        )
    if others:
        announce(f"Not read, because their names state no split: {some(others)}.")
    return splits


def find_files(folder: Path, *patterns: str) -> list[Path]:
    """Return the files that match, sorted, without hidden ones such as macOS's ``._`` copies."""
    found = {file for pattern in patterns for file in folder.glob(pattern)}
    return sorted(
        file
        for file in found
        if not any(p.startswith((".", "~$", "__MACOSX")) for p in file.relative_to(folder).parts)
        and file.is_file()
    )


def blank_targets(photos: int, classes: int) -> Targets:
    """Return an (N, M) table of zeros, unless it is too large to be meant."""
    if photos * classes > MAX_LABELS:
        raise InputError(
            f"{photos:,} photos by {classes:,} classes is past the limit of {MAX_LABELS:,} labels."
        )
    return np.zeros((photos, classes), np.int8)


def tick(rows: Sequence[Iterable[K]], columns: Sequence[K]) -> Targets:
    """Return the (N, M) table with a 1 wherever a row lists a column."""
    targets, place = blank_targets(len(rows), len(columns)), {k: i for i, k in enumerate(columns)}
    width = len(columns)
    np.put(targets, [row * width + place[k] for row, keys in enumerate(rows) for k in keys], 1)
    return targets


def as_table(parsed: Parsed, paths: list[Path]) -> LabelTable:
    """Return parsed labels with the places of their photos."""
    return LabelTable(paths, parsed.classes, torch.from_numpy(parsed.targets))
