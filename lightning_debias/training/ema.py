"""An exponential moving average of the weights that suits staged and short runs."""

from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_debias.errors import InputError
from lightning_debias.runtime.lightning_internals import Averaging
from lightning_debias.training.stage_callback import stage_starts


class EMA(Averaging):
    """Validates and saves a moving average of the weights.

    After n updates the decay is at most (1 + n) / (10 + n), so the average spans about the last
    tenth of the steps until ``decay`` takes over. It starts again with each stage. Buffers, such
    as CCD's prototypes, are copied rather than averaged.

    Args:
        decay: The share of the average that a step keeps, once warmed up.
        device: Where to keep the average. By default, with the model.
    """

    def __init__(self, decay: float = 0.9997, device: str | None = None) -> None:
        if not 0 <= decay < 1:
            raise InputError(f"decay must be from 0 to below 1, but is {decay}.")
        super().__init__(device, use_buffers=False, multi_avg_fn=partial(_update, decay))
        self.decay, self.device = decay, device

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Start afresh. An earlier fit's average must not replace weights loaded since."""
        self.forget(trainer.global_step)
        super().setup(trainer, pl_module, stage)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Bring the average to the model's device and, unless resuming, to its weights."""
        # In setup, the model is not on its device yet and has not run its own setup.
        average = self.average
        if average is not None:
            average.to(self.device or pl_module.device)
            if average.n_averaged == 0:
                average.module.load_state_dict(pl_module.state_dict())
            if trainer.precision.endswith("16-true"):  # torch 2.9 batches only like dtypes.
                average.multi_avg_fn, average.avg_fn = None, partial(_updated, self.decay)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Forget the earlier stage: its weights belong to another model."""
        begins = trainer.current_epoch in stage_starts(trainer, pl_module)
        if begins and self.average is not None:
            self.average.n_averaged.zero_()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Restore both sets of weights when resuming. Otherwise the saved average is the model."""
        if self.average is not None:
            super().on_load_checkpoint(trainer, pl_module, checkpoint)


def _update(decay: float, averages: list[Tensor], weights: list[Tensor], count: Tensor) -> None:
    updates = int(count)
    # With a true 16-bit precision, the average is still kept in fp32.
    weights = [new.to(old.dtype) for old, new in zip(averages, weights, strict=True)]
    torch._foreach_lerp_(averages, weights, 1 - min(decay, (1 + updates) / (10 + updates)))


def _updated(decay: float, average: Tensor, weight: Tensor, count: Tensor) -> Tensor:
    _update(decay, [average], [weight], count)
    return average
