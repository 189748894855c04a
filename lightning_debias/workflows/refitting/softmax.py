"""Fit a softmax's whole last layer again, for the best accuracy on the worst group.

Fitting it on held-out images, with the groups balanced, is DFR (Kirichenko et al., ICLR 2023).
The paper averages L1 fits on balanced subsamples. Here one ridge fit weights the groups equally,
which uses every image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_debias.bias.contexts import Contexts, group_sizes
from lightning_debias.bias.pairs import Pair
from lightning_debias.callbacks.context_offset import evening_offsets
from lightning_debias.errors import InputError, some
from lightning_debias.metrics.accuracy import accuracy, worst_group_accuracy
from lightning_debias.network.heads.local import LocalHead, pool_patches
from lightning_debias.runtime.notes import announce
from lightning_debias.workflows.patch_training import Rows, epochs_for, score_rows, train_rows
from lightning_debias.workflows.refitting.features import Features
from lightning_debias.workflows.refitting.local_rows import RATE, patches_of
from lightning_debias.workflows.refitting.regression import Regression

_FOLDS, _PENALTIES, _LEAST_GAIN = 4, (3.0, 0.3, 0.03, 0.003), 0.005


class Fit(NamedTuple):
    """One way to fit the layer.

    Attributes:
        on_held_out: Whether on the held-out images, or else on the training images.
        by_offset: Whether an offset evens the groups out, or else their weights.
        penalty: On the squared weights, for features of variance 1.
    """

    on_held_out: bool
    by_offset: bool
    penalty: float

    def describe(self) -> str:
        """Name it."""
        way = "offset" if self.by_offset else "balanced groups"
        name = "DFR" if self.on_held_out else f"{way} on the training images"
        return f"{name}, penalty {self.penalty:g}"


_ON_HELD_OUT = [Fit(True, False, penalty) for penalty in _PENALTIES]
_ON_TRAINING = [Fit(False, *rest) for rest in product((True, False), _PENALTIES)]


class GroupChoice(NamedTuple):
    """The best fit and its weights, if it beats the given layer, and every fit's figures.

    The given layer's figures are under None.
    """

    fit: Fit | None
    rows: Rows | None
    figures: dict[Fit | None, dict[str, float]]


@dataclass(frozen=True)
class GroupRefitter:
    """Refits a linear or local head for the groups that these contexts and pairs make.

    Attributes:
        head: The layer.
        classes: Its outputs.
        others: The contexts in the images' further columns.
        pairs: If there are any, only their columns of metadata make groups.
    """

    head: nn.Module
    classes: Sequence[str]
    others: Sequence[str]
    pairs: Sequence[Pair] = ()

    def choose(self, seen: Features, held: Features) -> GroupChoice:
        """Judge every fit on the held-out images. One that uses them is cross-validated."""
        self._check(seen, held)
        targets, situations = self._groups(held)
        fitted = dict(zip(_ON_TRAINING, self._fit(seen, _ON_TRAINING), strict=True))
        logits: dict[Fit | None, Tensor] = {fit: held.logits.clone() for fit in _ON_HELD_OUT}
        folds = _folds(targets, situations, held.units)
        for judged in (folds == fold for fold in folds.unique()):
            trials = self._fit(held.select(~judged), _ON_HELD_OUT)
            for fit, rows in zip(_ON_HELD_OUT, trials, strict=True):
                logits[fit][judged] = self.logits(held.select(judged), rows)
        logits |= {fit: self.logits(held, rows) for fit, rows in fitted.items()}
        figures = {
            fit: {
                "worst_group_accuracy": float(worst_group_accuracy(scores, targets, situations)),
                "accuracy": float(accuracy(scores, targets)),
            }
            for fit, scores in (logits | {None: held.logits}).items()
        }
        best = max((*_ON_HELD_OUT, *_ON_TRAINING), key=lambda fit: tuple(figures[fit].values()))
        old, new = (figures[fit]["worst_group_accuracy"] for fit in (None, best))
        if new < old + _LEAST_GAIN:
            return GroupChoice(None, None, figures)
        return GroupChoice(best, fitted.get(best) or self._fit(held, [best])[0], figures)

    def logits(self, images: Features, rows: Rows | None) -> Tensor:
        """Return the images' (N, M) logits under other weights, or under the given ones."""
        if rows is None:
            return images.logits
        if isinstance(self.head, LocalHead):
            photos = torch.arange(len(images.targets))
            return score_rows(patches_of(images), photos, rows, self.head.sharpness)
        return F.linear(images.values, *rows)

    def _situations(self, images: Features) -> tuple[list[str], Tensor]:
        known = Contexts(self.classes, self.others, images.targets)
        return known.situations([name for _, name in self.pairs] or None)

    def _groups(self, images: Features) -> tuple[Tensor, Tensor]:
        return images.targets[:, : len(self.classes)], self._situations(images)[1]

    def _check(self, seen: Features, held: Features) -> None:
        if any((self._groups(part)[0] == 1).sum(dim=1).max() > 1 for part in (seen, held)):
            raise InputError(
                "The model has a softmax, but some images have several labels. If it was trained "
                "with sigmoids, give --task multilabel."
            )
        if wrong := [name for _, name in self.pairs if name in self.classes]:
            raise InputError(f"With one label a photo, the class {wrong[0]!r} is no context.")
        names, sizes = self._situations(held)[0], group_sizes(*self._groups(held))
        if empty := [f"{self.classes[m]} with {names[s]}" for m, s in (sizes == 0).nonzero()]:
            message = f"No held-out photo is in the groups {some(empty)}"
            if len({name.partition("=")[0] for name in names}) == 1:
                raise InputError(f"{message}, so the worst is unknown. Hold out some of each.")
            announce(f"{message}, so those are left out.")
        if held.units is not None and len(held.units.unique()) < 2:
            raise InputError("The held-out photos are all in one group, so none can judge a fit.")

    def _fit(self, images: Features, fits: Sequence[Fit]) -> list[Rows]:
        targets, situations = self._groups(images)
        labels, members = (targets == 1).float(), situations.float()
        sizes = group_sizes(targets, situations)
        balancing = (labels @ (1 / sizes.clamp(min=1)) * members).sum(dim=1)
        balancing = balancing / balancing.mean().clamp(min=1e-12)
        offsets = evening_offsets(sizes, situations)
        by_offset = torch.tensor([fit.by_offset for fit in fits])
        weights = torch.where(by_offset, 1, balancing[:, None])
        shifts = by_offset[:, None] * offsets[:, None]  # (N, fits, M)
        if isinstance(self.head, LocalHead):
            return _fit_local(self.head, images, labels, weights, shifts, fits)
        problem = Regression(images.values, "multiclass")
        return [
            Rows(*problem.solve(shifts[:, n], labels, weights[:, n, None], fit.penalty))
            for n, fit in enumerate(fits)
        ]


def _fit_local(
    head: LocalHead,
    images: Features,
    labels: Tensor,
    weights: Tensor,
    shifts: Tensor,
    fits: Sequence[Fit],
) -> list[Rows]:
    """Train on from the head's weights, in every way at once. The penalty holds them there."""
    device, count = head.weight.device, len(fits)
    penalties = torch.tensor([fit.penalty for fit in fits], device=device)

    def loss(batch: Tensor, maps: Tensor, change: Tensor) -> Tensor:
        label, weight, shift = (part[batch].to(device) for part in (labels, weights, shifts))
        logits = pool_patches(maps.flatten(2), head.sharpness).view_as(shift) + shift
        entries = -(logits.log_softmax(dim=2) * label[:, None]).sum(dim=2)
        ridge = penalties @ change.square().view(count, -1).sum(dim=1) / 2
        return (entries * weight).sum() + len(batch) * ridge

    start = Rows(head.weight.detach().float().repeat(count, 1), head.bias.detach().repeat(count))
    rates, photos = torch.full([len(start.bias)], RATE), torch.arange(len(labels))
    epochs = (epochs_for(len(photos)) + 1) // 2
    rows = train_rows(patches_of(images), photos, start, rates, loss, epochs)
    return list(map(Rows, *(part.chunk(count) for part in rows)))


def _folds(targets: Tensor, situations: Tensor, units: Tensor | None) -> Tensor:
    """Deal the images out so that each fold has its share of each group, and units stay whole."""
    units = torch.arange(len(targets)) if units is None else units.unique(return_inverse=True)[1]
    kinds = torch.cat([targets, situations], dim=1).unique(dim=0, return_inverse=True)[1]
    of_unit = kinds.new_zeros(int(units.max()) + 1).scatter_reduce(0, units, kinds, "amax")
    folds: Tensor = of_unit.argsort(stable=True).argsort() % _FOLDS
    return folds[units]
