"""Tables of classes by contexts, a block of rows at a time, so that classes can be many."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

_ROUNDING = 1e-14
_IMAGES_AT_ONCE = 4096  # So that the sparse products stay in the CPU's cache.
_ENTRIES_AT_ONCE = 1 << 21


def in_blocks(columns: Sequence[int], width: int) -> list[list[int]]:
    """Split classes so that a table with a row of ``width`` for each stays small."""
    size = max(1, _ENTRIES_AT_ONCE // max(width, 1))
    return [list(columns[start : start + size]) for start in range(0, len(columns), size)]


def sums_by_context(
    targets: Tensor, columns: Sequence[int], values: Tensor | None = None
) -> list[Tensor]:
    """Count each class's images with each context and without, and then sum ``values`` likewise.

    Each table is (K, M), for K ``columns`` of (N, M) labels. Labels are mostly 0, so the sums
    without a context are the totals less the others.

    >>> sums_by_context(torch.tensor([[1, 1], [1, 0], [1, 0], [1, -1]]), [0])[1].tolist()
    [[0.0, 2.0]]
    """
    labels, classes = targets.char().numpy(), targets.shape[1]
    together, unsure = np.zeros((2, 1 if values is None else 2, len(columns), classes))
    at_once = max(_IMAGES_AT_ONCE, 4 * classes)  # Each part also costs a pass over the tables.
    for start in range(0, len(labels), at_once):
        rows = slice(start, start + at_once)
        present, unknown = sparse(labels[rows] == 1), sparse(labels[rows] < 0)
        tables = [present]
        if values is not None:
            entries = values[rows].numpy()[present.nonzero()].astype(float)
            tables.append(csr_array((entries, present.indices, present.indptr), present.shape))
        tables = [table[:, columns].T for table in tables]
        together += [(table @ present).toarray() for table in tables]
        unsure += [(table @ unknown).toarray() for table in tables]
    total = together[:, np.arange(len(columns)), columns][..., None]
    apart = total - together - unsure
    apart[apart <= _ROUNDING * total] = 0
    return [torch.from_numpy(sums) for both in zip(together, apart, strict=True) for sums in both]


def sparse(mask: NDArray[np.bool_]) -> csr_array:
    """Return an (N, M) mask as a sparse matrix of ones, faster than SciPy's constructor does."""
    places, (images, classes) = np.flatnonzero(mask), mask.shape
    starts = np.searchsorted(places, np.arange(images + 1) * classes)
    return csr_array((np.ones(len(places)), places % classes, starts), mask.shape)
