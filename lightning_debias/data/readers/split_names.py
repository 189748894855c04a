"""Which split a word, a file's name or a folder's name stands for."""

import re
from collections.abc import Sequence
from pathlib import Path

from lightning_debias.errors import InputError, some
from lightning_debias.files.names import name_key, tidy_name
from lightning_debias.runtime.notes import announce

_SPLIT_WORDS = {
    "train": "train training trn",
    "val": "val valid validation validate dev",
    "test": "test testing tst",
    "trainval": "trainval",
}
SPLIT_NAMES = {word: name for name, words in _SPLIT_WORDS.items() for word in words.split()}
NUMBERED_SPLITS = {"0": "train", "1": "val", "2": "test"}


def split_name(word: str) -> str:
    """Return our name for a split, such as "val" for "Validation". Other words stay."""
    return SPLIT_NAMES.get(name_key(word), tidy_name(word))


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
