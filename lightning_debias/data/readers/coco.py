"""COCO 2014 and 2017: ``annotations/instances_<split><year>.json`` beside the photo folders."""

import contextlib
import io
import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pycocotools.coco import COCO

from lightning_debias.data.readers.base import ReadOptions, Splits
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError
from lightning_debias.text_files import read_text

LAYOUT = "COCO (annotations/instances_train2014.json, or 2017)"
_FILE_NAME = re.compile(r"instances_([a-z]+)(\d{4})\.json")


def find_splits(path: Path, options: ReadOptions) -> Splits:
    """Return the splits of a COCO folder, or the one split of a COCO JSON file."""
    if path.is_file():
        if path.suffix.lower() != ".json":
            return {}
        match = _FILE_NAME.fullmatch(path.name)
        return {match[1] if match else "train": partial(_read, path)}
    by_year: dict[int, Splits] = {}
    for file in sorted([*path.glob("annotations/*.json"), *path.glob("*.json")]):
        if match := _FILE_NAME.fullmatch(file.name):
            by_year.setdefault(int(match[2]), {})[match[1]] = partial(_read, file)
    return by_year[options.choose_year(by_year, path)] if by_year else {}


def _read(file: Path) -> LabelTable:
    try:
        return _tabulate(_index(file), _photo_folder(file))
    except InputError as error:
        raise InputError(f"In {file}: {error}") from error
    except KeyError as error:
        raise InputError(f"{file} is not COCO JSON: a record lacks the field {error}.") from error
    except (TypeError, AttributeError) as error:
        raise InputError(f"{file} is not COCO JSON: a field has a wrong type ({error}).") from error


def _index(file: Path) -> COCO:
    try:
        content = json.loads(read_text(file), object_hook=_without_mask)
    except json.JSONDecodeError as error:
        raise InputError(f"the JSON is damaged or cut short ({error}).") from error
    for key in ("images", "annotations", "categories"):
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise InputError(f"there is no {key!r} list, so this is not a labelled COCO file.")
    coco = COCO()
    coco.dataset = content
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
    for key, index in (("images", coco.imgs), ("categories", coco.cats)):
        if len(index) != len(content[key]):
            raise InputError(f"two {key} share an id, so their labels cannot be told apart.")
    return coco


def _without_mask(record: dict[str, Any]) -> dict[str, Any]:
    # Polygons are most of the file, and every rank would hold them at once.
    record.pop("segmentation", None)
    return record


def _tabulate(coco: COCO, folder: Path) -> LabelTable:
    rows = {image_id: row for row, image_id in enumerate(coco.imgs)}
    categories = sorted(coco.cats)
    targets = torch.zeros(len(rows), len(categories), dtype=torch.int8)
    if unlisted := coco.catToImgs.keys() - coco.cats.keys():
        raise InputError(f"an annotation has category {unlisted.pop()!r}, which is not listed.")
    if unlisted := coco.imgToAnns.keys() - rows.keys():
        raise InputError(f"an annotation is for image {unlisted.pop()!r}, which is not listed.")
    for column, category in enumerate(categories):
        targets[[rows[image_id] for image_id in coco.catToImgs[category]], column] = 1
    paths = [folder / image["file_name"].replace("\\", "/") for image in coco.imgs.values()]
    return LabelTable(paths, [coco.cats[key]["name"].strip() for key in categories], targets)


def _photo_folder(file: Path) -> Path:
    root = file.parent.parent if file.parent.name == "annotations" else file.parent
    if not _FILE_NAME.fullmatch(file.name):
        return root
    name = file.stem.removeprefix("instances_")
    nested = root / "images" / name
    return nested if nested.is_dir() and not (root / name).is_dir() else root / name
