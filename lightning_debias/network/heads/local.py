"""The local head: classify each patch, and pool afterwards."""

import math

import torch
from torch import Tensor, nn

from lightning_debias.errors import InputError
from lightning_debias.network.heads.start import Bias, Classifier


def pool_patches(logits: Tensor, sharpness: float = 1.0, where: Tensor | None = None) -> Tensor:
    """Return 1/r · log(mean(exp(r · logits))) over the last axis, which is that of the patches.

    This is log-sum-exp pooling (Pinheiro and Collobert, CVPR 2015). It goes from the mean, for r
    near 0, to the maximum.

    Args:
        logits: (..., P) logits of the patches.
        sharpness: r.
        where: The (..., P) mask of the patches that may show the class. The others count as blank.

    >>> patches = torch.tensor([3.0, -3.0, -3.0, -3.0])
    >>> pool_patches(patches), pool_patches(patches, where=patches < 0)
    (tensor(1.6211), tensor(-3.2877))
    """
    scaled = logits if sharpness == 1 else sharpness * logits
    if where is not None:  # Not -inf, at which an empty mask would give NaN gradients.
        scaled = scaled.masked_fill(~where, -1e4)
    return (scaled.logsumexp(dim=-1) - math.log(logits.shape[-1])) / sharpness


class LocalHead(Classifier):
    """A linear layer on each patch of the feature map, whose logits are then pooled.

    Object and context are judged apart, instead of being mixed into one vector first. It gains
    most on features that describe each patch, such as a frozen DINOv2's.

    Args:
        in_features: Channels of the map.
        num_classes: Number of classes.
        sharpness: r of the pooling. Higher values let fewer patches decide.
        bias: As for ``LinearHead``.
        init_scale: Scales the random starting weights.
    """

    needs_feature_map = True

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        sharpness: float = 1.0,
        bias: Bias = "prior",
        init_scale: float = 0.1,
    ) -> None:
        super().__init__()
        if not sharpness > 0:
            raise InputError(f"sharpness must be above 0, but is {sharpness}.")
        self.sharpness = sharpness
        self.weight = nn.Parameter(torch.empty(num_classes, in_features))
        self.register_parameter("bias", nn.Parameter(torch.empty(num_classes)) if bias else None)
        self._start(bias, init_scale)

    def forward(self, features: Tensor, feature_map: Tensor | None = None) -> Tensor:
        """Return the (B, M) logits of a (B, D, H, W) map, given alone or after pooled features."""
        maps = self.patch_logits(features, feature_map)
        logits = pool_patches(maps.flatten(2), self.sharpness)
        # This adds nothing, but DDP then sees any layers that follow the backbone's own pooling.
        return logits + features[:, :0].sum() if self.training else logits

    def patch_logits(self, features: Tensor, feature_map: Tensor | None = None) -> Tensor:
        """Return the (B, M, H, W) logits of the patches, in at least fp32: each class's map."""
        found = features if feature_map is None else feature_map
        if found.ndim != 4 or found.shape[1] != self.weight.shape[1]:
            raise InputError(
                f"LocalHead needs a map of shape (images, {self.weight.shape[1]}, height, width), "
                f"but got {tuple(found.shape)}."
            )
        logits = nn.functional.linear(found.permute(0, 2, 3, 1), self.weight, self.bias)
        return logits.permute(0, 3, 1, 2).to(torch.promote_types(logits.dtype, torch.float32))
