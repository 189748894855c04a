"""Every figure of Singh et al.'s evaluation, for named pairs on one split."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_debias.bias.contexts import Contexts
from lightning_debias.bias.groups import Groups, pair_groups
from lightning_debias.bias.labels import checked
from lightning_debias.bias.pairs import Pair, index_classes
from lightning_debias.metrics.context import (
    ByContext,
    context_average_precision,
    context_top_k_recall,
    false_alarm_rate,
)
from lightning_debias.metrics.ranking import average_precision


@dataclass(frozen=True)
class PairScores:
    """A split's scores, as fractions. NaN marks a figure whose group has no image.

    Attributes:
        pairs: The P (biased, context) names.
        counts: The (P,) sizes of the four groups.
        by_pair: (P,) values by name, such as ``exclusive_AP``.
        overall: ``mAP`` and ``non_biased_mAP``.
    """

    pairs: list[Pair]
    counts: Groups
    by_pair: dict[str, Tensor]
    overall: dict[str, Tensor]

    def means(self) -> dict[str, Tensor]:
        """Return the means over the pairs, leaving out undefined ones, and the overall figures."""
        return self.overall | {
            name.replace("_AP", "_mAP"): values.nanmean() for name, values in self.by_pair.items()
        }

    def flat(self) -> dict[str, Tensor]:
        """Return the means, and each pair's figures as ``<figure>/<biased>|<context>``."""
        return self.means() | {
            f"{name}/{biased}|{context}": value
            for name, values in self.by_pair.items()
            for (biased, context), value in zip(self.pairs, values, strict=True)
        }


def score_pairs(
    logits: Tensor,
    targets: Tensor,
    pairs: Sequence[Pair],
    classes: Sequence[str],
    non_biased: Sequence[str] | None = None,
    group_logits: ByContext | None = None,
    contexts: Contexts | None = None,
) -> PairScores:
    """Score a split in and out of context.

    Args:
        logits: (N, M) logits, not probabilities.
        targets: (N, M) labels: 1, 0, or -1 for unknown.
        pairs: (biased, context) names.
        classes: The M class names.
        non_biased: The classes of ``non_biased_mAP``, by default all. Biased ones are left out.
        group_logits: Separate logits by which to score the two groups, as split biased has.
        contexts: The labels together with the contexts that are no class, if a pair names one.

    >>> targets = torch.tensor([[1, 1], [1, 0], [0, 1], [0, 0]])
    >>> logits = torch.tensor([[3.0, 0], [-1, 0], [1, 0], [-2, 0]])
    >>> scores = score_pairs(logits, targets, [("skis", "person")], ["skis", "person"])
    >>> scores.means()["exclusive_mAP"]
    tensor(0.5000)
    """
    known = contexts or Contexts(classes, (), checked(logits, targets)[1])
    index = known.index(pairs)
    by_class = average_precision(logits, targets)
    others = index_classes(classes if non_biased is None else non_biased, classes, "non_biased")
    others = sorted(set(others) - {biased for biased, _ in index})
    sides = (logits, *(group_logits or (logits, logits)))
    logits, exclusive, cooccur = (known.padded(side, -torch.inf) for side in sides)
    targets = known.values
    alarms = false_alarm_rate(logits, targets, index)
    by_pair = {
        "exclusive_AP": context_average_precision(exclusive, targets, index).exclusive,
        "cooccur_AP": context_average_precision(cooccur, targets, index).cooccur,
        "exclusive_top3_recall": context_top_k_recall(exclusive, targets, index).exclusive,
        "cooccur_top3_recall": context_top_k_recall(cooccur, targets, index).cooccur,
        "false_alarm": alarms.context_only,
        "false_alarm_neither": alarms.neither,
    }
    overall = {"mAP": by_class.nanmean(), "non_biased_mAP": by_class[others].nanmean()}
    return PairScores(list(pairs), pair_groups(targets, index).counts(), by_pair, overall)
