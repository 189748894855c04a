"""A batch of photos as bytes, on its way from a worker to the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from lightning_debias.data.photos.jpegs import Jpeg, cut_jpegs
from lightning_debias.data.photos.transforms import Pipeline, Plan

_NOTHING = torch.empty(0, dtype=torch.uint8)


@dataclass(frozen=True)
class Packed:
    """A batch's photos, in two tensors because each tensor costs a worker a file of its own.

    Attributes:
        plans: What is to be done to each photo.
        squares: The (B, S, S, 3) bytes of those that were decoded and cut.
        jpegs: The others, by their row in the batch, without their data.
        files: That data, end to end.
        lengths: The length of each.
    """

    plans: Sequence[Plan]
    squares: Tensor
    jpegs: dict[int, Jpeg]
    files: Tensor
    lengths: list[int]

    def pin_memory(self) -> "Packed":
        """Let the squares be copied at the bus's full speed. A DataLoader calls this."""
        return replace(self, squares=self.squares.pin_memory())

    def images(self, pipeline: Pipeline, device: torch.device) -> Tensor:
        """Return the normalised (B, 3, S, S) images on a device."""
        pixels = self.squares.to(device, non_blocking=True).permute(0, 3, 1, 2)
        if self.jpegs:
            files = zip(self.jpegs.values(), self.files.split(self.lengths), strict=True)
            jpegs = [jpeg._replace(data=data) for jpeg, data in files]
            cut = cut_jpegs(jpegs, [self.plans[row] for row in self.jpegs], pipeline, device)
            rows = [*self.jpegs, *(row for row in range(len(self.plans)) if row not in self.jpegs)]
            pixels = torch.cat([cut, pixels])[torch.tensor(rows).argsort()] if len(pixels) else cut
        return pipeline.finish(pixels, self.plans)


def pack(items: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Collate the items that ``PhotoDataset.unfinished`` gives."""
    photos, plans = zip(*(item[0] for item in items), strict=True)
    jpegs = {row: photo for row, photo in enumerate(photos) if isinstance(photo, Jpeg)}
    squares = [photo.permute(1, 2, 0) for photo in photos if isinstance(photo, Tensor)]
    files = [jpeg.data for jpeg in jpegs.values()]
    packed = Packed(
        plans,
        default_collate(squares) if squares else _NOTHING.view(0, 0, 0, 3),
        {row: jpeg._replace(data=None) for row, jpeg in jpegs.items()},
        torch.cat(files or [_NOTHING]),
        list(map(len, files)),
    )
    return [packed, *default_collate([item[1:] for item in items])]
