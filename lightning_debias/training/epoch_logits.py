"""Collect an epoch's logits so that each image counts once."""

from torch import Tensor

from lightning_debias.metrics import LogitCollector
from lightning_debias.runtime.distributed import unpadded_length


class EpochLogits(LogitCollector):
    """A ``LogitCollector`` that leaves out the samples with which DDP pads a rank's shard."""

    def __init__(self) -> None:
        super().__init__()
        self._room: int | None = None

    def start(self, loader: object) -> None:
        """Begin a pass over ``loader``."""
        self.reset()
        if isinstance(loader, list | tuple) and len(loader) == 1:
            loader = loader[0]
        self._room = unpadded_length(loader)

    def update(self, logits: Tensor, targets: Tensor) -> None:
        """Add the next batch, up to where the padding begins."""
        if self._room is not None:
            logits, targets = logits[: self._room], targets[: self._room]
            self._room -= len(logits)
        super().update(logits, targets)

    def finish(self) -> tuple[Tensor, Tensor] | None:
        """Return all ranks' logits and targets, or None if there were none, and free them."""
        gathered = self.compute() if self.update_called else None
        self.reset()
        return gathered
