"""Debias a LightningModule that knows nothing of this package, by adding callbacks."""

from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models import resnet18

from lightning_debias import MultiLabelDataModule
from lightning_debias.callbacks import BiasMonitor, FeatureSplit


class Tagger(L.LightningModule):
    """An ordinary multi-label classifier."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.net = resnet18(num_classes=num_classes)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Return the loss."""
        images, targets = batch
        return F.binary_cross_entropy_with_logits(self.net(images), targets)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        """Log the loss."""
        self.log("val/loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return the optimiser."""
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    L.seed_everything(0)
    # Any DataLoaders will do. These serve generated scenes.
    scenes = MultiLabelDataModule("data/scenes", image_size=64, generate_scenes=True)
    split = FeatureSplit(
        pairs=[("ring", "square"), ("star", "triangle")],
        classes=scenes.classes,
        classifier="net.fc",
        start_epoch=1,
    )
    trainer = L.Trainer(max_epochs=2, devices=1, callbacks=[split, BiasMonitor()])
    trainer.fit(Tagger(len(scenes.classes)), scenes.train_dataloader(), scenes.val_dataloader())
