"""Metrics that need no threshold."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_debias.bias.labels import checked

_WORTH_THREADS = 10_000  # Images.


def average_precision(scores: Tensor, targets: Tensor) -> Tensor:
    """Return each class's average precision, as scikit-learn defines it, ties included.

    Args:
        scores: (N, M) logits or any other scores. Only their order matters; prefer logits,
            because a saturated sigmoid makes ties.
        targets: (N, M) labels: 1, 0, or -1 for unknown. Unknown entries are left out.

    Returns:
        (M,) fractions, NaN where a class has no positive.

    >>> average_precision(torch.tensor([[3.0], [2], [1]]), torch.tensor([[1], [0], [1]]))
    tensor([0.8333])
    """
    scores, targets = checked(scores, targets)
    by_class = [table.T.contiguous().cpu().numpy() for table in (scores, targets.char())]
    if len(scores) < _WORTH_THREADS:
        result = list(map(_of_one_class, *by_class))
    else:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # Sorting frees the GIL.
            result = list(pool.map(_of_one_class, *by_class))
    return scores.new_tensor(result)


def _of_one_class(values: NDArray[np.floating], labels: NDArray[np.int8]) -> float:
    """Return the mean, over the positives, of the precision at that positive's own score."""
    positives = np.sort(values[labels == 1])
    if not len(positives):
        return np.nan
    rivals = np.sort(values.compress((values >= positives[0]) & (labels >= 0)))
    hits = len(positives) - np.searchsorted(positives, positives)
    retrieved = len(rivals) - np.searchsorted(rivals, positives)
    return float(np.mean(hits / retrieved))


def hard_negative_rate(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the share of negatives whose probability exceeds their class's mean on positives.

    This is the orange curve of Liu et al.'s Figure 4. Classes with no positive are left out.

    Args:
        logits: (N, M) logits, not probabilities.
        targets: (N, M) labels: 1, 0, or -1 for unknown.

    >>> hard_negative_rate(torch.tensor([[1.0], [2], [-2]]), torch.tensor([[1], [0], [0]]))
    tensor(0.5000)
    """
    probabilities = logits.float().sigmoid()
    positive = targets == 1
    negative = (targets == 0) & positive.any(dim=0)
    typical = probabilities.masked_fill(~positive, torch.nan).nanmean(dim=0)
    return (negative & (probabilities > typical)).count_nonzero() / negative.count_nonzero()
