"""UnRel, a test set of objects out of context: ``annotations.mat`` beside ``images``."""

from functools import partial
from pathlib import Path
from typing import Any

from lightning_debias.data.cache import Parsed
from lightning_debias.data.readers.base import Found, as_table, find_files, tick
from lightning_debias.data.readers.locate import locate
from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError
from lightning_debias.files.text import check_size


def find(path: Path, options: ReadOptions) -> Found | None:
    """Recognise the file, its folder, or the one above."""
    if path.suffix.lower() == ".mat":
        files = [path]
    else:
        files = find_files(path, "annotations.mat", "*/annotations.mat")
    return Found({"test": partial(_read, files[0], options)}) if files else None


def _read(file: Path, options: ReadOptions) -> LabelTable:
    from scipy.io import loadmat  # Slow to import, and needed nowhere else.

    check_size(file)
    try:
        content = loadmat(file, simplify_cells=True, variable_names=["annotations"])
        photos = _many(content["annotations"])
        names = [photo["filename"].strip() for photo in photos]
        labels = [{item["category"].strip() for item in _many(p["objects"])} for p in photos]
    except Exception as error:  # A damaged MATLAB file can fail in nearly any way.
        raise InputError(
            f"{file} is not UnRel's annotations.mat, a MATLAB file older than version 7.3 with a "
            f"filename and objects for each photo ({type(error).__name__}: {error})."
        ) from error
    classes = sorted(set().union(*labels))
    paths = locate(names, [file.parent / "images"], file.parent, options)
    return as_table(Parsed(names, classes, tick(labels, classes)), paths)


def _many(cells: Any) -> list[Any]:
    """Undo the squeezing that turns a list of one struct into the struct."""
    return [cells] if isinstance(cells, dict) else list(cells)
