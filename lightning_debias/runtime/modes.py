"""Evaluate a network in the middle of someone's training."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch import nn


@contextmanager
def eval_mode(*networks: nn.Module) -> Iterator[None]:
    """Put networks in eval mode, and afterwards give each layer back the mode that it had."""
    modes = {layer: layer.training for network in networks for layer in network.modules()}
    try:
        for network in networks:
            with suppress(NotImplementedError):  # An exported program has no modes.
                network.eval()
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode
