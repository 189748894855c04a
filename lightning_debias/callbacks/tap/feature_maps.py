"""Read any network's feature map as (B, D, L): D channels at each of L positions."""

import math
from typing import Any

from torch import Tensor, nn

from lightning_debias.errors import InputError
from lightning_debias.network.access import layers_by_name
from lightning_debias.network.backbone import Backbone

_PREFIX_TOKENS = (0, 1, 2, 5)  # None, a class token, DeiT's two, and DINOv2's with four registers.
_POOLING_NAMES = {"avgpool", "global_pool", "head", "heads", "head_drop", "fc_norm", "attn_pool"}


def as_positions(output: Any, layer: nn.Module, owner: nn.Module, name: str, width: int) -> Tensor:
    """Return a layer's NCHW, NHWC or token output as (B, D, L), without prefix tokens.

    Args:
        output: What the layer returned.
        layer: The layer.
        owner: The module that holds it, in which a timm network may state its layout.
        name: The layer's name in ``owner``.
        width: How many features the classifier takes.
    """
    if isinstance(layer, Backbone):
        output = layer.as_map(output[1])
    if not isinstance(output, Tensor) or output.ndim not in (3, 4):
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"feature_map={name!r} returns {found}, not a map from before pooling.")
    if output.ndim == 3 and output.shape[2] == width:
        positions = output[:, _prefix_tokens(output.shape[1], owner, name) :].transpose(1, 2)
    elif output.ndim == 4 and output.shape[3] == width and _channels_last(output, owner, name):
        positions = output.flatten(1, 2).transpose(1, 2)
    elif output.ndim == 4 and output.shape[1] == width:
        positions = output.flatten(2)
    else:
        raise InputError(
            f"feature_map={name!r} returns {tuple(output.shape)}, but the classifier takes {width} "
            "features, so its weights cannot be laid over that map. CAM needs the last map of a "
            "network that only pools it; MobileNetV3, MobileNetV4 and EfficientViT have more "
            "layers after pooling."
        )
    if positions.shape[2] < 2:
        raise InputError(
            f"feature_map={name!r} has only one position, so its maps are flat. Name a layer "
            "from before pooling, or use larger images."
        )
    return positions


def likely_feature_maps(module: nn.Module, classifier: str) -> list[str]:
    """Name the layers with weights that come before the classifier, the nearest first."""
    layers = layers_by_name(module)
    names = list(layers)[: list(layers).index(classifier.replace("._orig_mod", ""))]
    parents = {classifier.rsplit(".", depth)[0] for depth in range(1, classifier.count(".") + 1)}
    return [
        name
        for name in reversed(names)
        if name.rpartition(".")[0] in parents | {""}
        and name not in parents | {""}
        and not _POOLING_NAMES & set(name.split("."))
        and next(layers[name].parameters(), None) is not None
    ]


def _stated(owner: nn.Module, name: str, attribute: str) -> Any:
    """Return an attribute of the nearest module round the layer that has it."""
    layers, parts = layers_by_name(owner), name.replace("._orig_mod", "").split(".")
    around = (layers[".".join(parts[:end])] for end in range(len(parts), -1, -1))
    return next((getattr(each, attribute) for each in around if hasattr(each, attribute)), None)


def _channels_last(output: Tensor, owner: nn.Module, name: str) -> bool:
    return output.shape[1] != output.shape[3] or _stated(owner, name, "output_fmt") == "NHWC"


def _prefix_tokens(tokens: int, owner: nn.Module, name: str) -> int:
    if (stated := _stated(owner, name, "num_prefix_tokens")) is not None:
        return int(stated)
    for count in _PREFIX_TOKENS:
        if tokens > count and math.isqrt(tokens - count) ** 2 == tokens - count:
            return count
    raise InputError(
        f"Cannot tell which of the {tokens} tokens of {name!r} are patches. Give the network an "
        "attribute num_prefix_tokens, as timm's have."
    )
