"""Recognise a data set's format and read its labels. Each format is one module here."""

from pathlib import Path

import torch

from lightning_debias.data.readers import coco, voc
from lightning_debias.data.readers.base import Difficult, ReadOptions, Splits
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError

_READERS = (coco, voc)


class LabelSource:
    """A data set on disk. Each split is read when first asked for, and only once."""

    def __init__(self, path: str | Path, options: ReadOptions) -> None:
        self.path = Path(path).expanduser().absolute()
        self._readers = _recognise(self.path, options)
        self._tables: dict[str, LabelTable] = {}
        self.splits = list(self._readers)

    def check_split(self, split: str) -> None:
        """Raise unless the data set has labels for ``split``."""
        if split not in self.splits:
            raise InputError(f"{self.path} has no labelled split {split!r}. It has {self.splits}.")

    def read(self, split: str) -> LabelTable:
        """Return one split's labels."""
        self.check_split(split)
        if split not in self._tables:
            self._tables[split] = self._readers[split]()
        return self._tables[split]


def _recognise(path: Path, options: ReadOptions) -> Splits:
    if not path.exists():
        raise InputError(f"The data root {path} does not exist. Set it with --data.root.")
    for reader in _READERS:
        splits: Splits = reader.find_splits(path, options)
        if splits:
            return splits
    layouts = " or ".join(reader.LAYOUT for reader in _READERS)
    raise InputError(f"Found no labels in {path}. Expected {layouts}.")


def read_labels(
    path: str | Path,
    split: str | None = None,
    *,
    year: int | None = None,
    difficult: Difficult = "unknown",
) -> LabelTable:
    """Read a data set's labels, without opening any photo.

    Args:
        path: The data set's folder, or a COCO JSON file.
        split: ``"train"``, ``"val"``, ``"trainval"`` or ``"test"``. By default every labelled
            photo is returned, once.
        year: The release to read, where the folder holds several.
        difficult: What a VOC class counts as in a photo where all its objects are difficult.
    """
    source = LabelSource(path, ReadOptions(year, difficult))
    if split is not None:
        return source.read(split)
    tables = [source.read(name) for name in source.splits]
    classes = tables[0].classes
    paths = [photo for table in tables for photo in table.paths]
    targets = torch.cat([table.with_class_order(classes).targets for table in tables])
    first_rows: dict[Path, int] = {}
    for row, photo in enumerate(paths):
        first_rows.setdefault(photo, row)
    return LabelTable(list(first_rows), classes, targets[list(first_rows.values())])
