"""Rebuild a model from its checkpoint alone."""

from pathlib import Path

import lightning
from lightning.pytorch import LightningDataModule

from lightning_debias.checkpoints.checkpoint import Checkpoint
from lightning_debias.checkpoints.specs import import_class
from lightning_debias.runtime.lightning_internals import module_from_checkpoint
from lightning_debias.training.classifier import MultiLabelClassifier
from lightning_debias.training.saving import restoring


def model_class_of(checkpoint: Checkpoint) -> type[MultiLabelClassifier]:
    """Return the class, ours or a user's subclass, that saved a checkpoint."""
    return import_class(checkpoint.record.model_class, MultiLabelClassifier)


def model_of(checkpoint: Checkpoint) -> MultiLabelClassifier:
    """Return the model of a checkpoint that is already open."""
    with restoring():
        return module_from_checkpoint(model_class_of(checkpoint), checkpoint.contents).eval()


def checkpoint_of(model: MultiLabelClassifier, data: LightningDataModule) -> Checkpoint:
    """Return the checkpoint of a model that got its weights outside a Trainer."""
    contents = {"epoch": 0, "global_step": 0, "pytorch-lightning_version": lightning.__version__}
    contents |= {"state_dict": model.state_dict(), type(data).__qualname__: data.state_dict()}
    model.on_save_checkpoint(contents)
    return Checkpoint(contents)


def load_model(path: str | Path) -> MultiLabelClassifier:
    """Return a checkpoint's model, on the CPU and in eval mode. Nothing is downloaded."""
    return model_of(Checkpoint.read(path))
