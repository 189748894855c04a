"""Fit a linear classifier's biased rows again, on cached features, in several ways at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_debias.bias.groups import pair_groups
from lightning_debias.callbacks.context_offset import log_odds_ratios

_ITERATIONS, _CURVATURE = 60, 0.02


class Features(NamedTuple):
    """What one pass keeps of N images: the classifier's (N, D) input, its logits and the labels."""

    values: Tensor
    logits: Tensor
    targets: Tensor

    def select(self, rows: Tensor) -> "Features":
        """Return some of the images."""
        return Features(*(own[rows] for own in self))


class Setting(NamedTuple):
    """One way to refit.

    Attributes:
        strength: That of the context offset.
        weight: That of an exclusive image's loss.
        anchor: How strongly the rows are held to where they were.
    """

    strength: float
    weight: float
    anchor: float


def biased_columns(pairs: Sequence[tuple[int, int]]) -> list[int]:
    """Return the K classes that are refitted."""
    return list(dict.fromkeys(biased for biased, _ in pairs))


def fit_changes(
    seen: Features, pairs: Sequence[tuple[int, int]], settings: Sequence[Setting]
) -> tuple[Tensor, Tensor]:
    """Return, for S settings, the (S, K, D) changes to the rows and the (S, K) to their biases.

    Each minimises the weighted, offset cross-entropy plus anchor / 2 times the squared change, for
    features scaled to a mean variance of 1. The bias then restores the class's mean probability.
    """
    columns, groups = biased_columns(pairs), pair_groups(seen.targets, pairs)
    owner = torch.tensor([[float(b == column) for column in columns] for b, _ in pairs])
    has_context = seen.targets[:, [context for _, context in pairs]] == 1
    offsets = (has_context * log_odds_ratios(groups.counts())) @ owner
    exclusive = groups.exclusive.float() @ owner > 0
    logits, labels = seen.logits[:, columns], seen.targets[:, columns].float()

    mean = seen.values.mean(dim=0)
    scale = seen.values.var(dim=0, correction=0).mean().sqrt().clamp(min=1e-12)
    features = (seen.values - mean) / scale
    variances, axes = torch.linalg.eigh(features.T @ features / len(features))
    changes, shifts = [], []
    for strength, weight, anchor in settings:
        weights = torch.where(exclusive, weight, 1.0) * (labels >= 0) / len(labels)
        # In these coordinates the problem is about as steep in every direction.
        basis = axes / (_CURVATURE * variances.clamp(min=0) + anchor).sqrt()
        change = _minimise(features, basis, logits + strength * offsets, labels, weights, anchor)
        changes.append(change.T / scale)
        shifts.append(_shift(logits + features @ change, logits) - changes[-1] @ mean)
    return torch.stack(changes), torch.stack(shifts)


@torch.inference_mode(False)
@torch.enable_grad()
def _minimise(
    features: Tensor, basis: Tensor, start: Tensor, labels: Tensor, weights: Tensor, anchor: float
) -> Tensor:
    free = torch.zeros(len(basis) + 1, labels.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [free],
        max_iter=_ITERATIONS,
        history_size=10,
        tolerance_change=1e-7,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        change = basis @ free[:-1]
        logits = start + features @ change + free[-1] / _CURVATURE**0.5
        loss = F.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")
        loss = loss + anchor / 2 * change.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return basis @ free.detach()[:-1]


def _shift(logits: Tensor, earlier: Tensor) -> Tensor:
    """Return what to add to each column so that its mean probability is that of ``earlier``."""
    wanted, shift = earlier.sigmoid().mean(dim=0), torch.zeros(logits.shape[1])
    for halving in range(24):
        shift += 32 / 2**halving * (wanted - (logits + shift).sigmoid().mean(dim=0)).sign()
    return shift
