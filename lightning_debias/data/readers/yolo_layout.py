"""Where a YOLO folder keeps its class names, and the label files of each split."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from lightning_debias.data.photos.decoding import photo_stem
from lightning_debias.data.readers.base import find_files
from lightning_debias.data.readers.split_names import path_splits
from lightning_debias.errors import InputError, some
from lightning_debias.files.text import read_lines
from lightning_debias.runtime.notes import announce

LINE = re.compile(r"(\d{1,9})(?:\.0*)?(?:\s+[-+\d.,eE]+){4,}")
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")

Classes = dict[int, str]


class Part(NamedTuple):
    """A folder or a list of photos.

    Attributes:
        home: The folder that their names start from.
        labels: Each name's label file, which need not exist.
        is_folder: Whether any further photo in ``home`` belongs to it too.
    """

    home: Path
    labels: dict[str, Path]
    is_folder: bool


class Layout(NamedTuple):
    """A data set's classes, the parts of each split, and whether keypoints follow each box."""

    classes: Classes
    splits: dict[str, list[Part]]
    has_keypoints: bool = False


def undescribed_layout(root: Path) -> Layout | None:
    """Recognise a folder that has only a list of classes, and no YAML file."""
    if (file := _class_file(root)) and (splits := _undescribed(root)):
        return Layout(_listed_classes(file), splits)
    return None


def class_list(root: Path) -> Classes | None:
    """Return the classes that a folder lists in a file such as ``classes.txt``."""
    return _listed_classes(file) if (file := _class_file(root)) else None


def _class_file(root: Path) -> Path | None:
    for above in ("", "labels/", "labels/train/", "train/", "train/labels/"):
        if lists := find_files(root, *(above + name for name in _NAME_FILES)):
            return lists[0]
    return None


def _listed_classes(file: Path) -> Classes:
    lines = read_lines(file)
    if lines and lines[-1][0] != len(lines):
        raise InputError(f"{file} has an empty line, so the ids of its classes are in doubt.")
    return {number - 1: name for number, name in lines}


def _undescribed(root: Path) -> dict[str, list[Part]]:
    """Find the lists and folders that Darknet, Label Studio, CVAT and LabelImg write."""
    for pattern in ("*.txt", "labels/*/", "*/"):
        splits: dict[str, list[Part]] = {}
        places = sorted(p for p in root.glob(pattern) if p.name[0] != ".")
        for place in places:
            named = path_splits(Path(place.stem))
            if len(named) == 1 and (part := find_part(_swap(place, "labels", "images"))):
                splits.setdefault(named.pop(), []).append(part)
        if splits:
            others = [p.name for p in places if not path_splits(Path(p.stem))]
            if pattern == "labels/*/" and others:
                announce(f"Not read, because their names state no split: {some(others)}.")
            return splits
    whole = find_part(_swap(root, "labels", "images") if root.name == "labels" else root)
    return {"train": [whole]} if whole else {}


def find_part(source: Path) -> Part | None:
    """Return a list's or a folder's photos, if any of them has a label file."""
    if os.path.isfile(source):
        return _listed(source)
    photos = source / "images" if os.path.isdir(source / "labels") else source
    folder = _swap(photos, "images", "labels")
    if not os.path.isdir(folder := folder if os.path.isdir(folder) else photos):
        return None
    if not photos.is_dir() and find_files(folder, "*.[jJpP][pPnN]*"):
        photos = folder
    files = [file for file in find_files(folder, "**/*.txt") if file.name != "classes.txt"]
    if folder == photos:  # Beside the photos there may be other text too.
        stems = {photo_stem(str(file)) for file in find_files(folder, "**/*")}
        files = [file for file in files if str(file)[:-4] in stems or _has_boxes(file)]
    labels = {photo_stem(file.relative_to(folder).as_posix()[:-4]): file for file in files}
    return Part(photos, labels, is_folder=True) if labels else None


def _listed(file: Path) -> Part | None:
    names = [name.replace("\\", "/") for _, name in read_lines(file)]
    if not names or photo_stem(names[0]) == names[0]:
        return None
    for cut in range(names[0].count("/") + 1):  # Names may begin with another computer's folders.
        tails = [name.split("/", cut)[-1] for name in names]
        beside = [file.parent / f"{photo_stem(tail)}.txt" for tail in tails]
        for apart in (True, False):
            sample = (_swap(f, "images", "labels") if apart else f for f in beside[:200])
            if any(map(Path.is_file, sample)):
                labels = [_swap(f, "images", "labels") for f in beside] if apart else beside
                return Part(file.parent, dict(zip(tails, labels, strict=True)), is_folder=False)
    return None


def _has_boxes(file: Path) -> bool:
    return all(LINE.fullmatch(line) for _, line in read_lines(file)[:1])


def _swap(path: Path, old: str, new: str) -> Path:
    """Replace the last folder named ``old`` in a path, in lower case or capitalised."""
    parts = list(path.parts)
    for place in reversed(range(len(parts))):
        if parts[place] in (old, old.title()):
            parts[place] = new if parts[place] == old else new.title()
            return Path(*parts)
    return path
