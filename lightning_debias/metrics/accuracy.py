"""The accuracy of a single-label task, overall and for each class in each situation."""

import torch
from torch import Tensor

from lightning_debias.bias.contexts import group_sizes


def is_right(scores: Tensor, targets: Tensor) -> Tensor:
    """Return the (N,) mask of the images whose best-scored class is theirs."""
    return targets.gather(1, scores.argmax(dim=1, keepdim=True))[:, 0] == 1


def accuracy(scores: Tensor, targets: Tensor) -> Tensor:
    """Return the share of the labelled images whose best-scored class is theirs.

    >>> accuracy(torch.tensor([[2.0, 1], [2, 1]]), torch.eye(2))
    tensor(0.5000)
    """
    return is_right(scores, targets).sum() / (targets == 1).any(dim=1).sum()


def group_accuracy(scores: Tensor, targets: Tensor, situations: Tensor) -> Tensor:
    """Return the (M, S) accuracy of each class in each of (N, S) situations; NaN where it has none.

    >>> group_accuracy(torch.tensor([[2.0, 1], [2, 1]]), torch.eye(2), torch.eye(2).bool())
    tensor([[1., nan],
            [nan, 0.]])
    """
    hits = situations & is_right(scores, targets)[:, None]
    return group_sizes(targets, hits) / group_sizes(targets, situations)


def worst_group_accuracy(scores: Tensor, targets: Tensor, situations: Tensor) -> Tensor:
    """Return the lowest ``group_accuracy`` of the groups that have an image."""
    lowest = group_accuracy(scores, targets, situations).nan_to_num(torch.inf).min()
    return lowest.where(lowest.isfinite(), torch.nan)
