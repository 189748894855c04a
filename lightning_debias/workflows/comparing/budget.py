"""The callbacks that keep a comparison's runs on equal terms."""

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_debias.callbacks.tap.pair_callback import our_data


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


class HoldBack(Callback):
    """Keeps out of the first epochs the photos that ``BiasDiscovery`` kept from the plain model."""

    def __init__(self, epochs: int, fraction: float, seed: int) -> None:
        self.epochs, self.fraction, self.seed = epochs, fraction, seed

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Give the DataModule the rule."""
        if (data := our_data(trainer)) is not None:
            held = data.table("train").held_out(self.fraction, self.seed)
            data.withholding["HoldBack"] = lambda epoch: held if epoch < self.epochs else None
