"""The head of Singh et al.'s "split biased" baseline."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_debias.metrics.context import ByContext
from lightning_debias.network.heads.start import Bias, Classifier


class SplitBiasedHead(Classifier):
    """A linear head on which the ``SplitBiased`` callback makes each biased class two.

    Such a class's own row then stands for its exclusive images, and a second row for its
    co-occurring ones. The head returns one logit for both, whose odds are the sum of theirs.

    Args:
        in_features: Width of the features.
        num_classes: Number of classes, before any is split.
        bias: As for ``LinearHead``.
        init_scale: Scales the random starting weights.
    """

    is_split: Tensor

    def __init__(
        self, in_features: int, num_classes: int, bias: Bias = True, init_scale: float = 1.0
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_classes, in_features))
        self.register_parameter("bias", nn.Parameter(torch.empty(num_classes)) if bias else None)
        self._start(bias, init_scale)
        # A row for every class, because the optimiser is built before the pairs may be known.
        self.cooccur = nn.Linear(in_features, num_classes, bias=bool(bias))
        self.register_buffer("is_split", torch.zeros(num_classes, dtype=torch.bool))

    @torch.no_grad()
    def split(self, classes: Tensor) -> None:
        """Split the classes with these indices. Each second row starts as a copy of the first."""
        new = classes[~self.is_split[classes]]
        self.cooccur.weight[new] = self.weight[new]
        if self.bias is not None:
            self.cooccur.bias[new] = self.bias[new]
        self.is_split.zero_()[classes] = True

    def group_logits(self, features: Tensor) -> ByContext:
        """Return (B, M) logits for either group. They differ only for the split classes."""
        exclusive = F.linear(features, self.weight, self.bias)
        return ByContext(exclusive, torch.where(self.is_split, self.cooccur(features), exclusive))

    def forward(self, features: Tensor) -> Tensor:
        """Return the (B, M) logits of (B, D) features."""
        exclusive, cooccur = self.group_logits(features)
        return torch.where(self.is_split, torch.logaddexp(exclusive, cooccur), exclusive)
