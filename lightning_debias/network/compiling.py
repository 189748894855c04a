"""Run a timm network's features through ``torch.compile``, and leave the network as it is.

A function is compiled, not the module. So its keys stay the same, and a copy runs its own weights.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_debias.errors import InputError


def features_of(network: Any, images: Tensor, backend: str | None) -> Tensor:
    """Return the unpooled features. A network with a hook on any layer is not compiled."""
    # Compiled code would silently skip a hook that came after it was traced.
    if backend is None or any(m._forward_hooks or m._forward_pre_hooks for m in network.modules()):
        return _features(network, images)
    return _compiled(backend)(network, images)


def check_compiler(backend: str, device: torch.device) -> None:
    """Raise unless a backend can build and run one small kernel on the device."""
    try:
        torch.compile(lambda x: x.sin() + 1, backend=backend)(torch.ones(2, device=device))
    except Exception as error:  # Triton, the C compiler and the backends share no narrower base.
        needs = "The default backend needs a C++ compiler"
        if device.type == "cuda":
            card = torch.cuda.get_device_name(device)
            needs += f", and a Triton that can drive the {card}; none drives a Titan X or Xp"
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"torch.compile cannot use {backend!r} on {device}: {cause}\n{needs}. "
            "Training needs no compiling: give --model.compile false."
        ) from error


def _features(network: Any, images: Tensor) -> Tensor:
    unpooled: Tensor = network.forward_features(images)
    return unpooled


@cache
def _compiled(backend: str) -> Callable[[Any, Tensor], Tensor]:
    # An epoch's shorter last batch gets code of its own, rather than slower code for any size.
    return torch.compile(_features, backend=backend, dynamic=False)
