"""A second table, of contexts, joined by photo to labels of any format."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch

from lightning_debias.data.readers.options import ReadOptions
from lightning_debias.data.readers.sheets.cells import read_sheet
from lightning_debias.data.readers.sheets.headers import named
from lightning_debias.data.readers.sheets.metadata import read_metadata
from lightning_debias.data.readers.sheets.roles import image_column
from lightning_debias.data.score_files import NoMatchError, match_photos
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError
from lightning_debias.files.writing import unescape
from lightning_debias.runtime.notes import announce


class ContextTable:
    """The contexts in ``options.context_table``.

    Args:
        options: With no ``context_columns`` left for it, all its other columns are contexts.
        taken: The columns that the labels' table has already given.
    """

    def __init__(self, options: ReadOptions, taken: Collection[str]) -> None:
        self.file = Path(str(options.context_table))
        columns = dict(read_sheet(self.file).columns)
        wanted = [name for name in options.context_list if name not in taken]
        group = None if options.group_column in taken else options.group_column
        try:
            photos = columns.pop(image_column(columns, ReadOptions()))
            self._groups = columns[named(columns, group, "group_column")] if group else None
            headers = [named(columns, name, "context_columns") for name in wanted]
            headers = headers or [h for h, cells in columns.items() if cells is not self._groups]
            if not (photos and (headers or group)):
                raise InputError("there are no contexts beside the photos' names.")
            chosen = {header: columns[header] for header in headers}
            self._metadata = read_metadata(chosen, options) if chosen else None
        except InputError as error:
            raise InputError(f"In the context table {self.file}: {error}") from error
        self._photos = [unescape(name) for name in photos]

    def rows(self, table: LabelTable) -> dict[int, int]:
        """Return the row here of each of a table's photos that has one."""
        try:
            return match_photos(self._photos, table.paths, self.file)
        except NoMatchError:
            return {}

    def joined(self, table: LabelTable, rows: dict[int, int]) -> LabelTable:
        """Return a table with these contexts too. They are unknown for a photo without a row."""
        if lacking := len(table) - len(rows):
            announce(
                f"{self.file.name} has no row for {lacking:,} of {len(table):,} photos, so their "
                "contexts are unknown."
            )
        if self._groups is not None:
            groups = [self._groups[rows[n]] if n in rows else "" for n in range(len(table))]
            table = replace(table, groups=groups)
        if self._metadata is None:
            return table
        names, known = self._metadata
        values = torch.full((len(table), len(names)), -1, dtype=torch.int8)
        values[list(rows)] = torch.from_numpy(known[list(rows.values())])
        return table.with_contexts(names, values)
