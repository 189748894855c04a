"""The dataset of labelled photos, and the sampler that makes its augmentation repeatable."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from lightning_debias.data.photos import load_photo
from lightning_debias.data.table import LabelTable
from lightning_debias.data.transforms import Transform
from lightning_debias.distributed import rank_and_world_size


class Draw(NamedTuple):
    """A photo's index, and the seed of its augmentation this time."""

    row: int
    seed: int


class PhotoDataset(Dataset[tuple[Tensor, Tensor]]):
    """Pairs of a transformed photo and its (M,) float targets."""

    def __init__(self, table: LabelTable, transform: Transform) -> None:
        self.table = table
        self.transform = transform

    def __len__(self) -> int:
        """Return the number of photos."""
        return len(self.table)

    def __getitem__(self, key: int | Draw) -> tuple[Tensor, Tensor]:
        """Load a photo. A ``Draw`` gives the same result in any worker, on any rank."""
        if isinstance(key, Draw):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(key.seed)
                return self[key.row]
        return self.transform(load_photo(self.table.paths[key])), self.table.targets[key].float()


class DrawSampler(DistributedSampler[Draw]):
    """Shuffles and shards a dataset; order and augmentation follow from seed and epoch alone.

    The shard is looked up on use, so a loader made before the processes started is still right.
    """

    def __init__(self, dataset: PhotoDataset, seed: int) -> None:
        super().__init__(dataset, num_replicas=1, rank=0, seed=seed)

    def _shard(self) -> DistributedSampler[int]:
        rank, world_size = rank_and_world_size()
        seed = _mix(self.seed, self.epoch)
        return DistributedSampler(self.dataset, world_size, rank, seed=seed)

    def __len__(self) -> int:
        """Return the number of draws on this rank."""
        return len(self._shard())

    def __iter__(self) -> Iterator[Draw]:
        """Yield this rank's draws."""
        epoch = self.epoch
        for row in self._shard():
            yield Draw(row, _mix(self.seed, epoch, row + 1))
        self.epoch = epoch + 1  # A hand-written loop never calls set_epoch.


def _mix(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])
