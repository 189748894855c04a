"""The interventional classifier: Eq. 5 of Liu et al., CVPR 2022."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_debias.errors import InputError
from lightning_debias.network.heads.start import Bias, Classifier

# A slice of ReLU features can be all zero.
_NORM_FLOOR = 1e-6


def without_autocast(like: Tensor) -> torch.autocast:
    """Return a block that turns autocast off on a tensor's device. The meta device has none."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)


class InterventionalHead(Classifier):
    """The logits τ/N · Σₙ wₙ·xₙ / ((‖wₙ‖ + α) ‖xₙ‖), over N slices of the features.

    It works in fp32 whatever the run's precision.

    Args:
        in_features: Width of the features.
        num_classes: Number of classes.
        num_heads: N, the number of slices.
        tau: τ, the scale of the logits.
        alpha: α, added to the norm of each weight slice.
        bias: Add a term for each class, which Eq. 5 lacks. It starts at zero, or with "prior" at
            the class's log odds in the training labels.
        init_scale: Scales the random starting weights. The normalisation blows a random start up
            into logits that are far from zero, and a small start avoids that.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        num_heads: int = 4,
        tau: float = 32.0,
        alpha: float = 1 / 32,
        bias: Bias = False,
        init_scale: float = 1.0,
    ) -> None:
        super().__init__()
        if num_heads < 1 or in_features % num_heads:
            raise InputError(f"num_heads={num_heads} does not divide {in_features} features.")
        if tau <= 0 or alpha < 0:
            raise InputError(f"tau must be above 0 and alpha at least 0; got {tau} and {alpha}.")
        self.num_heads = num_heads
        self.tau = tau
        self.alpha = alpha
        self.weight = nn.Parameter(torch.empty(num_classes, in_features))
        self.register_parameter("bias", nn.Parameter(torch.empty(num_classes)) if bias else None)
        self._start(bias, init_scale)

    def forward(self, features: Tensor) -> Tensor:
        """Return the (B, M) logits of (B, D) features."""
        return self.project(self.normalise(features))

    def normalise(self, features: Tensor) -> Tensor:
        """Return xₙ / ‖xₙ‖ for each slice, joined again as (B, D)."""
        return F.normalize(self._slices(features), dim=-1, eps=_NORM_FLOOR).flatten(-2)

    def project(self, directions: Tensor) -> Tensor:
        """Return τ/N · Σₙ wₙ·dₙ / (‖wₙ‖ + α), for (B, D) directions that are left as they are."""
        with without_autocast(directions):
            weight = self._slices(self.weight)
            weight = weight / (weight.norm(dim=-1, keepdim=True) + self.alpha).clamp(_NORM_FLOOR)
            logits: Tensor = self.tau / self.num_heads * F.linear(directions, weight.flatten(-2))
        return logits if self.bias is None else logits + self.bias

    def _slices(self, rows: Tensor) -> Tensor:
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        return torch.unflatten(rows.to(dtype), -1, (self.num_heads, -1))
