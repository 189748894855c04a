"""Turn what a layer returns into a (B, C, H, W) map, by what its model says of its layout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_debias.errors import InputError

_PREFIX_TOKENS = (0, 1, 2, 5)  # None, a class token, DeiT's two, and DINOv2's with four registers.
_HINT = " If some are not patches, give the network an attribute num_prefix_tokens, as timm's have."


def as_map(
    output: Any, layer: nn.Module, model: nn.Module, image_size: Sequence[int], channels: int | None
) -> Tensor:
    """Return an NCHW, NHWC or token output as (B, C, H, W), without class or register tokens.

    Args:
        output: What the layer returned.
        layer: The layer, or the model itself.
        model: The module that holds it. The nearest part round the layer to state a fact counts.
        image_size: The input's height and width, whose proportions a grid of tokens has.
        channels: The width of the model's features, for one that does not state its layout.

    Raises:
        InputError: It is no map. The message can follow the layer's name.

    >>> tokens, vit = torch.zeros(1, 1 + 16, 6), nn.Identity()
    >>> as_map(tokens, vit, vit, image_size=(32, 128), channels=6).shape
    torch.Size([1, 6, 2, 8])
    """
    if not isinstance(output, Tensor) or output.ndim not in (3, 4):
        found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(f"returns {found}, not a map from before pooling.")
    around = [part for part in model.modules() if layer in part.modules()][::-1]

    def stated(name: str) -> Any:
        return next((getattr(part, name) for part in around if hasattr(part, name)), None)

    if output.ndim == 4:
        layout = "NCHW" if isinstance(layer, nn.Conv2d) else stated("output_fmt")
        is_last = layout == "NHWC" if layout else output.shape[3] == channels != output.shape[1]
        return output.permute(0, 3, 1, 2) if is_last else output
    tokens, prefix = output.shape[1], stated("num_prefix_tokens")
    rows, columns = getattr(stated("patch_embed"), "grid_size", None) or (0, 0)
    grids = [
        _grid(tokens - n, image_size) for n in (_PREFIX_TOKENS if prefix is None else [prefix])
    ]
    if rows and not stated("dynamic_img_size") and tokens - rows * columns == prefix:
        grids = [(0, rows, columns)]  # It is built for one size.
    misfit, height, width = min(grids)
    if misfit >= 1 or height * width < 2:
        raise InputError(
            f"returns {tokens} tokens, which are no grid over the image."
            + _HINT * (prefix is None and tokens > 1)
        )
    return torch.unflatten(output[:, -height * width :].transpose(1, 2), 2, (height, width))


def _grid(patches: int, image_size: Sequence[int]) -> tuple[float, int, int]:
    """Return the grid nearest to an image's proportions, and how far off: rounding gives < 1."""
    high, wide = image_size
    shapes = [(h, patches // h) for h in range(1, patches + 1) if patches % h == 0]
    fits = [(abs(h * wide - w * high) / max(high, wide), h, w) for h, w in shapes]
    return min(fits, default=(1.0, 0, 0))
