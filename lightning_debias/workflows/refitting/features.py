"""The one pass that a refit makes over the images."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_debias.bias.labels import checked
from lightning_debias.data.row_file import RowFile
from lightning_debias.errors import InputError
from lightning_debias.network.access import BatchKey, pick_targets
from lightning_debias.network.heads import LocalHead
from lightning_debias.network.network import Network


class Features(NamedTuple):
    """What one pass keeps of N images.

    Attributes:
        values: The classifier's (N, D) input, or for a local head the images' rows in ``patches``.
        logits: Its (N, M) output.
        targets: The labels.
        patches: A local head's input, which is too large for memory.
    """

    values: Tensor
    logits: Tensor
    targets: Tensor
    patches: RowFile | None = None

    def select(self, rows: Tensor) -> "Features":
        """Return some of the images."""
        return Features(self.values[rows], self.logits[rows], self.targets[rows], self.patches)


def read_features(
    network: Network, loader: Iterable[Any], keys: tuple[BatchKey, BatchKey] = (0, 1)
) -> Features:
    """Return what a network's last layer is given, and returns, for each of a loader's images."""
    parts, patches, count = [], None, 0
    outputs = network.run(loader, keys[0], at_head=True, title="Reading the features")
    for batch, logits, given in outputs:
        logits, labels = checked(logits, pick_targets(batch, keys[1], len(network.classes)))
        # Copies, because a view such as a class token would keep its whole map alive.
        kept = [x.to("cpu", torch.float32, copy=True) for x in (given[0], logits, labels)]
        if isinstance(network.head, LocalHead):
            found, kept[0] = given[-1].permute(0, 2, 3, 1), count + torch.arange(len(logits))
            patches = patches or RowFile.temporary(found.shape[1:])
            patches.write(kept[0], found)
        parts.append(kept)
        count += len(logits)
    if not parts:
        raise InputError("The loader gave no images.")
    values, logits, labels = map(torch.cat, zip(*parts, strict=True))
    return Features(values, logits, labels.to(torch.int8), patches)
