"""Checkpoints that a kill or a full disk cannot leave half written."""

from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_debias.checkpoints.checkpoint import write_checkpoint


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
            write_checkpoint(checkpoint, Path(path))
