"""How much a class leans on its context, in figures that plain accuracy cannot buy.

A better model finds more and raises fewer false alarms in every group, so its APs rise even if it
leans as much as before. These figures compare the groups with each other instead, at the threshold
where the model finds the same share of the class's images.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_debias.bias.groups import Groups, IndexPairs, pair_columns, pair_groups
from lightning_debias.bias.labels import checked

EQUAL_RECALL = 0.8


class Leaning(NamedTuple):
    """Both figures, for each pair or for all together.

    Attributes:
        recall_lost: The share of the recall with the context that is lost without it. 0 is none.
        false_alarm_ratio: False alarms beside the context, over those with neither. 1 is none.
    """

    recall_lost: Tensor
    false_alarm_ratio: Tensor

    @classmethod
    def of(cls, rates: Groups) -> "Leaning":
        """Return the figures of ``rates_at_equal_recall``, or of their means over the pairs.

        >>> Leaning.of(Groups(*torch.tensor([0.8, 0.6, 0.3, 0.1])))
        Leaning(recall_lost=tensor(0.2500), false_alarm_ratio=tensor(3.))
        """
        return cls(1 - rates.exclusive / rates.cooccur, rates.context_only / rates.neither)


def equal_recall_threshold(scores: Tensor, labels: Tensor) -> float:
    """Return the score from which a class's (N,) scores find ``EQUAL_RECALL`` of its images.

    >>> equal_recall_threshold(torch.arange(10.0), torch.ones(10))
    1.0
    """
    ordered = scores[labels == 1].sort(descending=True).values
    return float(ordered[int(EQUAL_RECALL * len(ordered))]) if len(ordered) else torch.nan


def rates_at_equal_recall(scores: Tensor, targets: Tensor, pairs: IndexPairs) -> Groups:
    """Return the (P,) shares of each group on which the biased class reaches that threshold.

    >>> targets = torch.tensor([[1, 1], [1, 0], [0, 1], [0, 0]])
    >>> logits = torch.tensor([[3.0, 0], [-1, 0], [1, 0], [-2, 0]])
    >>> torch.cat(rates_at_equal_recall(logits, targets, [(0, 1)]))
    tensor([1., 1., 1., 0.])
    """
    scores, targets = checked(scores, targets)
    biased, groups = pair_columns(pairs, targets)[0], pair_groups(targets, pairs)
    cuts = scores.new_tensor([equal_recall_threshold(scores[:, b], targets[:, b]) for b in biased])
    fires = torch.where(cuts.isnan(), torch.nan, scores[:, biased] >= cuts)
    return Groups(*((fires * group).sum(dim=0) / group.sum(dim=0) for group in groups))
