"""What is kept of an epoch's logits. Each image counts once, and the device holds little."""

import torch
from torch import Tensor

from lightning_debias.runtime.distributed import join_ranks, sum_over_ranks, unpadded_length

_ENTRIES_ON_DEVICE = 1 << 22
_BINS_A_LOGIT, _REACH = 64, 16
_BINS = 2 * _REACH * _BINS_A_LOGIT


class _Epoch:
    """Leaves out the samples with which DDP pads a rank's shard."""

    def __init__(self) -> None:
        self.start(None)

    def start(self, loader: object) -> None:
        """Begin a pass over ``loader``."""
        if isinstance(loader, list | tuple) and len(loader) == 1:
            loader = loader[0]
        self._room = unpadded_length(loader)
        self.kept: list[Tensor] = []

    def _unpadded(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits, targets = logits.detach()[: self._room], targets.detach()[: self._room]
        if self._room is not None:
            self._room -= len(logits)
        return logits, targets


class EpochLogits(_Epoch):
    """Collects logits and targets on the CPU. They go there in bulk, because each move waits."""

    def start(self, loader: object) -> None:
        """Begin a pass over ``loader``."""
        super().start(loader)
        self._moved = self._entries = 0

    def update(self, logits: Tensor, targets: Tensor) -> None:
        """Add the next batch, up to where the padding begins."""
        self.kept += [x.to(torch.float32, copy=True) for x in self._unpadded(logits, targets)]
        self._entries += logits.numel()
        if self._entries > _ENTRIES_ON_DEVICE:
            self._move()

    def finish(self) -> tuple[Tensor, Tensor] | None:
        """Return all ranks' logits and targets, or None if there were none, and free them."""
        self._move()
        kept = self.kept
        self.start(None)
        return (join_ranks(kept[::2]), join_ranks(kept[1::2])) if kept else None

    def _move(self) -> None:
        if waiting := self.kept[self._moved :]:
            self.kept[self._moved :] = [torch.cat(waiting[n::2]).cpu() for n in (0, 1)]
        self._moved, self._entries = len(self.kept), 0


class HardNegatives(_Epoch):
    """``hard_negative_rate`` in constant memory, from a histogram of each class's negatives.

    The threshold is known only at the end. The one bin that it falls in is divided in proportion,
    so only negatives within 1/64 of a logit of it can be miscounted. The end bins, at -16 and 16,
    also hold all that lies beyond them.
    """

    def update(self, logits: Tensor, targets: Tensor) -> None:
        """Add the next batch, without waiting for the device."""
        logits, targets = self._unpadded(logits.float(), targets)
        if not self.kept:
            classes = logits.shape[1]
            self.kept = [logits.new_zeros(_BINS, classes).int(), logits.new_zeros(2, classes)]
        counts, sums = self.kept
        bins = (_place(logits).ceil() - 1).clamp(min=0).long()
        counts.scatter_add_(0, bins, (targets == 0).int())
        # Summing 1 - p as well keeps the precision of a mean that is close to 1.
        sums += torch.stack([logits, -logits]).sigmoid().where(targets == 1, 0).nansum(dim=1)

    def finish(self) -> Tensor | None:
        """Return the rate over all ranks, or None if there was no batch."""
        kept = self.kept
        self.start(None)
        if not kept:
            return None
        counts, sums = kept[0], sum_over_ranks(kept[1])
        threshold = _place(sums[0].log() - sums[1].log())
        tops = torch.arange(1, _BINS + 1, device=counts.device)[:, None]
        hard = (tops - threshold).clamp_(0, 1).mul_(counts).sum(dim=0)
        by_class = torch.stack([hard, counts.sum(dim=0, dtype=hard.dtype)]) * sums.any(dim=0)
        return torch.div(*sum_over_ranks(by_class.sum(dim=1)))


def _place(logits: Tensor) -> Tensor:
    """Return where logits lie, from 0 to the number of bins. NaN is lowest."""
    return (logits.nan_to_num(-_REACH).clamp(-_REACH, _REACH) + _REACH) * _BINS_A_LOGIT
