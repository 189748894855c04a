"""The tables of all splits as one, so that what one shows settles the others too."""

import os
from bisect import bisect_right
from collections import defaultdict
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from lightning_debias.data.readers.locate import locate
from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.data.readers.sheets.cells import Sheet
from lightning_debias.data.readers.sheets.roles import image_column
from lightning_debias.errors import InputError, some
from lightning_debias.runtime.notes import announce, collecting

LABEL_FOLDERS = ("annotations", "labels", "anno", "metadata")


class Book:
    """Each split's sheet, and the ``columns`` of them all."""

    def __init__(self, sheets: dict[str, Sheet], options: ReadOptions) -> None:
        for split, sheet in list(sheets.items()):
            if not sheet.lines and len(sheets) == 1:
                raise InputError(f"{sheet.file} has no rows.")
            bare = sum(map(any, sheet.columns.values())) < 2 and split != "train"
            if len(sheets) > 1 and (bare or not sheet.lines):
                announce(f"{sheet.file} has no labels, so it is not read.")
                del sheets[split]
        self.sheets, self._options = sheets, options
        if not sheets:
            raise InputError("None of the tables has labels.")
        self.starts = [0, *accumulate(len(sheet.lines) for sheet in sheets.values())]
        self.columns = next(iter(sheets.values())).columns
        if len(sheets) > 1:
            self._join(options)

    def _join(self, options: ReadOptions) -> None:
        sheets = list(self.sheets.values())
        image, spelling = image_column(self.columns, options, self.has_photos), dict[str, str]()
        parts = []
        for sheet in sheets:
            renamed = {image_column(sheet.columns, options, self.has_photos): image}
            parts.append(
                {
                    renamed.get(name) or spelling.setdefault(name.casefold(), name): cells
                    for name, cells in sheet.columns.items()
                }
            )
        names = list(dict.fromkeys(name for part in parts for name in part))
        self.columns = {name: [] for name in names}
        for sheet, part in zip(sheets, parts, strict=True):
            if len(part) == 1:
                raise InputError(f"{sheet.file} has no column of labels.")
            if not (part.keys() - {image}) & parts[0].keys():
                raise InputError(f"{sheet.file} and {sheets[0].file} have no labels in common.")
            if lacking := [name for name in names if name not in part]:
                announce(f"{sheet.file} lacks the columns {some(lacking)}.")
            # Roboflow leaves out the classes that a split never has.
            fill = ["0" if sheet.file.name == "_classes.csv" else ""] * len(sheet.lines)
            for name, cells in self.columns.items():
                cells += part.get(name, fill)

    def where(self, row: int) -> str:
        """Return a row's file and line."""
        place = bisect_right(self.starts, row) - 1
        sheet = list(self.sheets.values())[place]
        return f"{sheet.file}, line {sheet.lines[row - self.starts[place]]}"

    def has_photos(self, names: list[str]) -> bool:
        """Whether the photos of a column's first rows are on disk."""
        sheet = next(iter(self.sheets.values()))
        with collecting(), suppress(InputError):
            paths = self._locate(sheet, names[:50], "", divided=True)
            return 2 * sum(map(os.path.isfile, paths)) > len(paths)
        return True  # They are in several folders.

    def locate(self, names: list[str], splits: list[str]) -> list[Path]:
        """Return each row's photo. The splits of one file may have a folder each."""
        paths: dict[int, Path] = {}
        for sheet, start in zip(self.sheets.values(), self.starts, strict=False):
            by_split = defaultdict(list)
            for row in range(start, start + len(sheet.lines)):
                by_split[splits[row]].append(row)
            for split, rows in by_split.items():
                found = self._locate(sheet, [names[row] for row in rows], split, len(by_split) > 1)
                paths.update(zip(rows, found, strict=True))
        return [paths[row] for row in range(len(names))]

    def _locate(self, sheet: Sheet, names: list[str], split: str, divided: bool) -> list[Path]:
        home = sheet.file.parent
        root = home.parent if home.name.casefold() in LABEL_FOLDERS else home
        usual = [root, home, root / "images", root / sheet.file.stem]
        if divided:  # A column may hold some of the training photos out.
            usual += [folder for folder in sorted(root.glob("[tT]rain*")) if folder.is_dir()]
        return locate(names, usual, root, self._options, split)
