"""Evaluate a network in the middle of someone's training."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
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


@contextmanager
def left_as_found(*networks: nn.Module) -> Iterator[None]:
    """Put networks in eval mode, and afterwards restore their modes and the random state."""
    with torch.random.fork_rng(devices=[]), eval_mode(*networks):
        yield
