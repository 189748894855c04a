"""Train the heads that ``debias`` tries, and choose among them on held-out photos."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_debias.callbacks.box_supervision import box_loss
from lightning_debias.data.boxes import Boxes
from lightning_debias.metrics import average_precision
from lightning_debias.network.heads.local import pool_patches
from lightning_debias.workflows.debiasing.photos import Plan
from lightning_debias.workflows.feature_store import FeatureStore
from lightning_debias.workflows.patch_training import Rows, score_rows, train_rows
from lightning_debias.workflows.refitting.features import Features
from lightning_debias.workflows.refitting.rows import fit_afresh

SHARPNESS = 2.0


class Head(NamedTuple):
    """A candidate: a local head and its rate, or a linear probe and its ridge penalty."""

    is_local: bool
    setting: float

    @property
    def name(self) -> str:
        """What the report calls it."""
        return (
            f"{'Local head, rate' if self.is_local else 'Linear probe, penalty'} {self.setting:g}"
        )


PROBES = [Head(False, penalty) for penalty in (3000, 1000, 300, 100, 30, 10, 3)]
HEADS = [*PROBES, *(Head(True, rate) for rate in (0.0015, 0.004))]


class Finalist(NamedTuple):
    """The best of some candidates.

    Attributes:
        place: Which of ``HEADS`` it is.
        rows: Its weights, from all the training photos.
        logits: Its (N, M) logits on the reported photos, none of which it saw or was chosen by.
    """

    place: int
    rows: Rows
    logits: Tensor


class Outcome(NamedTuple):
    """The held-out mAP of each of ``HEADS``, the best probe, and the best of all."""

    scores: list[float]
    probe: Finalist
    winner: Finalist

    def as_plain(self) -> dict[str, Any]:
        """Return it as tensors and plain values."""
        finalists = [(place, *rows, logits) for place, rows, logits in self[1:]]
        return {"scores": self.scores, "finalists": finalists}

    @classmethod
    def of(cls, plain: dict[str, Any]) -> "Outcome":
        """Undo ``as_plain``."""
        finalists = (Finalist(n, Rows(*rows), logits) for n, *rows, logits in plain["finalists"])
        return cls(plain["scores"], *finalists)


@dataclass(frozen=True)
class Contest:
    """All that the candidates are trained from."""

    plan: Plan
    store: FeatureStore
    boxes: Boxes | None
    epochs: int
    seed: int

    def run(self, device: torch.device) -> Outcome:
        """Read the photos, try every candidate on each fold, and train the best on all."""
        plan, targets = self.plan, self.plan.table.targets
        self.store.fill(plan.used, device)
        judges = [judged for _, judged in plan.folds]
        by_fold = [
            self._score(HEADS, self._train(HEADS, taught, device), judged)
            for taught, judged in plan.folds
        ]

        def scores(folds: list[int]) -> list[float]:
            labels = targets[torch.cat([judges[fold] for fold in folds])]
            logits = torch.cat([by_fold[fold] for fold in folds], dim=1)
            return [float(average_precision(each, labels).nanmean()) for each in logits]

        folds = list(range(len(judges)))
        overall, trained = scores(folds), dict[int, Rows]()

        def finalist(among: int) -> Finalist:
            place = _best(overall[:among])
            if place not in trained:
                (trained[place],) = self._train([HEADS[place]], plan.train, device)
            if not plan.is_cross_validated:
                (logits,) = self._score([HEADS[place]], [trained[place]], plan.reported)
            else:  # Each fold gets the candidate that the other folds choose.
                places = [_best(scores([k for k in folds if k != fold])[:among]) for fold in folds]
                chosen = [logits[place] for logits, place in zip(by_fold, places, strict=True)]
                logits = torch.cat(chosen)[torch.cat(judges).argsort()]
            return Finalist(place, Rows(*(part.cpu() for part in trained[place])), logits)

        return Outcome(overall, finalist(len(PROBES)), finalist(len(HEADS)))

    def _train(self, heads: list[Head], photos: Tensor, device: torch.device) -> list[Rows]:
        """Return each head's weights. The probes come first."""
        penalties, rates = (
            [h.setting for h in heads if h.is_local == is_local] for is_local in (0, 1)
        )
        pooled, labels = self.store.pooled(photos), self.plan.table.targets[photos]
        probes = fit_afresh(Features(pooled, labels, labels), penalties) if penalties else []
        return [Rows(*probe) for probe in probes] + (
            self._train_local(rates, photos, device) if rates else []
        )

    def _train_local(self, rates: list[float], photos: Tensor, device: torch.device) -> list[Rows]:
        table, classes = self.plan.table, len(self.plan.table.classes)

        def loss(batch: Tensor, maps: Tensor, _: Tensor) -> Tensor:
            labels, total = table.targets[batch].to(device, torch.float32), maps.new_zeros(())
            boxes = self.boxes.padded(batch).to(device) if self.boxes else None
            for part in maps.split(classes, dim=1):
                logits = pool_patches(part.flatten(2), SHARPNESS)
                total += F.binary_cross_entropy_with_logits(
                    logits, labels, labels >= 0, reduction="sum"
                )
                total += 0 if boxes is None else box_loss(part, boxes, labels, SHARPNESS)
            return total

        bias = table.select(photos).prior().logit().repeat(len(rates)).to(device)
        start = Rows(bias.new_zeros(len(bias), self.store.channels), bias)
        by_row, epochs = (
            torch.tensor(rates).repeat_interleave(classes),
            self.epochs,
        )
        job = hashlib.sha256(repr((rates, epochs, self.seed)).encode())
        for part in (photos, table.targets, *(self.boxes.arrays if self.boxes else ())):
            job.update(part.numpy().tobytes())
        progress = self.store.folder / f"heads-{job.hexdigest()[:16]}.pt"
        rows = train_rows(
            self.store.patches, photos, start, by_row, loss, epochs, self.seed, progress
        )
        return list(map(Rows, *(part.split(classes) for part in rows)))

    def _score(self, heads: list[Head], weights: list[Rows], photos: Tensor) -> Tensor:
        """Return the (heads, N, M) logits."""
        probes, pooled = sum(not head.is_local for head in heads), self.store.pooled(photos)
        logits = [F.linear(pooled, *rows) for rows in weights[:probes]]
        if local := weights[probes:]:
            rows = Rows(*map(torch.cat, zip(*local, strict=True)))
            logits += score_rows(self.store.patches, photos, rows, SHARPNESS).chunk(
                len(local), dim=1
            )
        return torch.stack(logits)


def _best(scores: list[float]) -> int:
    return int(torch.tensor(scores).nan_to_num().argmax())
