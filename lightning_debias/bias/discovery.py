"""Find the classes that lean most on a context (Singh et al., Eq. 1 and 2)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from lightning_debias.bias.labels import checked, within
from lightning_debias.errors import InputError, check_at_least, check_fraction

_ROUNDING = 1e-14
_AT_ONCE = 4096  # Images, so that the sparse products stay in the CPU's cache.


class BiasedPair(NamedTuple):
    """A class and the context on which it leans.

    Attributes:
        biased: The class's column.
        context: The context's column.
        bias: The class's mean probability with the context, divided by that without it.
        cooccur: How many images gave the first mean.
        exclusive: How many gave the second.
    """

    biased: int
    context: int
    bias: float
    cooccur: int
    exclusive: int


def find_biased_pairs(
    probabilities: Tensor,
    targets: Tensor,
    k: int = 20,
    min_cooccurrence: float = 0.2,
    min_exclusive: int = 5,
    *,
    train_targets: Tensor | None = None,
    candidates: Sequence[int] | None = None,
) -> list[BiasedPair]:
    """Return each class's strongest context, for the ``k`` most biased classes in order.

    Args:
        probabilities: (N, M) probabilities, not logits, of images that the model did not train on.
        targets: (N, M) labels: 1, 0, or -1 for unknown.
        k: The most pairs to return.
        min_cooccurrence: The least share of a class's images that must have the context.
        min_exclusive: The fewest of the N images that must have the class without the context.
        train_targets: The training labels, on which to count that share. By default, ``targets``.
        candidates: The columns that may be biased classes. By default, all.
    """
    check_discovery_options(k, min_cooccurrence, min_exclusive)
    probabilities, targets = checked(probabilities, targets)
    if not (within(probabilities, 0, 1) or within(probabilities[targets >= 0], 0, 1)):
        raise InputError("Discovery needs probabilities from 0 to 1. Apply a sigmoid to logits.")
    probabilities, targets = probabilities.cpu(), targets.cpu()
    train = targets if train_targets is None else torch.as_tensor(train_targets).cpu()
    if train.shape[1:] != targets.shape[1:]:
        raise InputError(
            f"train_targets is {tuple(train.shape)}, but there are {targets.shape[1]} classes."
        )

    # In each (M, M) table, the row is the biased class and the column is the context.
    cooccur, exclusive, with_context, without = _sums_by_context(targets, probabilities)
    bias = (with_context / cooccur) / (without / exclusive)
    often, apart = (cooccur, exclusive) if train is targets else _sums_by_context(train)
    eligible = (often / (often + apart) >= min_cooccurrence) & (exclusive >= min_exclusive)
    strongest, contexts = bias.where(eligible & ~bias.isnan(), -1).max(dim=1)

    allowed = range(len(bias)) if candidates is None else set(candidates)
    order = strongest.argsort(descending=True, stable=True).tolist()
    best = [(b, int(contexts[b])) for b in order if b in allowed and strongest[b] >= 0]
    return [
        BiasedPair(b, c, float(bias[b, c]), int(cooccur[b, c]), int(exclusive[b, c]))
        for b, c in best[:k]
    ]


def check_discovery_options(k: int, min_cooccurrence: float, min_exclusive: int) -> None:
    """Raise unless the options of ``find_biased_pairs`` make sense."""
    check_at_least("k", k, 1)
    check_fraction("min_cooccurrence", min_cooccurrence)
    check_at_least("min_exclusive", min_exclusive, 0)


def _sums_by_context(targets: Tensor, values: Tensor | None = None) -> list[Tensor]:
    """Count each class's images with each context and without, and then sum ``values`` likewise.

    Labels are mostly 0, so the sums without a context are the totals less the others.
    """
    labels, classes = targets.char().numpy(), targets.shape[1]
    together, unsure = np.zeros((2, 1 if values is None else 2, classes, classes))
    at_once = max(_AT_ONCE, 4 * classes)  # Each part also costs a pass over the (M, M) tables.
    for start in range(0, len(labels), at_once):
        rows = slice(start, start + at_once)
        present, unknown = _sparse(labels[rows] == 1), _sparse(labels[rows] < 0)
        tables = [present]
        if values is not None:
            entries = values[rows].numpy()[present.nonzero()].astype(float)
            tables.append(csr_array((entries, present.indices, present.indptr), present.shape))
        together += [(table.T @ present).toarray() for table in tables]
        unsure += [(table.T @ unknown).toarray() for table in tables]
    total = together.diagonal(axis1=1, axis2=2)[..., None]
    apart = total - together - unsure
    apart[apart <= _ROUNDING * total] = 0
    return [torch.from_numpy(own) for both in zip(together, apart, strict=True) for own in both]


def _sparse(mask: NDArray[np.bool_]) -> csr_array:
    places, (images, classes) = np.flatnonzero(mask), mask.shape
    starts = np.searchsorted(places, np.arange(images + 1) * classes)
    return csr_array((np.ones(len(places)), places % classes, starts), mask.shape)
