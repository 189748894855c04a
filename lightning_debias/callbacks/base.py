"""The base of callbacks that switch a method on part-way through a run."""

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_debias.errors import InputError
from lightning_debias.models.stages import check_start_epoch
from lightning_debias.trainer_state import callbacks_of, fast_dev_batches


class StageCallback(Callback):
    """A callback whose method begins a new stage of training.

    Args:
        start_epoch: How many epochs of plain training come first.
    """

    def __init__(self, start_epoch: int = 0) -> None:
        if start_epoch < 0:
            raise InputError(f"start_epoch must be 0 or more, but is {start_epoch}.")
        self.start_epoch = start_epoch

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Refuse a run that ends before the method would start."""
        check_start_epoch(trainer, self.start_epoch, type(self).__name__)

    def is_due(self, trainer: Trainer) -> bool:
        """Whether the method's stage has begun. A ``fast_dev_run`` goes straight to it."""
        return trainer.current_epoch >= self.start_epoch or bool(fast_dev_batches(trainer))


def stage_begins(trainer: Trainer) -> bool:
    """Whether a callback's stage, or one of the module's, begins with the current epoch."""
    stages = [c for c in callbacks_of(trainer) if isinstance(c, StageCallback)]
    own = getattr(trainer.lightning_module, "stages", ())
    stages += own if isinstance(own, list) else []
    return any(getattr(stage, "start_epoch", None) == trainer.current_epoch for stage in stages)
