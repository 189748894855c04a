"""Start a model from another checkpoint's weights."""

from collections.abc import Sequence
from pathlib import Path

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from lightning_debias.checkpoints.checkpoint import Checkpoint
from lightning_debias.checkpoints.specs import Spec, differ
from lightning_debias.errors import InputError

_CLASS_ROWS = ("weight", "bias", "classifier.weight", "classifier.bias")


class Donor:
    """A checkpoint that gives its backbone, and as much of its head as still applies."""

    def __init__(self, path: str | Path) -> None:
        checkpoint = Checkpoint.read(path)
        self.path = path
        self.record = checkpoint.record
        self._head_spec = self.record.head
        self._state = checkpoint.weights

    def give_backbone(self, backbone: nn.Module, name: str) -> None:
        """Load the backbone's weights, which must fit exactly."""
        try:
            backbone.load_state_dict(self._part("backbone."))
        except RuntimeError as error:
            raise InputError(
                f"init_from {self.path} holds a {self.record.backbone}, whose weights do not fit "
                f"the backbone {name}. Use the same backbone and backbone_args."
            ) from error

    @torch.no_grad()
    def give_head(self, head: nn.Module, spec: Spec | None, classes: Sequence[str]) -> None:
        """Load the whole head if it is the same; else the rows of classes with the same name."""
        theirs, state = self.record.classes, self._part("head.")
        if (
            spec
            and self._head_spec
            and not differ(self._head_spec, spec)
            and list(classes) == theirs
        ):
            head.load_state_dict(state)
            rank_zero_info(f"Starting from the backbone and head of {self.path}.")
            return
        shared = [name for name in classes if name in theirs]
        rows, their_rows = [classes.index(n) for n in shared], [theirs.index(n) for n in shared]
        parameters = dict(head.named_parameters())
        names = [name for name in _CLASS_ROWS if name in parameters and name in state]
        # Rows mean the same only within one kind of head.
        same_kind = spec and self._head_spec and spec["class_path"] == self._head_spec["class_path"]
        fits = all(
            len(parameters[name]) == len(classes)
            and state[name].shape[1:] == parameters[name].shape[1:]
            for name in names
        )
        if not (same_kind and fits and names):
            shared, names = [], []
        for name in names:
            parameters[name][rows] = state[name][their_rows]
        rank_zero_info(
            f"Starting from the backbone of {self.path}, and from its head for {len(shared)} of "
            f"{len(classes)} classes, matched by name."
        )

    def _part(self, prefix: str) -> dict[str, Tensor]:
        return {
            name.removeprefix(prefix): tensor
            for name, tensor in self._state.items()
            if name.startswith(prefix)
        }
