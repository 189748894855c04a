"""A line for each validation, which stays on the screen and in a job's log."""

from lightning.pytorch import Callback, LightningModule, Trainer


class EpochLine(Callback):
    """Prints each epoch's mAP. The progress bar overwrites itself, and is silent in a file."""

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Print the score."""
        score = trainer.callback_metrics.get("val/mAP")
        if trainer.state.fn == "fit" and not trainer.sanity_checking and score is not None:
            line = f"Epoch {trainer.current_epoch}: val mAP {100 * float(score):.1f}"
            trainer.print(line, flush=True)
