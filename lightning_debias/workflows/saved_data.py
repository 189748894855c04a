"""Score a checkpoint's model on the data that it was trained with, or on other data."""

from collections.abc import Iterable, Mapping, Sized
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch.utilities import suggested_max_num_workers
from torch import Tensor

from lightning_debias.checkpoints.checkpoint import Record, data_settings
from lightning_debias.data import MultiLabelDataModule
from lightning_debias.errors import InputError
from lightning_debias.runtime.progress import tracked
from lightning_debias.training.classifier import MultiLabelClassifier


def data_of(
    checkpoint: dict[str, Any], overrides: Mapping[str, Any], skewed: bool = False
) -> MultiLabelDataModule:
    """Return the DataModule of a checkpoint's run, serving its classes by name.

    Only if ``skewed`` does its training set lack the photos that the run's skew dropped.
    """
    record = Record.of(checkpoint)
    settings: dict[str, Any] = {**data_settings(checkpoint), "classes": record.classes}
    settings |= {} if skewed else {"skew": None}
    if overrides.keys() & {"val_split", "val_fraction"}:
        settings |= {"val_split": None, "val_fraction": None}
    settings |= overrides
    if "root" not in settings:
        raise InputError("The checkpoint does not say where its data is. Give --data.root.")
    if settings.get("num_workers") is None and torch.cuda.device_count():  # No Trainer will say so.
        settings["num_workers"] = min(8, suggested_max_num_workers(1))
    data = MultiLabelDataModule(**settings)
    data.preprocessing_choices = asdict(record.preprocessing)
    return data


@torch.inference_mode()
def logits_of(model: MultiLabelClassifier, loader: Iterable[Any]) -> Tensor:
    """Return the (N, M) logits of a loader's images, on the CPU."""
    total = len(loader) if isinstance(loader, Sized) else 0
    batches = tracked(loader, total, "Scoring", slow=total > 10)
    return torch.cat([model(batch[0].to(model.device)).float().cpu() for batch in batches])
