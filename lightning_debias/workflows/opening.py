"""Open a saved model as a ``Network``, and the data that its run had."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from lightning_debias.checkpoints.checkpoint import Checkpoint
from lightning_debias.data import MultiLabelDataModule
from lightning_debias.errors import InputError
from lightning_debias.network.loaders import ModelOptions, read_outside
from lightning_debias.network.loaders.class_map import with_class_map
from lightning_debias.network.network import Network
from lightning_debias.runtime.hardware import (
    Precision,
    choose_device,
    count_devices,
    default_workers,
    runs_in_half,
)
from lightning_debias.runtime.notes import announce
from lightning_debias.training.loading import model_of


@dataclass(frozen=True)
class SavedModel:
    """A network, and the checkpoint that it is from if that is one of ours."""

    network: Network
    checkpoint: Checkpoint | None = None

    @classmethod
    def open(
        cls,
        saved: Checkpoint | str | Path,
        device: str | None = None,
        options: ModelOptions | None = None,
        devices: int | None = 1,
        precision: Precision = "16-mixed",
    ) -> "SavedModel":
        """Open anything that ``open_network`` does."""
        options, place = options or ModelOptions(), choose_device(device)
        half, count = runs_in_half(place, precision), count_devices(place, devices)
        if checkpoint := saved if isinstance(saved, Checkpoint) else Checkpoint.read_if_ours(saved):
            network = model_of(checkpoint).as_network()
            name = checkpoint.path.name if checkpoint.path else network.name
            network = replace(network, name=name, object_features=checkpoint.object_features)
            if unused := [f"--{option}" for option in options.given() if option != "class_map"]:
                announce(f"{name} describes itself, so it does not use {', '.join(unused)}.")
        else:
            assert not isinstance(saved, Checkpoint)
            network = read_outside(saved, options, place).as_network(options)
        network.module.to(place)
        if getattr(network.module, "runs_in_torch", True):
            network = replace(
                network, half=half, devices=None if devices is None and count > 1 else count
            )
        elif count > 1:
            announce(f"{network.name} runs on one device, as it is not a torch model.")
        if options.class_map is not None:
            network = with_class_map(network, options.class_map)
        return cls(network, checkpoint)

    def data(self, overrides: Mapping[str, Any], skewed: bool = False) -> MultiLabelDataModule:
        """Return a checkpoint's ``data_of``, or else the data set that the overrides name."""
        if self.checkpoint:
            return data_of(self.checkpoint, overrides, skewed)
        if "root" not in overrides:
            raise InputError(
                f"{self.network.name} does not say where its data is. Give --data.root."
            )
        workers = default_workers(overrides.get("num_workers", 0))
        return MultiLabelDataModule(**{**overrides, "num_workers": workers})

    def loader(self, data: MultiLabelDataModule, role: str) -> DataLoader[Any]:
        """Return the "train", "val" or "test" photos in order, with the network's classes."""
        table = data.table(role).with_classes(self.network.classes)
        if self.checkpoint:  # Its DataModule prepares photos as it does, and can cache them.
            return data.table_dataloader(table)
        return self.network.loader(table, data.batch_size, data.num_workers)


def open_network(
    saved: Checkpoint | str | Path,
    device: str | None = None,
    options: ModelOptions | None = None,
    devices: int | None = 1,
    precision: Precision = "16-mixed",
) -> Network:
    """Return a saved model's network.

    Args:
        saved: One of our checkpoints, a timm or transformers folder or hub name, a file of weights,
            or an ONNX file.
        device: By default, the first GPU if there is one.
        options: What the model's own files leave unsaid.
        devices: How many devices share its passes. None is every GPU, if there are enough photos.
        precision: "16-mixed" is fp16 on a GPU that is fast at it, and fp32 elsewhere.
    """
    return SavedModel.open(saved, device, options, devices, precision).network


def data_of(
    checkpoint: Checkpoint, overrides: Mapping[str, Any], skewed: bool = False
) -> MultiLabelDataModule:
    """Return the DataModule of a checkpoint's run, serving its classes by name.

    Only if ``skewed`` does its training set lack the photos that the run's skew dropped. A
    ``num_workers`` of None is the run's, or else what suits this machine.
    """
    settings: dict[str, Any] = {**checkpoint.data_settings, "classes": checkpoint.record.classes}
    settings |= {} if skewed else {"skew": None}
    if overrides.keys() & {"val_split", "val_fraction"}:
        settings |= {"val_split": None, "val_fraction": None}
    settings |= overrides
    if "root" not in settings:
        raise InputError("The checkpoint does not say where its data is. Give --data.root.")
    if overrides.get("num_workers", 0) is None:
        settings["num_workers"] = default_workers(checkpoint.data_settings.get("num_workers"))
    data = MultiLabelDataModule(**settings)
    data.preprocessing_choices = asdict(checkpoint.record.preprocessing)
    return data
