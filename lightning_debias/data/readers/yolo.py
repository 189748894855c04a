"""YOLO folders: a text file a photo, each line a class id and a box or polygon."""

from functools import partial
from pathlib import Path

from lightning_debias.data.cache import Parsed, cached
from lightning_debias.data.notes import announce
from lightning_debias.data.photos.decoding import photo_stem
from lightning_debias.data.readers.base import Found, as_table, find_files, tick
from lightning_debias.data.readers.locate import locate
from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.data.readers.yolo_layout import LINE, Classes, Part, find_layout
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError
from lightning_debias.files.text import read_lines
from lightning_debias.runtime.progress import tracked


def find(path: Path, options: ReadOptions) -> Found | None:
    """Recognise a YOLO data set."""
    if (layout := find_layout(path)) is None:
        return None
    classes, splits = layout
    return Found({s: partial(_read, parts, classes, options, s) for s, parts in splits.items()})


def _label_files(part: Part, options: ReadOptions, split: str) -> dict[Path, Path | None]:
    """Return the label file of each photo."""
    names, ending = list(part.labels), ".jpg" * part.is_folder
    paths = locate(names, [part.home], part.home, options, split, ending)
    files: dict[Path, Path | None] = dict(zip(paths, part.labels.values(), strict=True))
    if not part.is_folder:
        return files
    # A folder of all splits' photos does not say whose the unlabelled ones are.
    own = options.images is None or Path(options.images) == part.home
    photos = [f for f in find_files(part.home, "**/*") if own and photo_stem(f.name) != f.name]
    by_stem = {photo_stem(str(path)): file for path, file in files.items()}
    return {photo: by_stem.get(photo_stem(str(photo))) for photo in sorted({*files, *photos})}


def _read(parts: list[Part], classes: Classes, options: ReadOptions, split: str) -> LabelTable:
    files = {k: v for part in parts for k, v in _label_files(part, options, split).items()}
    present = [file for file in files.values() if file and file.is_file()]
    if lacking := len(files) - len(present):
        announce(f"{lacking:,} {split} photos have no label file. In YOLO that means no class.")

    def parse() -> Parsed:
        work = tracked(present, len(present), f"Reading the {split} labels")
        rows = [*(_ids(file, classes) for file in work), set()]  # The last is for those photos.
        return Parsed([], list(classes.values()), tick(rows, list(classes)))

    parsed, row_of = (
        cached(f"yolo {classes}", present, parse),
        {f: n for n, f in enumerate(present)},
    )
    rows = [row_of.get(file, -1) if file else -1 for file in files.values()]
    return as_table(parsed._replace(targets=parsed.targets[rows]), list(files))


def _ids(file: Path, classes: Classes) -> set[int]:
    ids = set()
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
        ids.add(int(match[1]))
    return ids
