"""Find and fix contextual bias in multi-label image classifiers, with PyTorch Lightning."""

from lightning_debias import released
from lightning_debias.data import MultiLabelDataModule
from lightning_debias.errors import InputError
from lightning_debias.network.heads import (
    CCDHead,
    InterventionalHead,
    LinearHead,
    LocalHead,
    SplitBiasedHead,
)
from lightning_debias.training.classifier import MultiLabelClassifier
from lightning_debias.training.loading import load_model
from lightning_debias.training.losses import AsymmetricLoss, BinaryCrossEntropyLoss, FocalLoss
from lightning_debias.training.stages import Stage
from lightning_debias.workflows import audit, compare, debias, export, predict, refit

__version__ = "0.3.0"

released.install()

__all__ = [
    "AsymmetricLoss",
    "BinaryCrossEntropyLoss",
    "CCDHead",
    "FocalLoss",
    "InputError",
    "InterventionalHead",
    "LinearHead",
    "LocalHead",
    "MultiLabelClassifier",
    "MultiLabelDataModule",
    "SplitBiasedHead",
    "Stage",
    "audit",
    "compare",
    "debias",
    "export",
    "load_model",
    "predict",
    "refit",
]
