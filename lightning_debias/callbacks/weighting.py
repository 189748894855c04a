"""Singh et al.'s three baselines that only weight entries of the loss."""

from typing import Any

import torch
from torch import Tensor

from lightning_debias.bias.groups import Groups
from lightning_debias.bias.pairs import PairSource
from lightning_debias.callbacks.tap.method import DebiasMethod
from lightning_debias.callbacks.tap.step import Step
from lightning_debias.errors import check_at_least, check_fraction


class _ExclusiveWeight(DebiasMethod):
    """A fixed weight on one of the two entries of a pair's exclusive images.

    Args:
        pairs: (biased, context) names, a CSV file or a preset.
        weight: The weight. All other entries have 1.
        **kwargs: As for ``DebiasMethod``.
    """

    def __init__(
        self, pairs: PairSource | None = None, *, weight: float = 10.0, **kwargs: Any
    ) -> None:
        super().__init__(pairs, **kwargs)
        check_at_least("weight", weight, 0)
        self.weight = float(weight)


class WeightedLoss(_ExclusiveWeight):
    """Weights the biased class's loss on images that lack its context."""

    serves_softmax = True

    def weights(self, step: Step) -> Tensor:
        """Return the (B, M) weights."""
        return step.spread(self.weight, step.groups.exclusive, step.biased)


class NegativePenalty(_ExclusiveWeight):
    """Weights the context's loss on images that have the biased class without it."""

    needs_context_class = True

    def weights(self, step: Step) -> Tensor:
        """Return the (B, M) weights."""
        return step.spread(self.weight, step.groups.exclusive, step.context)


def balancing_weights(counts: Groups, beta: float) -> Tensor:
    """Return (3, P) weights for exclusive images, co-occurring ones, and those without the class.

    Each is (1 - beta) / (1 - beta ** n), scaled so that a pair's smallest is 1. An empty group
    has no part in that.

    >>> balancing_weights(Groups(*torch.tensor([[2.0], [1], [1], [1]])), beta=0.5).flatten()
    tensor([1.5000, 1.0000, 1.0000])
    """
    sizes = torch.stack([counts.exclusive, counts.cooccur, counts.context_only + counts.neither])
    weights = (1 - beta) / (1 - beta**sizes)
    return (weights / weights.amin(dim=0)).where(sizes > 0, 1)


class ClassBalancing(DebiasMethod):
    """Weights a biased class's loss by the effective size of the image's group (Cui et al., 2019).

    Args:
        pairs: (biased, context) names, a CSV file or a preset.
        beta: Near 1, weights follow the inverse size. Near 0 they are all 1.
        **kwargs: As for ``DebiasMethod``.
    """

    needs_counts = serves_softmax = True

    def __init__(
        self, pairs: PairSource | None = None, *, beta: float = 0.99, **kwargs: Any
    ) -> None:
        super().__init__(pairs, **kwargs)
        check_fraction("beta", beta, inclusive=False)
        self.beta = beta

    def weights(self, step: Step) -> Tensor:
        """Return the (B, M) weights."""
        groups = step.groups
        masks = torch.stack(
            [groups.exclusive, groups.cooccur, groups.context_only | groups.neither]
        )
        by_pair = (masks * self._from_counts(balancing_weights, self.beta)[:, None]).sum(dim=0)
        return step.spread(by_pair, masks.any(dim=0), step.biased)
