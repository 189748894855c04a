"""An array on disk, of which only the rows in use are ever in memory."""

import math
import os
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lightning_debias.files.writing import writing_to


@dataclass(frozen=True)
class RowFile:
    """Rows of one shape, which several processes can write in any order.

    It is read, not mapped, so that a full disk is an error and memory does not grow with the file.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float16

    @classmethod
    def temporary(cls, shape: tuple[int, ...]) -> "RowFile":
        """Return one in the temp folder, which is deleted when it is no longer used."""
        folder = tempfile.TemporaryDirectory()
        rows = cls(Path(folder.name, "rows"), shape)
        weakref.finalize(rows, folder.cleanup)
        return rows

    @property
    def row_bytes(self) -> int:
        """The size of one row."""
        return math.prod(self.shape) * self.dtype.itemsize

    def write(self, rows: Tensor, values: Tensor) -> None:
        """Put (B, *shape) values at (B,) rows, and wait until they are on the disk."""
        arrays = values.to("cpu", self.dtype).contiguous().numpy()
        with writing_to(self.path):
            self.path.touch()
            with self.path.open("r+b") as file:
                for row, array in zip(rows.tolist(), arrays, strict=True):
                    file.seek(row * self.row_bytes)
                    file.write(array.tobytes())
                file.flush()
                os.fsync(file.fileno())

    def read(self, rows: Tensor) -> Tensor:
        """Return (B,) rows. One that was never written is all zeros."""
        values = torch.zeros(len(rows), math.prod(self.shape), dtype=self.dtype)
        if self.path.exists():
            with self.path.open("rb", buffering=0) as file:
                for row, array in zip(rows.tolist(), values.numpy(), strict=True):
                    file.seek(row * self.row_bytes)
                    file.readinto(array.data)
        return values.view(len(rows), *self.shape)
