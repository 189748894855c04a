"""A tensor that grows a batch at a time."""

import torch
from torch import Tensor

from lightning_debias.errors import InputError


class GrowingTensor:
    """Joins batches in one buffer on the CPU, as they come.

    A list of them can take many times their size: the small tensors that are kept lie between the
    large ones that each step frees, and glibc's allocator then cannot use those gaps again.

    >>> rows = GrowingTensor()
    >>> for batch in torch.arange(6).view(2, 3).T.split(2):
    ...     rows.append(batch)
    >>> rows.whole().tolist()
    [[0, 3], [1, 4], [2, 5]]
    """

    def __init__(self) -> None:
        self._bytes, self._count, self._empty = bytearray(), 0, torch.empty(0)

    def append(self, batch: Tensor) -> None:
        """Add (B, ...) rows, of the same shape and type as the others."""
        if not self._count:
            self._empty = torch.empty(0, *batch.shape[1:], dtype=batch.dtype)
        if (batch.shape[1:], batch.dtype) != (self._empty.shape[1:], self._empty.dtype):
            raise InputError(
                f"The batches differ: one has rows of {tuple(self._empty.shape[1:])} "
                f"{self._empty.dtype}, and a later one of {tuple(batch.shape[1:])} {batch.dtype}."
            )
        self._count += len(batch)
        self._bytes += batch.detach().cpu().numpy().tobytes()

    def whole(self) -> Tensor:
        """Return all the rows, without a copy. No more may be added."""
        shape, dtype = (self._count, *self._empty.shape[1:]), self._empty.dtype
        if not self._bytes:
            return torch.empty(shape, dtype=dtype)
        return torch.frombuffer(self._bytes, dtype=dtype).view(shape)
