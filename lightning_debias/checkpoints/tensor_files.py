"""Files of tensors and plain values: written whole, and opened without running anyone's code."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_debias.errors import InputError
from lightning_debias.files.writing import replacing

# Release 0.2 stored the NumPy numbers and strings that it was given. These rebuild only those.
_scalar = np.float64().__reduce__()[0]
_NUMPY_VALUES: list[Any] = [
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
]


def read_tensors(path: str | Path) -> dict[str, Any]:
    """Open anyone's checkpoint on the CPU, without unpickling any object."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no checkpoint file at {path}.")
    try:
        with numpy_values_allowed():
            contents: dict[str, Any] = without_numpy(torch.load(path, "cpu", weights_only=True))
    except Exception as error:  # A damaged archive can fail in nearly any way.
        raise InputError(
            f"Cannot open {path}: it is damaged, or not a checkpoint of plain tensors and values "
            f"({type(error).__name__})."
        ) from error
    return contents


def write_tensors(contents: dict[str, Any], path: Path) -> None:
    """Write a file whole, or not at all."""
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save(without_numpy(contents), file)
        file.flush()
        os.fsync(file.fileno())


def without_numpy(value: Any) -> Any:
    """Return nested values with Python's numbers and strings in place of NumPy's."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict:  # A state_dict, which is ordered, has only tensors and metadata.
        return {without_numpy(key): without_numpy(item) for key, item in value.items()}
    return type(value)(map(without_numpy, value)) if type(value) in (list, tuple) else value


class AtomicCheckpointIO(TorchCheckpointIO):
    """A Trainer plugin that writes beside the earlier checkpoint, and then replaces it.

    Lightning's own draft is in the temp folder, and from another file system it is copied over the
    earlier checkpoint.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        """Save a checkpoint. Remote stores are left to Lightning."""
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            write_tensors(checkpoint, Path(path))

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Load as Lightning does, and also the NumPy values that release 0.2 could store."""
        with numpy_values_allowed():
            return dict(without_numpy(super().load_checkpoint(path, *args, **kwargs)))


def numpy_values_allowed() -> torch.serialization.safe_globals:
    """Return a block within which ``weights_only`` also opens NumPy's numbers and strings."""
    return torch.serialization.safe_globals(_NUMPY_VALUES)
