"""YOLO folders: a text file a photo, each line a class id and a box or polygon."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from lightning_debias.data.cache import Parsed, cached
from lightning_debias.data.notes import announce
from lightning_debias.data.photos import photo_stem
from lightning_debias.data.readers.base import (
    Found,
    as_table,
    find_files,
    folder_split,
    split_name,
    tick,
)
from lightning_debias.data.readers.documents import load_yaml
from lightning_debias.data.readers.locate import locate
from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError, some
from lightning_debias.progress import tracked
from lightning_debias.text_files import read_lines, read_text

_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "labels/classes.txt")
_LINE = re.compile(r"(\d{1,9})(?:\.0*)?(?:\s+[-+\d.,eE]+){4,}")

Classes = dict[int, str]


def find(path: Path, options: ReadOptions) -> Found | None:
    """Recognise a data set's YAML file, its folder, or a folder with only a list of classes."""
    if path.is_file():
        configs = [path] if path.suffix.lower() in (".yaml", ".yml") else []
    else:
        files = find_files(path, "*.yaml", "*.yml")
        configs = [file for file in files if re.search(r"(^|[\r\n])names\s*:", read_text(file))]
    if len(configs) > 1:
        raise InputError(
            f"Several files describe a data set: {some(configs)}. Give one as the root."
        )
    if configs:
        classes, sources = _described(configs[0])
    elif lists := find_files(path, *_NAME_FILES):
        classes, sources = dict(enumerate(n for _, n in read_lines(lists[0]))), _undescribed(path)
    else:
        return None
    splits = {s: partial(_read, own, classes, options, s) for s, own in sources.items()}
    return Found(splits) if splits else None


def _described(config: Path) -> tuple[Classes, dict[str, list[Path]]]:
    content = load_yaml(config)
    classes = _classes(content.get("names") if isinstance(content, dict) else None, config)
    if content.get("nc", str(len(classes))) != str(len(classes)):
        raise InputError(f"{config} has {len(classes)} names, but another number as nc.")
    sources = {}
    for key in ("train", "val", "valid", "validation", "test"):
        entries = content.get(key) or []
        entries = entries if isinstance(entries, list) else [entries]
        if entries in ([], ["null"], ["~"]):
            continue
        if not all(isinstance(entry, str) for entry in (*entries, content.get("path", ""))):
            raise InputError(f"In {config}, path and {key} must name folders or files.")
        found = [_resolve(entry, config.parent, content.get("path", "")) for entry in entries]
        if all(found):
            sources[split_name(key)] = list(filter(None, found))
        else:
            announce(f"The {key} split is not read: there are no labels for {some(entries)}.")
    if not sources:
        raise InputError(f"Found no labels for the train, val or test folders that {config} names.")
    return classes, sources


def _classes(names: Any, config: Path) -> Classes:
    if isinstance(names, list):
        names = {str(key): name for key, name in enumerate(names)}
    if not (
        isinstance(names, dict)
        and all(key.isdecimal() and isinstance(name, str) for key, name in names.items())
    ):
        raise InputError(f"{config} needs names: a list of the classes, or a name for each id.")
    return dict(sorted((int(key), name.strip()) for key, name in names.items()))


def _resolve(entry: str, home: Path, stated: str) -> Path | None:
    """Return a split's photo folder or list. Paths are often those of another computer."""
    entry, stated = entry.replace("\\", "/"), stated.replace("\\", "/")
    parts = Path(stated, entry).parts
    tails = [Path(*parts[cut:]) for cut in range(len(parts))] or [Path()]
    # What lies beside the file comes first, as the data set may be a copy.
    tails.sort(key=lambda tail: tail.is_absolute() or ".." in tail.parts)
    for source in (home / tail for tail in tails):
        if source.is_file() or _label_files(source):
            return source
    return None


def _undescribed(root: Path) -> dict[str, list[Path]]:
    """Find the folders that Label Studio, CVAT and LabelImg write."""
    patterns = ("labels/*", "*/labels", "obj_*_data", "labels")
    for folders in (sorted(filter(Path.is_dir, root.glob(pattern))) for pattern in patterns):
        splits = {
            folder_split(f) or folder_split(f.parent) or _cvat_split(f): [
                _swap(f, "labels", "images")
            ]
            for f in folders
        }
        if folders and len(splits) == len(folders):
            return splits
    photos = {photo_stem(file.name) for file in find_files(root, "*") if file.suffix != ".txt"}
    return {"train": [root]} if photos & {f.stem for f in find_files(root, "*.txt")} else {}


def _cvat_split(folder: Path) -> str:
    return folder_split(Path(folder.name.removeprefix("obj_").removesuffix("_data"))) or "train"


def _swap(folder: Path, old: str, new: str) -> Path:
    """Replace the nearest folder named ``old`` in a path."""
    for place in (folder, *folder.parents):
        if place.name == old:
            return place.with_name(new) / folder.relative_to(place)
    return folder


def _label_folder(photos: Path) -> Path:
    apart = _swap(photos, "images", "labels")
    return apart if apart.is_dir() else photos


def _label_files(photos: Path) -> list[Path]:
    pattern = "**/*.txt" if _label_folder(photos) != photos else "*.txt"
    return [f for f in find_files(_label_folder(photos), pattern) if f.name != "classes.txt"]


def _pairs(source: Path, options: ReadOptions, split: str) -> dict[Path, Path]:
    """Return the label file of each photo. Either may be missing."""
    if source.is_file():
        names = [name for _, name in read_lines(source)]
        paths = locate(names, [source.parent], source.parent, options, split)
        return {p: _label_folder(p.parent) / f"{photo_stem(p.name)}.txt" for p in paths}
    labels = _label_folder(source)
    files = {f.relative_to(labels).with_suffix("").as_posix(): f for f in _label_files(source)}
    paths = locate(list(files), [source], source, options, split, ending=".jpg")
    pairs = dict(zip(paths, files.values(), strict=True))
    for photo in find_files(source, "**/*" if labels != source else "*"):
        if (stem := photo_stem(photo.name)) != photo.name and options.images is None:
            pairs.setdefault(photo, labels / photo.relative_to(source).with_name(f"{stem}.txt"))
    return dict(sorted(pairs.items()))


def _read(sources: list[Path], classes: Classes, options: ReadOptions, split: str) -> LabelTable:
    pairs = {k: v for source in sources for k, v in _pairs(source, options, split).items()}
    files = list(pairs.values())

    def parse() -> Parsed:
        present = set(filter(Path.is_file, files))
        if not present:
            raise InputError(f"Found no label file for any photo of {some(sources)}.")
        if lacking := sum(file not in present for file in files):
            announce(f"{lacking:,} {split} photos have no label file. In YOLO that means no class.")
        work = tracked(files, len(files), f"Reading the {split} labels")
        rows = [_ids(file, classes) if file in present else set() for file in work]
        return Parsed([], list(classes.values()), tick(rows, list(classes)))

    return as_table(cached(f"yolo {classes}", files, parse), list(pairs))


def _ids(file: Path, classes: Classes) -> set[int]:
    ids = set()
    for number, line in read_lines(file):
        if not (match := _LINE.fullmatch(line)):
            raise InputError(
                f"{file}, line {number}: expected a class id and a box or polygon, but found "
                f"{line[:60]!r}."
            )
        if int(match[1]) not in classes:
            raise InputError(
                f"{file}, line {number}: no class has the id {match[1]}. The ids run from "
                f"{min(classes, default=0)} to {max(classes, default=0)}."
            )
        ids.add(int(match[1]))
    return ids
