"""Open a saved model as a ``Network``, and the data that its run had."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lightning_debias.checkpoints.checkpoint import Checkpoint
from lightning_debias.data import MultiLabelDataModule
from lightning_debias.errors import InputError
from lightning_debias.network.network import Network
from lightning_debias.runtime.hardware import choose_device, default_workers
from lightning_debias.training.loading import model_of


def open_network(saved: Checkpoint | str | Path, device: str | None = None) -> Network:
    """Return a checkpoint's network, on the named device or else the first GPU, if there is one."""
    checkpoint = saved if isinstance(saved, Checkpoint) else Checkpoint.read(saved)
    network = model_of(checkpoint).to(choose_device(device)).as_network()
    name = checkpoint.path.name if checkpoint.path else network.name
    return replace(network, name=name, object_features=checkpoint.object_features)


def data_of(
    checkpoint: Checkpoint, overrides: Mapping[str, Any], skewed: bool = False
) -> MultiLabelDataModule:
    """Return the DataModule of a checkpoint's run, serving its classes by name.

    Only if ``skewed`` does its training set lack the photos that the run's skew dropped.
    """
    settings: dict[str, Any] = {**checkpoint.data_settings, "classes": checkpoint.record.classes}
    settings |= {} if skewed else {"skew": None}
    if overrides.keys() & {"val_split", "val_fraction"}:
        settings |= {"val_split": None, "val_fraction": None}
    settings |= overrides
    if "root" not in settings:
        raise InputError("The checkpoint does not say where its data is. Give --data.root.")
    settings["num_workers"] = default_workers(settings.get("num_workers"))
    data = MultiLabelDataModule(**settings)
    data.preprocessing_choices = asdict(checkpoint.record.preprocessing)
    return data
