"""The one pass that a refit makes over the images."""

from collections.abc import Iterable, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_debias.bias.labels import checked
from lightning_debias.errors import InputError
from lightning_debias.network import access
from lightning_debias.runtime.progress import tracked
from lightning_debias.workflows.networks import as_input


class Features(NamedTuple):
    """What one pass keeps of N images: the classifier's (N, D) input, its logits and the labels."""

    values: Tensor
    logits: Tensor
    targets: Tensor

    def select(self, rows: Tensor) -> "Features":
        """Return some of the images."""
        return Features(*(own[rows] for own in self))


@torch.no_grad()
def read_features(
    model: nn.Module,
    name: str,
    layer: nn.Linear,
    loader: Iterable[Any],
    keys: tuple[access.BatchKey, access.BatchKey] = (0, 1),
) -> Features:
    """Return what a model's classifier is given, and returns, for each of a loader's images."""
    parts, total = [], len(loader) if isinstance(loader, Sized) else 0
    for batch in tracked(loader, total, "Reading the features", slow=total > 10):
        labels = access.pick_targets(batch, keys[1], layer.out_features)
        with access.watch_calls(layer, copy_output=True) as calls:
            model(as_input(access.pick(batch, keys[0], "inputs"), model))
        logits, labels = checked(access.logits_of(calls, labels, name, "the model"), labels)
        values = (*calls[0].args, *calls[0].kwargs.values())[0]
        # Copies, because a view such as a class token would keep its whole map alive.
        parts.append([own.to("cpu", torch.float32, copy=True) for own in (values, logits, labels)])
    if not parts:
        raise InputError("The loader gave no images.")
    values, logits, labels = map(torch.cat, zip(*parts, strict=True))
    return Features(values, logits, labels.to(torch.int8))
