"""Recognise a data set's format and read its labels. Each format is one module here."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_debias.data.readers import (
    awa,
    coco,
    coco_maps,
    deepfashion,
    nuswide,
    sheets,
    unrel,
    voc,
    voc_xml,
    yolo,
)
from lightning_debias.data.readers.base import Box, Found, collector_paused
from lightning_debias.data.readers.options import Format, ReadOptions
from lightning_debias.data.readers.shapes import clipped
from lightning_debias.data.readers.split_names import split_name
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError, some
from lightning_debias.runtime.notes import announce
from lightning_debias.runtime.progress import tracked

_READERS: dict[Format, Callable[[Path, ReadOptions], Found | None]] = {
    "coco_maps": coco_maps.find,
    "coco": coco.find,
    "voc": voc.find,
    "voc_xml": voc_xml.find,
    "nuswide": nuswide.find,
    "deepfashion": deepfashion.find,
    "awa": awa.find,
    "unrel": unrel.find,
    "yolo": yolo.find,
    "table": sheets.find,
}
_ONE_OF_SEVERAL = ("list_attr_img.txt", "predicate-matrix-binary.txt", "classes.txt", "obj.names")
_ROBOFLOW_COPY = re.compile(r"([^/]+)\.rf\.[0-9a-zA-Z]+(?:\.\w+)?$")


class LabelSource:
    """A data set on disk. Each split is read when first asked for, and only once."""

    @collector_paused()
    def __init__(self, path: str | Path, options: ReadOptions) -> None:
        self.path = Path(path).expanduser().absolute()
        self.format, self._found = _recognise(self.path, options)
        if options.group_column and self.format != "table":
            raise InputError(f"{self.format} labels have no columns. Give group_pattern instead.")
        self.splits = list(self._found.splits)
        self.coco_files = self._found.coco_files
        self._pattern = options.group_pattern
        self._tables: dict[str, LabelTable] = {}
        self._boxes: dict[str, dict[Path, list[Box]] | None] = {}

    def check_split(self, split: str) -> None:
        """Raise unless the data set has labels for ``split``."""
        if split not in self.splits:
            raise InputError(f"{self.path} has no labelled split {split!r}. It has {self.splits}.")

    @collector_paused()
    def read(self, split: str) -> LabelTable:
        """Return one split's labels."""
        self.check_split(split)
        if split not in self._tables:
            self._tables[split] = _grouped(self._found.splits[split](), self._pattern)
        return self._tables[split]

    @collector_paused()
    def read_all(self) -> LabelTable:
        """Return every labelled photo, once."""
        if len(self.splits) == 1:
            return self.read(self.splits[0])
        if self._found.whole:
            return _grouped(self._found.whole(), self._pattern).without_repeats()
        return LabelTable.joined([self.read(split) for split in self.splits]).without_repeats()

    @collector_paused()
    def boxes(self, split: str) -> dict[Path, list[Box]] | None:
        """Return the boxes in each of a split's photos, or None if it has none at all.

        A box is a class's name, then left, top, right and bottom as fractions of the upright
        photo. A polygon gives the box round it.
        """
        table = self.read(split)
        if split not in self._boxes and (read := self._found.boxes.get(split)):
            rows = tracked(read(table.paths), len(table), f"Reading the {split} boxes")
            classes, found = set(table.classes), {path: list[Box]() for path in table.paths}
            for path, boxes in zip(table.paths, rows, strict=True):
                found[path] += [box for box in clipped(boxes) if box[0] in classes]
            self._boxes[split] = found if any(found.values()) else None
        return self._boxes.get(split)


def _recognise(path: Path, options: ReadOptions) -> tuple[Format, Found]:
    if not path.exists():
        raise InputError(f"The data root {path} does not exist. Set it with --data.root.")
    if path.name in _ONE_OF_SEVERAL:
        path = path.parent
    elif path.is_file() and path.parent.match(voc.LISTS):
        path = path.parents[2]
    matches: dict[Format, Found] = {}
    for name in [options.format] if options.format else _READERS:
        if name == "coco" and "coco_maps" in matches:
            continue  # The maps' reader joins them to the JSON.
        if name == "yolo" and "awa" in matches:
            continue  # AwA has a classes.txt too, and the rows of its matrix look like polygons.
        if name == "table" and matches:
            if path.is_dir() and (tables := sheets.label_files(path)):
                announce(f"{some(tables, 3)} is not read. To read it, give it as the root.")
        elif found := _READERS[name](path, options):
            matches[name] = found
    if len(matches) > 1:
        raise InputError(
            f"{path} holds labels in the formats {some(list(matches))}. Choose one, as in "
            f"--data.format {next(iter(matches))}."
        )
    if not matches:
        raise InputError(
            f"Found no {options.format} labels in {path}."
            if options.format
            else f"Found no labels in {path}. Expected COCO JSON, VOC lists or XML, YOLO, a CSV, "
            "TSV or JSON Lines table, COCO-Stuff, NUS-WIDE, DeepFashion, AwA2 or UnRel."
        )
    return matches.popitem()


def _grouped(table: LabelTable, pattern: str | None) -> LabelTable:
    """Give the photos the groups that their paths show."""
    copies = table.groups is None and any(".rf." in path.name for path in table.paths[:100])
    if pattern is None and not copies:
        return table
    search = re.compile(pattern or _ROBOFLOW_COPY).search
    matches = [search(path.as_posix()) for path in table.paths]
    if pattern and matches and not any(matches):
        raise InputError(f"group_pattern matches no photo's path, such as {table.paths[0]}.")
    groups = [(match[match.lastindex or 0] or "") if match else "" for match in matches]
    return replace(table, groups=groups)


def read_labels(path: str | Path, split: str | None = None, **options: Any) -> LabelTable:
    """Read a data set's labels, without opening any photo.

    Args:
        path: The data set's folder, or a label file.
        split: Such as ``"train"``, ``"val"`` or ``"test"``. By default every labelled photo is
            returned, once.
        **options: Those of ``ReadOptions``.
    """
    source = LabelSource(path, ReadOptions(**options))
    return source.read_all() if split is None else source.read(split_name(split))
