"""Run a user's network outside a Trainer, and leave it as it was."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_debias.bias.labels import checked_classes
from lightning_debias.errors import InputError, describe_class_mismatch
from lightning_debias.runtime.modes import eval_mode
from lightning_debias.training.classifier import MultiLabelClassifier


def class_names(model: nn.Module, given: Sequence[str] | None) -> list[str]:
    """Return the names that are given, or else the model's own."""
    if given is None and (given := getattr(model, "classes", None)) is None:
        raise InputError("The class names are needed: give classes=[...].")
    names = checked_classes(given)
    if isinstance(model, MultiLabelClassifier) and model.classes != names:
        raise InputError(describe_class_mismatch("the model", model.classes, "classes", names))
    return names


@contextmanager
def left_as_found(models: Sequence[nn.Module]) -> Iterator[None]:
    """Put networks in eval mode, and afterwards restore their modes and the random state."""
    with torch.random.fork_rng(devices=[]), eval_mode(*models):
        yield


def as_input(inputs: Any, model: nn.Module) -> Any:
    """Return a copy, which a network may change, on its device and in its precision."""
    like = next((p for p in model.parameters() if p.is_floating_point()), None)

    def convert(tensor: Tensor) -> Tensor:
        if like is None:
            return tensor.clone()
        return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None, copy=True)

    return apply_to_collection(inputs, Tensor, convert)
