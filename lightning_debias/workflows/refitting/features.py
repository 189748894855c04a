"""The one pass that a refit makes over the images."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_debias.bias.labels import checked
from lightning_debias.data.row_file import RowFile
from lightning_debias.errors import InputError
from lightning_debias.network.heads import LocalHead
from lightning_debias.network.network import Network
from lightning_debias.training.batches import Layout, has_indices, units_of


class Features(NamedTuple):
    """What one pass keeps of N images.

    Attributes:
        values: The classifier's (N, D) input, or for a local head the images' rows in ``patches``.
        logits: Its (N, M) output.
        targets: The (N, M + K) labels of the classes, and then of the other contexts.
        patches: A local head's input, which is too large for memory.
        units: The numbers of the images' patients or videos, if those are known.
        has_indices: Whether the loader gave each image's one class as a number.
    """

    values: Tensor
    logits: Tensor
    targets: Tensor
    patches: RowFile | None = None
    units: Tensor | None = None
    has_indices: bool = False

    @property
    def labels(self) -> Tensor:
        """The (N, M) labels of the classes alone."""
        return self.targets[:, : self.logits.shape[1]]

    def select(self, rows: Tensor) -> "Features":
        """Return some of the images."""
        units = None if self.units is None else self.units[rows]
        return Features(
            self.values[rows],
            self.logits[rows],
            self.targets[rows],
            self.patches,
            units,
            self.has_indices,
        )


def read_features(
    network: Network, loader: Iterable[Any], layout: Layout | None = None
) -> Features:
    """Return what a network's last layer is given, and returns, for each of a loader's images."""
    parts, patches, count, groups = [], None, 0, []
    layout = layout or Layout.of(loader)
    outputs = network.run(loader, layout.inputs, at_head=True, title="Reading the features")
    for batch, logits, given in outputs:
        known = layout.labels(batch, network.classes)
        labels = checked(known.padded(logits), known.values)[1]
        groups += layout.groups_in(batch)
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
    is_single = has_indices(batch, layout.targets, len(network.classes))
    return Features(
        values, logits, labels.to(torch.int8), patches, units_of(loader, groups), is_single
    )
