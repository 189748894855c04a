"""A YOLO data set's YAML file: its classes, and the places that its entries stand for."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_debias.data.readers.split_names import SPLIT_NAMES, path_splits
from lightning_debias.data.readers.yolo_layout import Classes, Layout, Part, class_list, find_part
from lightning_debias.errors import InputError, some
from lightning_debias.files.documents import load_yaml
from lightning_debias.files.text import read_text
from lightning_debias.runtime.notes import announce

_MAX_CLASSES = 1_000_000


def describes_data(file: Path) -> bool:
    """Tell a data set's file from others, such as a model's, which has ``nc`` too."""
    keys = set(re.findall(r"(?:^|[\r\n])(\w+)\s*:", read_text(file)))
    return "names" in keys or ("nc" in keys and not keys.isdisjoint(SPLIT_NAMES))


def described_layout(config: Path) -> Layout:
    """Return the classes and splits that a YAML file states."""
    content = load_yaml(config)
    content = content if isinstance(content, dict) else {}
    classes = _classes(content, config)
    stated, entries = content.get("path", ""), {}
    for key, value in content.items():
        if key.casefold() in SPLIT_NAMES and value not in ("", "null", "~", []):
            entries[SPLIT_NAMES[key.casefold()]] = value if isinstance(value, list) else [value]
    listed = [entry for names in entries.values() for entry in names]
    if not all(isinstance(text, str) and "\0" not in text for text in (stated, *listed)):
        raise InputError(f"In {config}, path, train, val and test must name folders or files.")
    parts = _resolve(config, _as_path(stated), {entry: _as_path(entry) for entry in listed})
    if not parts:
        raise InputError(f"Found no labels for the train, val or test photos that {config} names.")
    splits = {}
    for split, names in entries.items():
        if not (lacking := [name for name in names if name not in parts]):
            splits[split] = [parts[name] for name in names]
        elif split == "train":
            raise InputError(f"Found no labels for {some(lacking)}, which {config} names.")
        else:
            announce(f"The {split} split is not read: there are no labels for {some(lacking)}.")
    if not splits:
        raise InputError(f"Found no labels for some of each split's photos that {config} names.")
    return Layout(classes, splits, has_keypoints="kpt_shape" in content)


def _classes(content: dict[str, Any], config: Path) -> Classes:
    names, count = content.get("names"), str(content.get("nc", ""))
    if not names and count.isdecimal():
        if len(count) > 9 or int(count) > _MAX_CLASSES:
            raise InputError(f"In {config}, nc is past the limit of {_MAX_CLASSES:,} classes.")
        if len(listed := class_list(config.parent) or {}) == int(count):
            return listed
        announce(f"{config.name} has no names, so the classes are class_0, class_1 and so on.")
        return {key: f"class_{key}" for key in range(int(count))}
    if isinstance(names, list):
        names = {str(key): name for key, name in enumerate(names)}
    if not (
        isinstance(names, dict)
        and all(re.fullmatch(r"\d{1,9}", k) and isinstance(n, str) for k, n in names.items())
    ):
        raise InputError(f"{config} needs names: a list of the classes, or a name for each id.")
    if count not in ("", str(len(names))):
        raise InputError(f"{config} has {len(names)} names, but another number as nc.")
    return dict(sorted((int(key), name.strip()) for key, name in names.items()))


def _as_path(text: str) -> Path:
    return Path("" if text in ("null", "~") else text.replace("\\", "/"))


def _resolve(config: Path, stated: Path, entries: dict[str, Path]) -> dict[str, Part]:
    """Return the entries that have labels. Where they lead comes before any repair."""
    home = config.parent
    # Ultralytics starts a relative path from the working folder or from its "datasets" folder,
    # which are usually beside the file or above it.
    starts = (home, *home.parents, Path.cwd()) if stated.name not in ("", "..") else (home,)
    roots = [start / folder / stated for start in starts for folder in ("", "datasets")]
    for root in dict.fromkeys(roots if stated.parts else ()):
        places = {key: _literal(root, entry) for key, entry in entries.items()}
        if os.path.isdir(root) and (parts := _first_of_each(places)):
            break
    else:
        # Roboflow writes ../ where it means ./, and a neighbouring export must not stand in.
        inner = {key: Path(*e.parts[1:]) for key, e in entries.items() if _is_roboflows(e)}
        if any(find_part(home / entry) for entry in inner.values()):
            entries = entries | inner
        parts = _first_of_each({key: _nearby(home, stated, e) for key, e in entries.items()})
        if stated.parts and parts:
            announce(f"{config.name}'s path has no labels, so those beside the file are read.")
    homes = [part.home for part in parts.values()]
    if outside := [folder for folder in dict.fromkeys(homes) if not folder.is_relative_to(home)]:
        announce(f"{config.name} leads out of its folder, to {some(outside)}.")
    return parts


def _first_of_each(places: dict[str, Iterator[tuple[Path, bool]]]) -> dict[str, Part]:
    """Return each entry's first place with labels, given its places and which are guesses."""
    found = {}
    for entry, options in places.items():
        for place, guessed in options:
            place = place.resolve() if ".." in place.parts else place
            if part := find_part(place):
                found[entry] = guessed, part
                break
    parts: dict[str, Part] = {}
    for entry, (guessed, part) in found.items():
        # Two entries never share a guess: v1/train must not stand in for a missing v2/train.
        twins = [key for key, (_, other) in found.items() if other == part]
        if not guessed or len({_as_path(key) for key in twins}) == 1:
            parts[entry] = part
    return parts


def _is_roboflows(entry: Path) -> bool:
    return entry.parts[:1] == ("..",) and bool(path_splits(Path(*entry.parts[1:2])))


def _literal(root: Path, entry: Path) -> Iterator[tuple[Path, bool]]:
    yield root / entry, False
    if entry.parts[:1] == ("..",):
        yield root.joinpath(*entry.parts[1:]), False


def _nearby(home: Path, stated: Path, entry: Path) -> Iterator[tuple[Path, bool]]:
    """Yield the places for an entry of a file whose ``path`` is missing or dead."""
    yield from _literal(home, entry)
    first = Path(*entry.parts[:1])
    if not path_splits(first) and first.name.casefold() not in ("images", "labels", ""):
        yield home.parent / entry, False  # As in v1/train/images, in the folder v1 or beside it.
    # Of a stale path, enough is kept to tell the splits apart.
    names = [name for name in (stated / entry).parts if name not in ("/", "..")]
    kept = 1 + (entry.name == "images" or bool(path_splits(Path(entry.parent.name))))
    for cut in range(len(names) - kept + 1):
        yield home.joinpath(*names[cut:]), True
