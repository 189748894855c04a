"""Where a YOLO data set keeps its class names, and the label files of each split."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from lightning_debias.data.notes import announce
from lightning_debias.data.photos.decoding import photo_stem
from lightning_debias.data.readers.base import find_files
from lightning_debias.data.readers.split_names import SPLIT_NAMES, path_splits
from lightning_debias.errors import InputError, some
from lightning_debias.files.documents import load_yaml
from lightning_debias.files.text import read_lines, read_text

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


Layout = tuple[Classes, dict[str, list[Part]]]


def find_layout(path: Path) -> Layout | None:
    """Recognise a data set's YAML file, its folder, or a folder with only a list of classes."""
    if path.is_file():
        return _described(path) if path.suffix.lower() in (".yaml", ".yml") else None
    files = find_files(path, "*.yaml", "*.yml")
    configs = [file for file in files if re.search(r"(^|[\r\n])names\s*:", read_text(file))]
    if len(configs) > 1:
        raise InputError(f"{some(configs)} each describe a data set. Give one as the root.")
    if configs:
        return _described(configs[0])
    for above in ("", "labels/", "labels/train/", "train/", "train/labels/"):
        if lists := find_files(path, *(above + name for name in _NAME_FILES)):
            splits = _undescribed(path)
            return (_listed_classes(lists[0]), splits) if splits else None
    return None


def _described(config: Path) -> Layout:
    content = load_yaml(config)
    classes = _classes(content.get("names") if isinstance(content, dict) else None, config)
    if content.get("nc", str(len(classes))) != str(len(classes)):
        raise InputError(f"{config} has {len(classes)} names, but another number as nc.")
    stated, entries = content.get("path", ""), {}
    for key, value in content.items():
        if key.casefold() in SPLIT_NAMES and value not in ("", "null", "~", []):
            entries[SPLIT_NAMES[key.casefold()]] = value if isinstance(value, list) else [value]
    if not all(isinstance(e, str) for own in ([stated], *entries.values()) for e in own):
        raise InputError(f"In {config}, path, train, val and test must name folders or files.")
    # What lies beside the file comes first: the data set may be a copy, and Roboflow writes ../
    # where it means ./. All splits are taken one way, so that none comes from a neighbour.
    for literal in (False, True):
        found = {
            split: [_resolve(config.parent, stated, entry, literal) for entry in own]
            for split, own in entries.items()
        }
        if any(map(all, found.values())):
            break
    else:
        raise InputError(f"Found no labels for the train, val or test photos that {config} names.")
    if not all(found.get("train", ())):
        raise InputError(f"Found no labels for {some(entries['train'])}, which {config} names.")
    for split in [split for split, parts in found.items() if not all(parts)]:
        announce(f"The {split} split is not read: there are no labels for {some(entries[split])}.")
        del found[split]
    return classes, {split: list(filter(None, parts)) for split, parts in found.items()}


def _classes(names: Any, config: Path) -> Classes:
    if isinstance(names, list):
        names = {str(key): name for key, name in enumerate(names)}
    if not (
        isinstance(names, dict)
        and all(key.isdecimal() and isinstance(name, str) for key, name in names.items())
    ):
        raise InputError(f"{config} needs names: a list of the classes, or a name for each id.")
    return dict(sorted((int(key), name.strip()) for key, name in names.items()))


def _listed_classes(file: Path) -> Classes:
    lines = read_lines(file)
    if lines and lines[-1][0] != len(lines):
        raise InputError(f"{file} has an empty line, so the ids of its classes are in doubt.")
    return {number - 1: name for number, name in lines}


def _resolve(home: Path, stated: str, entry: str, literal: bool) -> Part | None:
    stated, entry = stated.replace("\\", "/"), entry.replace("\\", "/")
    if literal:
        return _part(home / stated / entry)
    parts = [part for part in Path(stated, entry).parts if part not in ("/", "..")]
    own = [part for part in Path(entry).parts if part != ".."]
    # Of another computer's path, enough is kept to tell the splits apart.
    absolute = re.match(r"/|\w:/", entry)
    kept = 1 + entry.rstrip("/").endswith("images") if absolute else len(own)
    tails = (home.joinpath(*parts[cut:]) for cut in range(len(parts) - kept + 1))
    return next(filter(None, map(_part, tails)), None)


def _undescribed(root: Path) -> dict[str, list[Part]]:
    """Find the lists and folders that Darknet, Label Studio, CVAT and LabelImg write."""
    for pattern in ("*.txt", "labels/*/", "*/"):
        splits: dict[str, list[Part]] = {}
        places = sorted(p for p in root.glob(pattern) if p.name[0] != ".")
        for place in places:
            named = path_splits(Path(place.stem))
            if len(named) == 1 and (part := _part(_swap(place, "labels", "images"))):
                splits.setdefault(named.pop(), []).append(part)
        if splits:
            others = [p.name for p in places if not path_splits(Path(p.stem))]
            if pattern == "labels/*/" and others:
                announce(f"Not read, because their names state no split: {some(others)}.")
            return splits
    whole = _part(_swap(root, "labels", "images") if root.name == "labels" else root)
    return {"train": [whole]} if whole else {}


def _part(source: Path) -> Part | None:
    """Return a list's or a folder's photos, if any of them has a label file."""
    if source.is_file():
        return _listed(source)
    photos = source / "images" if (source / "labels").is_dir() else source
    folder = _swap(photos, "images", "labels")
    folder = folder if folder.is_dir() else photos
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
