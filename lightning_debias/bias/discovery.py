"""Find the classes that lean most on a context (Singh et al., Eq. 1 and 2)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_debias.bias.counting import in_blocks, sums_by_context
from lightning_debias.bias.labels import checked, within
from lightning_debias.errors import InputError, check_at_least, check_fraction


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

    >>> targets = torch.tensor([[1, 1], [1, 0]])
    >>> find_biased_pairs(torch.tensor([[0.8, 0.9], [0.4, 0.1]]), targets, min_exclusive=1)
    [BiasedPair(biased=0, context=1, bias=2.0, cooccur=1, exclusive=1)]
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

    classes, found = targets.shape[1], list[tuple[float, ...]]()
    allowed = range(classes) if candidates is None else set(candidates)
    common = np.flatnonzero(np.count_nonzero((targets == 1).numpy(), axis=0) > min_exclusive)
    for block in in_blocks([b for b in common.tolist() if b in allowed], classes):
        # In each table, the row is the biased class and the column is the context.
        cooccur, exclusive, with_context, without = sums_by_context(targets, block, probabilities)
        bias = (with_context / cooccur) / (without / exclusive)
        often, apart = (cooccur, exclusive) if train is targets else sums_by_context(train, block)
        eligible = (often / (often + apart) >= min_cooccurrence) & (exclusive >= min_exclusive)
        strongest, contexts = bias.where(eligible & ~bias.isnan(), -1).max(dim=1)
        counts = (table[range(len(block)), contexts].long() for table in (cooccur, exclusive))
        found += zip(block, *(x.tolist() for x in (contexts, strongest, *counts)), strict=True)
    pairs = [pair for pair in map(BiasedPair._make, found) if pair.bias >= 0]
    return sorted(pairs, key=lambda pair: -pair.bias)[:k]


def check_discovery_options(k: int, min_cooccurrence: float, min_exclusive: int) -> None:
    """Raise unless the options of ``find_biased_pairs`` make sense."""
    check_at_least("k", k, 1)
    check_fraction("min_cooccurrence", min_cooccurrence)
    check_at_least("min_exclusive", min_exclusive, 0)
