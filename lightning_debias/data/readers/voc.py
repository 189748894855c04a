"""PASCAL VOC's class lists: ``ImageSets/Main/<class>_<split>.txt`` beside ``JPEGImages``."""

import re
from functools import partial
from pathlib import Path

import torch

from lightning_debias.data.readers.base import ReadOptions, Splits
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError, some
from lightning_debias.text_files import read_text

LAYOUT = "PASCAL VOC (VOCdevkit/VOC2007/ImageSets/Main/<class>_train.txt, or VOC2012)"
_LISTS = "ImageSets/Main"
_DIFFICULT = {"unknown": -1, "present": 1, "absent": 0}


def find_splits(path: Path, options: ReadOptions) -> Splits:
    """Return the splits of a VOC release, given its folder or one of the two above it."""
    release = _find_release(path, options)
    if release is None:
        return {}
    splits: Splits = {}
    for split in ("train", "val", "trainval", "test"):
        suffix = f"_{split}.txt"
        files = {
            file.name.removesuffix(suffix): file
            for file in (release / _LISTS).glob(f"[!.]*{suffix}")
        }
        # VOC2012 withholds its test labels by writing 0 throughout; that is not "difficult".
        if files and (split != "test" or any(any(_read_list(f).values()) for f in files.values())):
            splits[split] = partial(_read, release, dict(sorted(files.items())), options)
    return splits


def _find_release(path: Path, options: ReadOptions) -> Path | None:
    if (path / _LISTS).is_dir():
        return path
    releases = {
        int(match[1]): folder
        for folder in [*path.glob("VOC*"), *path.glob("VOCdevkit/VOC*")]
        if (match := re.fullmatch(r"VOC(\d{4})", folder.name)) and (folder / _LISTS).is_dir()
    }
    return releases[options.choose_year(releases, path)] if releases else None


def _read(release: Path, files: dict[str, Path], options: ReadOptions) -> LabelTable:
    lists = {file: _read_list(file) for file in files.values()}
    images = list(dict.fromkeys(image for flags in lists.values() for image in flags))
    label = {1: 1, -1: 0, 0: _DIFFICULT[options.difficult]}
    columns = []
    for file, flags in lists.items():
        if missing := [image for image in images if image not in flags]:
            raise InputError(f"{file} has no line for {some(missing)}, as other classes' lists do.")
        columns.append([label[flags[image]] for image in images])
    paths = [release / "JPEGImages" / f"{image}.jpg" for image in images]
    return LabelTable(paths, list(files), torch.tensor(columns, dtype=torch.int8).T.contiguous())


def _read_list(file: Path) -> dict[str, int]:
    flags: dict[str, int] = {}
    for number, line in enumerate(read_text(file).splitlines(), start=1):
        if not line.strip():
            continue
        match = re.fullmatch(r"\s*(\S.*?)\s+(-1|0|\+?1)\s*", line)
        if match is None:
            raise InputError(
                f"{file}, line {number}: expected an image id and 1, 0 or -1, but found {line!r}."
            )
        if flags.setdefault(match[1], int(match[2])) != int(match[2]):
            raise InputError(f"{file}, line {number}: {match[1]!r} already has another label.")
    return flags
