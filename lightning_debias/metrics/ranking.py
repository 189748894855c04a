"""Metrics that need no threshold."""

import numpy as np
import torch
from torch import Tensor

from lightning_debias.labels import checked


def average_precision(scores: Tensor, targets: Tensor) -> Tensor:
    """Return each class's average precision, as scikit-learn defines it, ties included.

    Args:
        scores: (N, M) logits or any other scores. Only their order matters; prefer logits,
            because a saturated sigmoid makes ties.
        targets: (N, M) labels: 1, 0, or -1 for unknown. Unknown entries are left out.

    Returns:
        (M,) fractions, NaN where a class has no positive.
    """
    scores, targets = checked(scores, targets)
    by_class = zip(scores.T.contiguous().cpu().numpy(), targets.T.cpu().char().numpy(), strict=True)
    result = np.full(scores.shape[1], np.nan)
    for index, (values, labels) in enumerate(by_class):
        positives = np.sort(values[labels == 1])
        if len(positives):
            # AP is the mean, over the positives, of the precision at that positive's own score.
            known = np.sort(values[labels >= 0])
            hits = len(positives) - np.searchsorted(positives, positives)
            retrieved = len(known) - np.searchsorted(known, positives)
            result[index] = np.mean(hits / retrieved)
    return torch.from_numpy(result).to(scores)


def hard_negative_rate(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the share of negatives whose probability exceeds their class's mean on positives.

    This is the orange curve of Liu et al.'s Figure 4. Classes with no positive are left out.

    Args:
        logits: (N, M) logits, not probabilities.
        targets: (N, M) labels: 1, 0, or -1 for unknown.
    """
    probabilities = logits.float().sigmoid()
    positive = targets == 1
    negative = (targets == 0) & positive.any(dim=0)
    typical = probabilities.masked_fill(~positive, torch.nan).nanmean(dim=0)
    return (negative & (probabilities > typical)).sum() / negative.sum()
