"""The base of callbacks that switch a method on part-way through a run."""

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_debias.errors import check_at_least
from lightning_debias.models.classifier import MultiLabelClassifier
from lightning_debias.models.stages import check_start_epoch
from lightning_debias.trainer_state import callbacks_of, fast_dev_batches


class StageCallback(Callback):
    """A callback whose method begins a new stage of training.

    Args:
        start_epoch: How many epochs of plain training come first.
    """

    def __init__(self, start_epoch: int = 0) -> None:
        check_at_least("start_epoch", start_epoch, 0)
        self.start_epoch = start_epoch

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Refuse a run that ends before the method would start."""
        check_start_epoch(trainer, self.start_epoch, type(self).__name__)

    def is_due(self, trainer: Trainer) -> bool:
        """Whether the method's stage has begun. A ``fast_dev_run`` goes straight to it."""
        return trainer.current_epoch >= self.start_epoch or bool(fast_dev_batches(trainer))


def stage_starts(trainer: Trainer, module: LightningModule) -> dict[int, str]:
    """Return the epochs at which a callback's or our module's stages begin, each with its name."""
    own = module.stages if isinstance(module, MultiLabelClassifier) else []
    methods = [c for c in callbacks_of(trainer) if isinstance(c, StageCallback)]
    return {stage.start_epoch: "A stage" for stage in own} | {
        method.start_epoch: type(method).__name__ for method in methods
    }
