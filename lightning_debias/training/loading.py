"""Rebuild a model from its checkpoint alone."""

from pathlib import Path
from typing import Any

from lightning_debias.checkpoints.checkpoint import Record, read_checkpoint
from lightning_debias.checkpoints.specs import import_class
from lightning_debias.training.classifier import MultiLabelClassifier


def model_class_of(checkpoint: dict[str, Any]) -> type[MultiLabelClassifier]:
    """Return the class, ours or a user's subclass, that saved a checkpoint."""
    return import_class(Record.of(checkpoint).model_class, MultiLabelClassifier)


def load_model(path: str | Path) -> MultiLabelClassifier:
    """Return a checkpoint's model, on the CPU and in eval mode. Nothing is downloaded."""
    cls = model_class_of(read_checkpoint(path))
    return cls.load_from_checkpoint(Path(path).expanduser(), "cpu", weights_only=True).eval()
