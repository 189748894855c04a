"""The one module that touches what Lightning keeps private, or sets from outside its classes."""

import copy
from typing import Any, TypeVar, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.core.saving import _load_state
from torch.optim.swa_utils import AveragedModel

Module = TypeVar("Module", bound=LightningModule)


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """Return the Trainer's callbacks."""
    return list(trainer.callbacks)  # type: ignore[attr-defined]


def fast_dev_batches(trainer: Trainer) -> int:
    """Return the batches of a ``fast_dev_run``, or 0 in a real run."""
    return int(trainer.fast_dev_run)  # type: ignore[attr-defined]


def logs_after(trainer: Trainer, batch_idx: int) -> bool:
    """Whether a batch ends one of the epoch's stretches of ``log_every_n_steps``."""
    every: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return every > 0 and (batch_idx + 1) % every == 0


def has_trainer(module: LightningModule) -> bool:
    """Whether a Trainer is attached. Asking for ``module.trainer`` raises if none is."""
    return module._trainer is not None


def set_hyperparameters(module: LightningModule, arguments: dict[str, Any]) -> None:
    """Do what ``save_hyperparameters`` does, without comparing the caller's arguments to these.

    That comparison fails on an array.
    """
    module._set_hparams(dict(arguments))
    vars(module).update(_log_hyperparams=True, _hparams_initial=copy.deepcopy(module.hparams))


def module_from_checkpoint(cls: type[Module], contents: dict[str, Any]) -> Module:
    """Do what ``load_from_checkpoint`` does, for a file that is already open."""
    return cast(Module, _load_state(cls, dict(contents)))


def syncs_batchnorm(trainer: Trainer) -> bool:
    """Whether the Trainer will convert the module's BatchNorm layers."""
    return getattr(trainer.strategy, "_layer_sync", None) is not None


def batch_on_device(trainer: Trainer, batch: Any) -> Any:
    """Return a loader's batch as a step would get it."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch)
    return trainer.strategy.batch_to_device(batch)


def stop_polling_for_sigterm(trainer: Trainer) -> None:
    """Drop the broadcast, and the wait for the device, with which each step begins under DDP."""
    loop: Any = trainer.fit_loop.epoch_loop
    loop._broadcast_sigterm_tensor = _nothing


def _nothing() -> None:
    """Unlike a lambda, this can be pickled for a spawned process."""


def unwrapped_sampler(sampler: Any) -> Any:
    """Return a user's sampler, which under DDP Lightning hides two levels down."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


class Averaging(WeightAveraging):
    """``WeightAveraging``, with the average open to subclasses."""

    @property
    def average(self) -> AveragedModel | None:
        """The averaged copy of the module, during ``fit``."""
        return self._average_model

    def forget(self, step: int) -> None:
        """Drop the average, and count updates from ``step``."""
        self._average_model, self._latest_update_step = None, step
