"""Where in an image any network finds its evidence for a class."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_debias.errors import InputError, suggest


def evidence_maps(
    network: nn.Module,
    images: Tensor,
    column: int,
    layer: str | None = None,
    is_object: Tensor | None = None,
) -> dict[str, Tensor]:
    """Return (B, H, W) maps by title, or none if the network has no feature map.

    Each channel is weighted by the class's gradient, summed over all positions. That is Grad-CAM
    (Selvaraju et al., ICCV 2017), and it is CAM wherever a linear layer follows average pooling.

    Args:
        network: In eval mode. It maps images to (B, M) scores.
        images: A batch.
        column: The class.
        layer: The name of the layer that gives the map. By default, the last that gives one.
        is_object: Feature split's (D,) mask of x_o, for the maps of W_o and W_s as well.
    """
    layers = dict(network.named_modules())
    if layer is not None and layer not in layers:
        raise InputError(f"The model has no layer named {layer!r}.{suggest(layer, layers)}")
    last: list[Tensor] = []

    def keep(_: nn.Module, __: Any, output: Any) -> None:
        is_map = isinstance(output, Tensor) and output.ndim in (3, 4) and output.requires_grad
        if is_map and min(output.shape[1:]) > 1:
            last[:] = [output]

    with ExitStack() as hooks, torch.inference_mode(False), torch.enable_grad():
        for module in layers.values() if layer is None else [layers[layer]]:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(keep))
        # The copy lets a network normalise its input in place.
        scores = network(images.clone().requires_grad_().clone())
        scores = scores["logits"] if isinstance(scores, Mapping) else scores
        score = scores.reshape(len(images), -1)[:, column].sum()
        if not (last and score.requires_grad):
            return {}
        (gradient,) = torch.autograd.grad(score, last, allow_unused=True)
    features = _channels_first(last[0].detach().float(), network)
    if features is None or gradient is None:
        return {}
    if gradient.ndim == 3:  # A class token's gradient counts, as its weights do in CAM.
        weights = gradient.float().sum(dim=1)
    else:
        weights = _nchw(gradient.float(), network).sum(dim=(2, 3))
    parts = {"CAM" if _is_a_row(weights, network, column) else "Grad-CAM": weights}
    if is_object is not None and is_object.shape == weights.shape[1:]:
        is_object = is_object.to(weights.device)
        parts |= {"W_o": weights * is_object, "W_s": weights * ~is_object}
    return {k: torch.einsum("bd,bdhw->bhw", own, features).cpu() for k, own in parts.items()}


def _stated(network: nn.Module, attribute: str) -> Any:
    return next((getattr(m, attribute) for m in network.modules() if hasattr(m, attribute)), None)


def _nchw(output: Tensor, network: nn.Module) -> Tensor:
    square_first = output.shape[1] == output.shape[2] != output.shape[3]
    cube = output.shape[1] == output.shape[2] == output.shape[3]
    is_nhwc = square_first or (cube and _stated(network, "output_fmt") == "NHWC")
    return output.permute(0, 3, 1, 2) if is_nhwc else output


def _channels_first(output: Tensor, network: nn.Module) -> Tensor | None:
    if output.ndim == 4:
        return _nchw(output, network)
    side = math.isqrt(output.shape[1] - (_stated(network, "num_prefix_tokens") or 0))
    if side < 2 or output.shape[1] - side**2 > 8:  # More than a few prefix tokens: not a square.
        return None
    return torch.unflatten(output[:, -(side**2) :].transpose(1, 2), 2, (side, side))


def _is_a_row(weights: Tensor, network: nn.Module, column: int) -> bool:
    return any(
        torch.allclose(weights, layer.weight[column].float(), atol=1e-5, rtol=1e-3)
        for layer in network.modules()
        if isinstance(layer, nn.Linear)
        and layer.in_features == weights.shape[1]
        and column < layer.out_features
    )
