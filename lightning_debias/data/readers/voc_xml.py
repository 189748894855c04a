"""PASCAL VOC's XML, a file a photo: the releases, and the exports of annotation tools."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from lightning_debias.data.cache import Parsed, cached
from lightning_debias.data.notes import announce
from lightning_debias.data.photos.decoding import photo_stem
from lightning_debias.data.readers import voc
from lightning_debias.data.readers.base import Found, as_table, find_files, tick
from lightning_debias.data.readers.locate import locate
from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.data.readers.split_names import SPLIT_NAMES, folder_split
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError, some
from lightning_debias.files.documents import MAX_NESTING
from lightning_debias.files.text import read_text
from lightning_debias.runtime.progress import tracked

_FOLDERS = ("Annotations", "annotations", "labels")
_SPLIT_PLACES = ("*", *(f"*/{name}" for name in _FOLDERS), *(f"{name}/*" for name in _FOLDERS))


def find(path: Path, options: ReadOptions) -> Found | None:
    """Recognise a release, a folder of XML files, or such a folder for each split."""
    if not path.is_dir():
        return None
    release = voc.find_release(path, options) or path
    if options.format is None and voc.class_lists(release):
        return None  # They say the same, and are quicker.
    named = sorted(f for place in _SPLIT_PLACES for f in release.glob(f"{place}/") if f.is_dir())
    splits = {
        split: partial(_read, folder, files, options, split)
        for folder in named
        if (split := folder_split(folder) or folder_split(folder.parent))
        and (files := _annotations(folder, "*.xml"))
    }
    if splits and not folder_split(release):
        return Found.united(splits)
    for name in (*_FOLDERS, ""):
        if files := _annotations(release / name, "**/*.xml" if name else "*.xml"):
            return _listed(release / name, files, options)
    return None


def _annotations(folder: Path, pattern: str) -> list[Path]:
    files = find_files(folder, pattern)
    text = read_text(files[0]) if files else ""
    return files if "<annotation>" in text or "<annotation " in text else []


def _listed(folder: Path, files: list[Path], options: ReadOptions) -> Found:
    """Divide a folder's files by the release's lists of ids, if it has them."""
    rows = {_stem(file, folder): row for row, file in enumerate(files)}
    splits: dict[str, Callable[[], list[int]]] = {}
    for file in find_files(folder.parent / voc.LISTS, "*.txt"):
        if not (split := SPLIT_NAMES.get(file.stem.casefold())):
            continue
        ids = voc.read_ids(file)
        if not (missing := [key for key in ids if key not in rows]):
            splits[split] = partial(list, [rows[key] for key in ids])
        elif split == "test":
            announce(f"The test split is not read: {len(missing):,} of its photos have no XML.")
        else:
            raise InputError(f"{file} lists {some(missing)}, with no XML in {folder}.")
    read = cache(partial(_read, folder, files, options, ""))
    if not splits:
        return Found({folder_split(folder) or "train": read})
    return Found(Found.of_rows(read, splits).splits)  # The folder also serves other challenges.


def _stem(file: Path, folder: Path) -> str:
    return file.relative_to(folder).as_posix().removesuffix(".xml")


def _read(folder: Path, files: list[Path], options: ReadOptions, split: str) -> LabelTable:
    parsed = cached("voc_xml", files, partial(_parse, files))
    parsed.targets[parsed.targets < 0] = options.difficult_label
    apart = [place for place in (folder, folder.parent) if place.name in _FOLDERS]
    root = apart[0].parent if apart else folder
    usual = [root / name for name in ("JPEGImages", "images", "data")] if apart else [folder]
    usual += [folder.with_name("images")] if folder.with_name("images").is_dir() else []
    stems, ending = [_stem(file, folder) for file in files], Path(parsed.names[0]).suffix
    return as_table(parsed, locate(stems, usual, root, options, split, ending))


def _parse(files: list[Path]) -> Parsed:
    work = tracked(files, len(files), "Reading the XML files")
    names, plain, difficult = zip(*map(_objects, work), strict=True)
    classes = sorted(set().union(*plain, *difficult))
    present = tick(plain, classes)
    return Parsed(list(names), classes, np.where(present, present, -tick(difficult, classes)))


def _objects(file: Path) -> tuple[str, set[str], set[str]]:
    """Return the photo's name, and the classes of its plain and its difficult objects."""
    root, plain, difficult = _load(file), set[str](), set[str]()
    for element in root.findall("object"):  # Not deeper: a person's parts have names too.
        name, flag = (element.findtext(tag, "").strip() for tag in ("name", "difficult"))
        if not name:
            raise InputError(f"{file} has an object with no name.")
        (difficult if flag.casefold() in ("1", "1.0", "true", "yes") else plain).add(name)
    # <filename> goes stale when photos are renamed, so only its ending is trusted.
    stated = root.findtext("filename", "").strip()
    return file.stem + (stated[len(photo_stem(stated)) :] or ".jpg"), plain, difficult


def _load(file: Path) -> ElementTree.Element:
    text = read_text(file).lstrip()
    if "<!ENTITY" in text:
        raise InputError(f"{file} declares XML entities, which VOC's files never do.")
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise InputError(f"{file}: the XML is damaged or cut short ({error}).") from error
    if root.tag != "annotation":
        raise InputError(f"{file} is not a VOC annotation: it begins with <{root.tag}>.")
    level = [root]
    for _ in range(MAX_NESTING):
        if not (level := [child for element in level for child in element]):
            return root
    raise InputError(f"{file} nests past the limit of {MAX_NESTING} levels.")
