"""The checkpoint format: Lightning's, with our record under one more key.

docs/checkpoints.md lists the fields. Everything is a tensor or a plain value.
"""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from lightning_debias.checkpoints.specs import Spec, plain
from lightning_debias.data.photos.preprocessing import Preprocessing
from lightning_debias.errors import InputError, describe_class_mismatch
from lightning_debias.files.writing import replacing

FORMAT_VERSION = 1
_KEY = "lightning_debias"


@dataclass(frozen=True)
class Record:
    """What a checkpoint says of its model, beyond the constructor's arguments.

    Attributes:
        model_class: Import path of the LightningModule.
        backbone: The timm architecture.
        head: The head's ``class_path`` and ``init_args``, or None if it cannot be described.
        loss: The same for the loss.
        classes: Class names, in the order of the logits.
        preprocessing: How the model's inputs were made.
        pairs: The (biased, context) names that the run debiased or watched.
        scores: The validation scores of exactly these weights; empty if they were not validated.
        thresholds: The probability from which each class is reported, if any were set.
    """

    model_class: str
    backbone: str
    head: Spec | None
    loss: Spec | None
    classes: list[str]
    preprocessing: Preprocessing
    pairs: list[tuple[str, str]]
    scores: dict[str, float]
    thresholds: list[float] | None = None

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        """Store the record in a checkpoint."""
        checkpoint[_KEY] = {"format_version": FORMAT_VERSION, **plain(asdict(self))}

    def check_classes(self, classes: list[str]) -> None:
        """Raise unless a run has the checkpoint's classes, in its order."""
        if classes != self.classes:
            raise InputError(
                describe_class_mismatch("the checkpoint", self.classes, "this run", classes)
                + " To score the classes that they share, give --match_classes true. To train on "
                "from its weights with other classes, use init_from."
            )

    @classmethod
    def of(cls, checkpoint: object, name: object = "The checkpoint") -> "Record":
        """Return a checkpoint's record, or raise if it is not ours or too new."""
        if not isinstance(checkpoint, dict) or _KEY not in checkpoint:
            raise InputError(f"{name} was not saved by a MultiLabelClassifier.")
        fields = dict(checkpoint[_KEY])
        if (version := fields.pop("format_version")) > FORMAT_VERSION:
            raise InputError(
                f"{name} has format {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade lightning_debias."
            )
        steps = fields.pop("preprocessing")
        steps = steps | {"mean": tuple(steps["mean"]), "std": tuple(steps["std"])}
        pairs = [(biased, context) for biased, context in fields.pop("pairs", [])]
        return cls(preprocessing=Preprocessing(**steps), pairs=pairs, **fields)


def data_settings(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of the run's DataModule, if it was ours."""
    # Lightning files a DataModule's state under its class name, which a subclass changes.
    states = (v for v in checkpoint.values() if isinstance(v, dict))
    return next(
        (state["settings"] for state in states if state.keys() == {"settings", "epoch"}), {}
    )


def latest_checkpoint(root: Path) -> Path | None:
    """Return last.ckpt of the newest of the command's runs under ``root`` to finish an epoch."""
    found = root.glob("lightning_logs/version_[0-9]*/checkpoints/last.ckpt")
    return max(found, key=lambda path: (len(path.parts[-3]), path.parts[-3]), default=None)


def check_new_file(path: str | Path) -> Path:
    """Return the path for a new checkpoint, unless something is there."""
    path = Path(path).expanduser()
    if path.exists():
        raise InputError(f"{path} exists. Give a new name as --out.")
    return path


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Write a checkpoint whole, or not at all."""
    with replacing(path) as draft, draft.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # torch's writer hides a full disk behind its own error.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        file.flush()
        os.fsync(file.fileno())


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Open one of our checkpoints."""
    checkpoint = read_tensors(path)
    Record.of(checkpoint, path)
    return checkpoint


def read_tensors(path: str | Path) -> dict[str, Any]:
    """Open anyone's checkpoint on the CPU, without unpickling any object."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no checkpoint file at {path}.")
    try:
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged archive can fail in nearly any way.
        raise InputError(
            f"Cannot open {path}: it is damaged, or not a checkpoint of plain tensors and values "
            f"({type(error).__name__})."
        ) from error
    return checkpoint
