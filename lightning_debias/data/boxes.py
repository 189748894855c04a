"""Where the classes are in each photo, as arrays."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from lightning_debias.data.readers.base import Box
from lightning_debias.data.table import LabelTable


class Boxes:
    """The boxes of a table's photos.

    A box is its class's column, then left, top, right and bottom as fractions of the photo.

    Attributes:
        most: The most boxes that any photo has.
    """

    def __init__(self, table: LabelTable, found: Mapping[Path, Sequence[Box]]) -> None:
        columns = {name: column for column, name in enumerate(table.classes)}
        by_photo = [
            [(columns[name], *edges) for name, *edges in found.get(path, ()) if name in columns]
            for path in table.paths
        ]
        self._boxes = torch.tensor([box for boxes in by_photo for box in boxes]).view(-1, 5)
        self._starts = torch.tensor([0, *map(len, by_photo)]).cumsum(0)
        self.most = max(map(len, by_photo), default=0)

    @property
    def arrays(self) -> tuple[Tensor, Tensor]:
        """All that it holds."""
        return self._boxes, self._starts

    def padded(self, rows: Tensor) -> Tensor:
        """Return (B, most, 5) boxes for (B,) rows. The padding has the column -1."""
        result = torch.full((len(rows), self.most, 5), -1.0)
        for boxes, row in zip(result, rows.tolist(), strict=True):
            found = self._boxes[self._starts[row] : self._starts[row + 1]]
            boxes[: len(found)] = found
        return result
