"""The one pass that a refit makes over the images."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_debias.bias.labels import checked
from lightning_debias.errors import InputError
from lightning_debias.network.access import BatchKey, pick_targets
from lightning_debias.network.network import Network


class Features(NamedTuple):
    """What one pass keeps of N images: the classifier's (N, D) input, its logits and the labels."""

    values: Tensor
    logits: Tensor
    targets: Tensor

    def select(self, rows: Tensor) -> "Features":
        """Return some of the images."""
        return Features(*(part[rows] for part in self))


def read_features(
    network: Network, loader: Iterable[Any], keys: tuple[BatchKey, BatchKey] = (0, 1)
) -> Features:
    """Return what a network's last layer is given, and returns, for each of a loader's images."""
    parts = []
    for batch, logits, given in network.run(
        loader, keys[0], at_head=True, title="Reading the features"
    ):
        logits, labels = checked(logits, pick_targets(batch, keys[1], len(network.classes)))
        # Copies, because a view such as a class token would keep its whole map alive.
        parts.append([x.to("cpu", torch.float32, copy=True) for x in (given[0], logits, labels)])
    if not parts:
        raise InputError("The loader gave no images.")
    values, logits, labels = map(torch.cat, zip(*parts, strict=True))
    return Features(values, logits, labels.to(torch.int8))
