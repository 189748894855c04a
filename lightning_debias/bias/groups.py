"""The four groups into which a (biased, context) pair divides images."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_debias.errors import InputError

IndexPairs = Sequence[Sequence[int]] | Tensor
"""(biased, context) column indices, as tuples or as a (P, 2) tensor."""


class Groups(NamedTuple):
    """A value for each group: (N, P) masks of N images for P pairs, or their (P,) counts.

    Attributes:
        cooccur: The biased class with its context.
        exclusive: The biased class without its context.
        context_only: The context without the biased class.
        neither: Neither of the two.
    """

    cooccur: Tensor
    exclusive: Tensor
    context_only: Tensor
    neither: Tensor

    @classmethod
    def of(cls, biased: Tensor, context: Tensor) -> "Groups":
        """Return the masks for labels of 1, 0 and -1. An unknown label puts an image in none.

        The context can be any label, whether or not a model predicts it.
        """
        with_b, without_b, with_c, without_c = biased == 1, biased == 0, context == 1, context == 0
        return cls(with_b & with_c, with_b & without_c, without_b & with_c, without_b & without_c)

    def counts(self) -> "Groups":
        """Return how many images each mask holds."""
        return Groups(*(mask.sum(dim=0) for mask in self))


def pair_columns(pairs: IndexPairs, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (P,) biased and context indices, checked against the columns of ``like``."""
    expected = f"Pairs must be (biased, context) column indices below {like.shape[1]}"
    try:
        index = torch.as_tensor(pairs, dtype=torch.long).reshape(len(pairs), 2)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{expected}. For names, use index_pairs(pairs, classes).") from error
    wrong = ((index < 0) | (index >= like.shape[1])).any(dim=1) | (index[:, 0] == index[:, 1])
    if wrong.any():
        raise InputError(f"{expected}, and differ, but one is {tuple(index[wrong][0].tolist())}.")
    biased, context = index.to(like.device).unbind(dim=1)
    return biased, context


def pair_groups(targets: Tensor, pairs: IndexPairs) -> Groups:
    """Return the (N, P) masks of (N, M) labels.

    >>> skis_and_person = torch.tensor([[1, 1], [1, 0], [1, 1], [0, -1]])
    >>> [int(count) for count in pair_groups(skis_and_person, [(0, 1)]).counts()]
    [2, 1, 0, 0]
    """
    biased, context = pair_columns(pairs, targets)
    return Groups.of(targets[:, biased], targets[:, context])
