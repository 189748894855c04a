"""Share one inference pass among several devices."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_debias.data.loader import PhotoLoader
from lightning_debias.files.writing import writing_to
from lightning_debias.runtime.distributed import rank_and_world_size
from lightning_debias.runtime.ranks import on_devices

Result = tuple[Any, Tensor, tuple[Tensor, ...]]
"""A batch, its logits, and the last layer's inputs."""
Pass = Callable[[PhotoLoader], Iterator[Result]]

_PHOTOS_A_RANK = 1000  # For fewer, starting a process takes longer than its share would.


def devices_for(photos: int, device: torch.device) -> int:
    """Return how many GPUs a pass is worth."""
    return min(torch.cuda.device_count(), photos // _PHOTOS_A_RANK) if device.type == "cuda" else 1


def shared(
    run: Pass, module: nn.Module, loader: PhotoLoader, device: torch.device, count: int
) -> Iterator[Result]:
    """Let each device run some of a loader's batches, and then yield all results in order.

    The results wait on disk, so memory does not grow with the photos. The images are left out.
    """
    order = list(loader.batch_sampler or ())
    with tempfile.TemporaryDirectory() as folder:
        job = partial(_run_share, run, module, loader.over(order, None), Path(folder))
        on_devices(job, device, count)
        for file in (Path(folder, str(number)) for number in range(len(order))):
            labels, *found = torch.load(file)
            file.unlink()
            logits, *given = (tensor.to(device) for tensor in found)
            yield [None, *labels], logits, tuple(given)


def _run_share(
    run: Pass, module: nn.Module, loader: PhotoLoader, folder: Path, device: torch.device
) -> None:
    (rank, count), order = rank_and_world_size(), list(loader.batch_sampler or ())
    module.to(device)
    for turn, (batch, logits, given) in enumerate(run(loader.over(order[rank::count], device))):
        # Copies, because a view such as a class token would be saved with its whole map.
        found = [tensor.to("cpu", copy=True) for tensor in (logits, *given)]
        with writing_to(folder), (folder / str(rank + turn * count)).open("wb") as file:
            torch.save([batch[1:], *found], file)
