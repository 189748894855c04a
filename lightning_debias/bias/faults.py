"""Test every pair for the two faults: misses out of context, and false alarms in it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_ROWS_AT_ONCE = 65_536


class Evidence(NamedTuple):
    """Whether each of K classes scores higher with each of M contexts than without it.

    Attributes:
        z_scores: (K, M), Mann and Whitney's. NaN where a group has too few images.
        gaps: (K, M), the AUROC that the difference costs.
    """

    z_scores: Tensor
    gaps: Tensor


def weigh_evidence(
    scores: Tensor, targets: Tensor, min_images: int, columns: Sequence[int] | None = None
) -> dict[str, Evidence]:
    """Return the evidence on ``columns``, by default all, from (N, M) scores and labels.

    That of "misses" is from the images that have the class. That of "false_alarms" is from those
    that lack it, which Singh et al.'s Eq. 1 does not look at.

    Ties are broken at random, by a fixed seed. Counted as ties, a few non-zero scores in a small
    group would look far more unlikely than they are.
    """
    columns = range(scores.shape[1]) if columns is None else columns
    shuffle = np.random.default_rng(0).permutation(len(scores))
    values, labels = (own[:, list(columns)].T.contiguous().numpy() for own in (scores, targets))
    orders = [shuffle[own[shuffle].argsort()] for own in values]
    contexts, evidence = [(targets == label).double() for label in (1, 0)], {}
    for fault, label in (("misses", 1), ("false_alarms", 0)):
        # An image's rank on its own side, and the share of the other side that it outscores.
        ranks, wins = np.zeros((2, len(columns), len(scores)))
        for place, order in enumerate(orders):
            ordered = labels[place][order]
            own, beaten = ordered == label, (ordered == 1 - label).cumsum()
            if beaten[-1] >= min_images:
                ranks[place, order[own]] = np.arange(1, own.sum() + 1)
                wins[place, order[own]] = beaten[own] / beaten[-1]
        evidence[fault] = _compare(
            torch.from_numpy(ranks), torch.from_numpy(wins), contexts, min_images
        )
    return evidence


def p_values(z_scores: Tensor, tests: int) -> Tensor:
    """Return one-sided p-values, multiplied by the number of tests as Bonferroni has it."""
    return (torch.erfc(z_scores / 2**0.5) / 2 * max(tests, 1)).clamp(max=1)


def context_counts(targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (M, M) numbers of each row's class's images with the column's, and without it."""
    together, apart = torch.zeros(2, targets.shape[1], targets.shape[1])
    for rows in targets.split(_ROWS_AT_ONCE):
        present = (rows == 1).float()
        together += present.T @ present
        apart += present.T @ (rows == 0).float()
    return together, apart


def context_shares(targets: Tensor) -> Tensor:
    """Return the (M, M) share of each row's class's images that have the column's class."""
    together, apart = context_counts(targets)
    return together / (together + apart).clamp(min=1)


def _compare(ranks: Tensor, wins: Tensor, contexts: list[Tensor], min_images: int) -> Evidence:
    """Compare the images with each context to those without. A rank of 0 is no member."""
    members = (ranks > 0).double()
    has, lacks = contexts
    complete = bool((has + lacks).all())  # With no unknown label, half the products are not needed.

    def by_context(values: Tensor) -> tuple[Tensor, Tensor]:
        with_it = values @ has
        return with_it, values.sum(dim=1, keepdim=True) - with_it if complete else values @ lacks

    (n1, n0), (sum1, sum0), (wins1, wins0) = map(by_context, (members, ranks, wins))
    n, squares = n1 + n0, ranks.square()
    squares = squares.sum(dim=1, keepdim=True) if complete else squares @ (has + lacks)
    variance = (squares - (sum1 + sum0).square() / n) / (n - 1)
    z_scores = (sum1 / n1 - sum0 / n0) / (variance * (1 / n1 + 1 / n0)).sqrt()
    return Evidence(
        z_scores.where(n1.minimum(n0) >= min_images, torch.nan), wins1 / n1 - wins0 / n0
    )
