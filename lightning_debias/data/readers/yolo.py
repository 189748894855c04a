"""YOLO folders: a text file a photo, each line a class id and a box or polygon."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from lightning_debias.data.cache import Parsed, cached
from lightning_debias.data.photos.decoding import photo_stem
from lightning_debias.data.readers.base import Box, Found, as_table, find_files, tick
from lightning_debias.data.readers.locate import locate
from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.data.readers.shapes import bounds
from lightning_debias.data.readers.yolo_config import described_layout, describes_data
from lightning_debias.data.readers.yolo_layout import (
    LINE,
    Classes,
    Layout,
    Part,
    undescribed_layout,
)
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError, some
from lightning_debias.files.text import read_lines
from lightning_debias.runtime.notes import announce, collecting
from lightning_debias.runtime.progress import tracked


def find(path: Path, options: ReadOptions) -> Found | None:
    """Recognise a data set's YAML file, its folder, or a folder with only a list of classes."""
    if path.is_file():
        configs = [path] if path.suffix.lower() in (".yaml", ".yml") else []
    else:
        configs = list(filter(describes_data, find_files(path, "*.yaml", "*.yml")))
    if len(configs) > 1:
        raise InputError(f"{some(configs)} each describe a data set. Give one as the root.")
    if not (layout := described_layout(configs[0]) if configs else undescribed_layout(path)):
        return None
    return Found(
        {split: partial(_read, layout, options, split) for split in layout.splits},
        boxes={split: partial(_boxes, layout, options, split) for split in layout.splits},
    )


def _split_files(layout: Layout, options: ReadOptions, split: str) -> dict[Path, Path | None]:
    parts = [_label_files(part, options, split) for part in layout.splits[split]]
    return {photo: file for files in parts for photo, file in files.items()}


def _label_files(part: Part, options: ReadOptions, split: str) -> dict[Path, Path | None]:
    """Return the label file of each photo."""
    names, ending = list(part.labels), ".jpg" * part.is_folder
    paths = locate(names, [part.home], part.home, options, split, ending)
    files: dict[Path, Path | None] = dict(zip(paths, part.labels.values(), strict=True))
    if not part.is_folder:
        return files
    # A folder of all splits' photos does not say whose the unlabelled ones are.
    is_home = options.images is None or Path(options.images) == part.home
    photos = [f for f in find_files(part.home, "**/*") if is_home and photo_stem(f.name) != f.name]
    by_stem = {photo_stem(str(path)): file for path, file in files.items()}
    return {photo: by_stem.get(photo_stem(str(photo))) for photo in sorted({*files, *photos})}


def _read(layout: Layout, options: ReadOptions, split: str) -> LabelTable:
    files, classes = _split_files(layout, options, split), layout.classes
    present = [file for file in files.values() if file and file.is_file()]
    if lacking := len(files) - len(present):
        announce(f"{lacking:,} {split} photos have no label file. In YOLO that means no class.")

    def parse() -> Parsed:
        work = tracked(present, len(present), f"Reading the {split} labels")
        rows = [{key for key, _ in _objects(file, classes)} for file in work]
        rows.append(set())  # For the photos with no file.
        return Parsed([], list(classes.values()), tick(rows, list(classes)))

    parsed = cached(f"yolo {classes}", present, parse)
    row_of = {file: row for row, file in enumerate(present)}
    rows = [row_of.get(file, -1) if file else -1 for file in files.values()]
    return as_table(parsed._replace(targets=parsed.targets[rows]), list(files))


def _boxes(
    layout: Layout, options: ReadOptions, split: str, photos: Sequence[Path]
) -> Iterator[list[Box]]:
    with collecting():  # Reading the labels has said where the photos are.
        files = _split_files(layout, options, split)
    for file in map(files.get, photos):
        boxes: list[Box] = []
        for key, line in _objects(file, layout.classes) if file and file.is_file() else ():
            try:
                values = [float(word) for word in line.replace(",", ".").split()[1:]]
            except ValueError as error:
                raise InputError(f"{file} has a damaged box: {line[:60]!r}.") from error
            if len(values) < 6 or layout.has_keypoints:
                x, y, width, height = values[:4]
                values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
            # An odd value at the end is a confidence.
            boxes.append((layout.classes[key], *bounds(values[: len(values) // 2 * 2])))
        yield boxes


def _objects(file: Path, classes: Classes) -> Iterator[tuple[int, str]]:
    """Yield each line with its class id."""
    for number, line in read_lines(file):
        if not (match := LINE.fullmatch(line)):
            raise InputError(
                f"{file}, line {number}: expected a class id and a box or polygon, but found "
                f"{line[:60]!r}."
            )
        if int(match[1]) not in classes:
            raise InputError(
                f"{file}, line {number}: no class has the id {match[1]}. The ids run from "
                f"{min(classes, default=0)} to {max(classes, default=0)}."
            )
        yield int(match[1]), line
