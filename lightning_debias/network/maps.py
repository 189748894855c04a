"""Class activation maps (Zhou et al., CVPR 2016)."""

import torch
from torch import Tensor

# Below this range a map is rounding noise, and scaling it up would give enormous gradients.
_FLAT = 1e-6


def class_activation_maps(feature_map: Tensor, weight: Tensor) -> Tensor:
    """Return (B, K, H, W) maps in fp32, from a (B, D, H, W) map and K rows of a classifier.

    Tokens of shape (B, D, L) give (B, K, L).

    >>> class_activation_maps(torch.tensor([[[1, 0], [0, 1]]]), torch.tensor([[2, -3]]))
    tensor([[[ 2., -3.]]])
    """
    return torch.einsum("kd,bd...->bk...", weight.float(), feature_map.float())


def scale_maps(maps: Tensor) -> Tensor:
    """Scale each of (B, K, ...) maps to [0, 1] by its own range. A flat map becomes 0.

    >>> scale_maps(torch.tensor([[[2.0, 3, 6], [5, 5, 5]]])).tolist()
    [[[0.0, 0.25, 1.0], [0.0, 0.0, 0.0]]]
    """
    flat = maps.flatten(2)
    raised = flat - flat.amin(dim=2, keepdim=True)
    span = raised.amax(dim=2, keepdim=True)
    return (raised / span.masked_fill(span < _FLAT, torch.inf)).view_as(maps)


def split_maps(feature_map: Tensor, weight: Tensor, is_object: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maps of W_o and of W_s, which add up to the whole (Singh et al., Figure 9).

    ``is_object`` is the (D,) mask of the features in x_o.

    >>> split_maps(torch.ones(1, 2, 1), torch.tensor([[2, 3]]), torch.tensor([True, False]))
    (tensor([[[2.]]]), tensor([[[3.]]]))
    """
    is_object = is_object.to(weight.device)
    return (
        class_activation_maps(feature_map, weight * is_object),
        class_activation_maps(feature_map, weight * ~is_object),
    )
