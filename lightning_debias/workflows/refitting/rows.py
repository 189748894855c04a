"""Fit a linear classifier's biased rows again, on cached features, in several ways at once."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_debias.bias.groups import pair_groups
from lightning_debias.bias.labels import Task
from lightning_debias.callbacks.context_offset import log_odds_ratios
from lightning_debias.workflows.refitting.features import Features
from lightning_debias.workflows.refitting.regression import Regression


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

    @property
    def is_plain(self) -> bool:
        """Whether it only fits further, and knows nothing of the contexts."""
        return self.strength == 0 and self.weight == 1

    def describe(self) -> str:
        """Write the three values."""
        return ", ".join(f"{name} {value}" for name, value in self._asdict().items())


SETTINGS = [Setting(*values) for values in product((0, 0.25, 0.5, 0.75, 1), (1, 10), (0.3, 0.03))]


class Trials(NamedTuple):
    """What each of the S ``SETTINGS`` does to K classes.

    Attributes:
        columns: The classes.
        rows: The (S, K, D) changes to their weights.
        biases: The (S, K) changes to their biases.
        held: Their (S, N, K) new logits on the held-out images.
    """

    columns: list[int]
    rows: Tensor
    biases: Tensor
    held: Tensor

    def logits(self, earlier: Tensor, place: int) -> Tensor:
        """Return the held-out images' (N, M) logits after one setting."""
        return earlier.index_copy(1, torch.tensor(self.columns), self.held[place])


def try_settings(seen: Features, held: Features, pairs: Sequence[tuple[int, int]]) -> Trials:
    """Fit each setting on some images, and apply it to the others."""
    columns, (rows, biases) = biased_columns(pairs), fit_changes(seen, pairs, SETTINGS)
    changes = [held.values @ row.T + bias for row, bias in zip(rows, biases, strict=True)]
    return Trials(columns, rows, biases, held.logits[:, columns] + torch.stack(changes))


def biased_columns(pairs: Sequence[tuple[int, int]]) -> list[int]:
    """Return the K classes that are refitted."""
    return list(dict.fromkeys(biased for biased, _ in pairs))


def context_terms(targets: Tensor, pairs: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
    """Return the refitted classes' (N, K) context offsets, and where they are exclusive."""
    groups = pair_groups(targets, pairs)
    owner = torch.tensor(
        [[float(b == column) for column in biased_columns(pairs)] for b, _ in pairs]
    )
    has_context = targets[:, [context for _, context in pairs]] == 1
    offsets = (has_context * log_odds_ratios(groups.counts())) @ owner
    return offsets, groups.exclusive.float() @ owner > 0


def fit_changes(
    seen: Features, pairs: Sequence[tuple[int, int]], settings: Sequence[Setting]
) -> tuple[Tensor, Tensor]:
    """Return, for S settings, the (S, K, D) changes to the rows and the (S, K) to their biases.

    Each minimises the weighted, offset cross-entropy plus anchor / 2 times the squared change, for
    features scaled to a mean variance of 1. The bias then restores the class's mean probability.
    """
    columns, (offsets, exclusive) = biased_columns(pairs), context_terms(seen.targets, pairs)
    logits, labels = seen.logits[:, columns], seen.targets[:, columns].float()

    problem, changes, shifts = Regression(seen.values), [], []
    for strength, weight, anchor in settings:
        weights = torch.where(exclusive, weight, 1.0) * (labels >= 0)
        change = problem.solve(logits + strength * offsets, labels, weights, anchor)[0]
        changes.append(change)
        centred = problem.features @ change.T * problem.scale
        shifts.append(mean_keeping_shift(logits + centred, logits) - change @ problem.mean)
    return torch.stack(changes), torch.stack(shifts)


def fit_afresh(
    seen: Features,
    penalties: Sequence[float],
    task: Task = "multilabel",
    offsets: Tensor | float = 0,
) -> list[tuple[Tensor, Tensor]]:
    """Return a whole classifier's weight and bias for each ridge penalty on the summed loss."""
    problem, labels, known = Regression(seen.values, task), seen.labels.float(), seen.labels >= 0
    prior = (((labels == 1).sum(dim=0) + 0.5) / (known.sum(dim=0) + 1)).logit()
    fits = [
        problem.solve(prior + offsets, labels, known.float(), penalty / len(labels))
        for penalty in penalties
    ]
    return [(weight, prior + bias) for weight, bias in fits]


def mean_keeping_shift(logits: Tensor, earlier: Tensor) -> Tensor:
    """Return what to add to each column so that its mean probability is that of ``earlier``."""
    wanted, shift = earlier.sigmoid().mean(dim=0), torch.zeros(logits.shape[1])
    for halving in range(24):
        shift += 32 / 2**halving * (wanted - (logits + shift).sigmoid().mean(dim=0)).sign()
    return shift
