"""End a run early, with the schedule of the whole."""

from lightning.pytorch import Callback, LightningModule, Trainer


class StopAfter(Callback):
    """Stops once some epochs are finished, so that several runs can continue from there."""

    def __init__(self, epochs: int) -> None:
        self.epochs = epochs

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Stop a resumed run that is already there."""
        trainer.should_stop |= trainer.current_epoch >= self.epochs

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Stop after the last of the epochs."""
        trainer.should_stop |= trainer.current_epoch + 1 >= self.epochs
