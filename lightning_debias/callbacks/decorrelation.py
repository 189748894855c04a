"""Attribute decorrelation (Jayaraman et al., CVPR 2014), one of Singh et al.'s baselines."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_debias.bias.pairs import index_classes
from lightning_debias.bias.presets import AWA_GROUPS
from lightning_debias.callbacks.tap.method import DebiasMethod
from lightning_debias.callbacks.tap.step import Step
from lightning_debias.errors import InputError, check_at_least


def group_penalty(weight: Tensor, membership: Tensor) -> Tensor:
    """Return the sum of ‖W[g, d]‖₂ over features d and groups g, given (G, M) members.

    >>> group_penalty(torch.tensor([[3.0], [4.0]]), membership=torch.ones(1, 2))
    tensor(5.)
    """
    squares = membership @ weight.float().square()
    # The root's slope is infinite at 0, which is where this penalty drives the weights.
    return squares.clamp(min=torch.finfo(squares.dtype).tiny).sqrt().sum()


class AttributeDecorrelation(DebiasMethod):
    """Makes groups of classes compete for features, in a linear layer on frozen features.

    Args:
        groups: Lists of class names, with or without a name for each list, or "awa" for the nine
            groups of Animals with Attributes. A class in no group has no penalty.
        weight: The penalty's weight.
        freeze: Train only the classifier from start_epoch on, and keep BatchNorm statistics.
        **kwargs: As for ``DebiasMethod``. No pairs are needed.
    """

    needs_pairs = False
    acts_on = None

    def __init__(
        self,
        groups: Mapping[str, Sequence[str]] | Sequence[Sequence[str]] | Literal["awa"],
        weight: float,
        *,
        freeze: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_at_least("weight", weight, 0)
        if groups == "awa":
            groups = [names.split() for names in AWA_GROUPS.values()]
        self.groups = list(groups.values() if isinstance(groups, Mapping) else groups)
        if not self.groups or any(isinstance(group, str) for group in self.groups):
            raise InputError(f"groups must be lists of class names, or 'awa', but is {groups!r}.")
        self.weight = weight
        self.freeze = freeze
        self._membership = torch.zeros(0)
        self._frozen: list[nn.Parameter] = []
        self._norms: list[nn.Module] = []
        self._paused: list[nn.Module] = []

    def prepare(self, trainer: Trainer) -> None:
        """Look up the groups, and what to freeze."""
        classes, trained = (
            self.class_names(trainer),
            set(self.linear_classifier(trainer).parameters()),
        )
        membership = torch.zeros(len(self.groups), len(classes))
        for row, group in zip(membership, self.groups, strict=True):
            row[index_classes(group, classes, "A group")] = 1
        self._membership = membership.to(trainer.strategy.root_device)
        if self.freeze:
            module = trainer.lightning_module
            self._frozen = [
                parameter for parameter in module.parameters() if parameter not in trained
            ]
            self._norms = [m for m in module.modules() if getattr(m, "track_running_stats", False)]

    def penalties(self, step: Step) -> dict[str, Tensor]:
        """Return the weighted penalty."""
        weight = cast(nn.Linear, step.classifier).weight
        return {"decorrelation": self.weight * group_penalty(weight, self._membership)}

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """Keep the normalisation statistics as they are."""
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        self._paused = [layer.eval() for layer in self._norms if self.active and layer.training]

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """Leave the layers in the modes that they had."""
        for layer in self._paused:
            layer.train()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        """Drop the frozen gradients. DDP does not allow requires_grad to change during a run."""
        for parameter in self._frozen if self.active else ():
            parameter.grad = None
