"""The cost of training: each method's step against the plain one, and `fit` against a bare loop."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import lightning as L
import timm
import torch
import torch.nn.functional as F
from timing import interleaved, print_ratio, stopwatch
from torch.utils.data import DataLoader, TensorDataset

from lightning_debias import CCDHead, LinearHead, MultiLabelClassifier
from lightning_debias import callbacks as cb

CLASSES = [f"class {number}" for number in range(171)]
PAIRS = [(CLASSES[number], CLASSES[20 + number]) for number in range(20)]
METHODS: dict[str, tuple[Any, Callable[[], list[L.Callback]]]] = {
    "plain": (LinearHead, list),
    "feature split": (LinearHead, lambda: [cb.FeatureSplit(PAIRS)]),
    "context offset": (LinearHead, lambda: [cb.ContextOffset(PAIRS)]),
    "weighted loss": (LinearHead, lambda: [cb.WeightedLoss(PAIRS)]),
    "class balancing": (LinearHead, lambda: [cb.ClassBalancing(PAIRS)]),
    "CCD": (CCDHead, lambda: [cb.ConfounderSnapshot(0)]),
    "CAM": (LinearHead, lambda: [cb.CAMRegularizer(PAIRS)]),
}


@dataclass
class Workload:
    """A network, and the batches that it trains on. 35% of each batch has a co-occurring pair."""

    backbone: str = "resnet18"
    image_size: int = 112
    batch_size: int = 20
    steps: int = 6
    accelerator: str = "cpu"
    precision: Any = "32-true"

    def loader(self) -> DataLoader[Any]:
        """Return random images and labels."""
        torch.manual_seed(0)
        rows = torch.arange(self.steps * self.batch_size)
        labels = (torch.rand(len(rows), len(CLASSES)) < 0.04).float()
        labels[:, :40] = 0
        labels[rows, rows % 20] = 1
        labels[rows, 20 + rows % 20] = (rows % self.batch_size < 0.35 * self.batch_size).float()
        images = torch.randn(len(rows), 3, self.image_size, self.image_size)
        return DataLoader(TensorDataset(images, labels), self.batch_size)

    def model(self, head: Any = LinearHead, **options: Any) -> MultiLabelClassifier:
        """Return our module, with random weights."""
        return MultiLabelClassifier(self.backbone, CLASSES, head, pretrained=False, **options)

    def trainer(self, callbacks: list[L.Callback]) -> L.Trainer:
        """Return a Trainer for one epoch that writes and shows nothing."""
        return L.Trainer(
            accelerator=self.accelerator,
            devices=1,
            precision=self.precision,
            max_epochs=1,
            callbacks=callbacks,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )


class Clock(L.Callback):
    """Notes when each step ends, so that a lap holds every hook of a step."""

    def __init__(self) -> None:
        self._marks: list[Any] = []

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, *_: Any) -> None:
        """Note the time. On a GPU an event does that, so that the host need not wait."""
        if module.device.type == "cuda":
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def laps(self) -> list[float]:
        """Return the seconds of each step after the first."""
        if isinstance(self._marks[0], float):
            return [end - start for start, end in pairwise(self._marks)]
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self._marks)]


def step_ratios(work: Workload, rounds: int) -> None:
    """Print each method's step time. A round counts its median step."""
    loader = work.loader()

    def typical(head: Any, callbacks: Callable[[], list[L.Callback]]) -> float:
        work.trainer([*callbacks(), clock := Clock()]).fit(work.model(head), loader)
        return statistics.median(clock.laps())

    jobs = {name: partial(typical, *own) for name, own in METHODS.items()}
    seconds = interleaved(jobs, rounds)
    for name in list(METHODS)[1:]:
        title = f"{work.backbone} step with {name}, against the plain step"
        print_ratio(title, seconds[name], seconds["plain"], "≤ 1.15" if name == "CAM" else "≤ 1.03")


def fit_ratio(work: Workload, rounds: int) -> None:
    """Print the time of a whole plain `fit`, with building the network, against a bare loop."""
    loader = work.loader()

    def by_hand() -> None:
        network = timm.create_model(work.backbone, num_classes=len(CLASSES))
        optimizer = torch.optim.AdamW(network.parameters())
        for images, labels in loader:
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(network(images), labels).backward()
            optimizer.step()

    jobs = {"ours": lambda: work.trainer([]).fit(work.model(), loader), "hand": by_hand}
    seconds = interleaved({name: stopwatch(job) for name, job in jobs.items()}, rounds)
    print_ratio(
        "Plain `fit`, against a hand-written loop", seconds["ours"], seconds["hand"], "≤ 1.0"
    )
