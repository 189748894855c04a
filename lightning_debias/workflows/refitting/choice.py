"""Choose how to refit, on held-out images."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from lightning_debias.errors import InputError, check_choice, check_fraction
from lightning_debias.metrics.resampling import Array, interval, mean_of, pair_figures, resample
from lightning_debias.workflows.refitting.features import Features
from lightning_debias.workflows.refitting.rows import Setting, changed_logits

Goal = Literal["exclusive_AP", "false_alarm"]
SETTINGS = [
    Setting(*values) for values in itertools.product((0, 0.25, 0.5, 0.75, 1), (1, 10), (0.3, 0.03))
]
_LEAST_GAIN = 0.01  # As a share of the figure. A smaller one is not worth a new model.
_FIGURES = ("exclusive_AP", "cooccur_AP", "false_alarm")


@dataclass(frozen=True, kw_only=True)
class RefitOptions:
    """What a refit aims at.

    Args:
        goal: The most "exclusive_AP", or the lowest rate of "false_alarm" on context-only images.
        max_cooccur_loss: How much co-occur mAP may be lost for it, as a fraction.
        rewind: First try moving the backbone back towards the weights that it started from, with
            every class's row fitted afresh. It takes three passes. Give those weights' file in
            place of true if they cannot be fetched.
    """

    goal: Goal = "exclusive_AP"
    max_cooccur_loss: float = 0.01
    rewind: bool | str = False

    def __post_init__(self) -> None:
        """Check the values."""
        check_choice("goal", self.goal, get_args(Goal))
        check_fraction("max_cooccur_loss", self.max_cooccur_loss)
        if not isinstance(self.rewind, bool | str):
            raise InputError(f"rewind must be true, false or a file, but is {self.rewind!r}.")

    def check_file(self) -> None:
        """Raise if ``rewind`` names a file that is not there."""
        if isinstance(self.rewind, str) and not Path(self.rewind).expanduser().is_file():
            raise InputError(f"rewind names {self.rewind}, which does not exist.")

    @property
    def sign(self) -> int:
        """1 if more of the goal is better, and else -1."""
        return 1 if self.goal == "exclusive_AP" else -1


class Choice(NamedTuple):
    """The place of the best of ``SETTINGS``, or None, and the logits and figures it leads to."""

    place: int | None
    logits: Tensor
    before: dict[str, float]
    after: dict[str, float]


def choose(
    held: Features,
    pairs: Sequence[tuple[int, int]],
    changes: tuple[Tensor, Tensor],
    thresholds: Sequence[float],
    options: RefitOptions,
    given: Tensor,
) -> Choice:
    """Return the best setting within the limit, if a paired bootstrap shows that it helps.

    ``given`` is the logits from before any rewind. The limit counts from the better of the two.
    """
    figures = partial(_pair_means, held.targets, pairs, thresholds)
    sign, logits_of = options.sign, partial(changed_logits, held, pairs, changes)

    def plain(series: dict[str, Array]) -> dict[str, float]:
        return {name: float(own[0]) for name, own in series.items()}

    drawn = figures(held.logits, 500)
    before, tried = plain(drawn), [plain(figures(logits_of(n))) for n in range(len(SETTINGS))]
    original = plain(figures(given))
    floor = max(before["cooccur_AP"], original["cooccur_AP"]) - options.max_cooccur_loss
    gains = {
        index: sign * (own[options.goal] - before[options.goal])
        for index, own in enumerate(tried)
        if own["cooccur_AP"] >= floor and not np.isnan(own[options.goal])
    }
    if gains:
        best = max(gains, key=gains.__getitem__)
        change = figures(logits_of(best), 500)[options.goal] - drawn[options.goal]
        if gains[best] >= _LEAST_GAIN * before[options.goal] and interval(sign * change)[0] > 0:
            return Choice(best, logits_of(best), original, tried[best])
    return Choice(None, held.logits, original, before)


def is_harmless(
    given: Features,
    pairs: Sequence[tuple[int, int]],
    thresholds: Sequence[float],
    options: RefitOptions,
    logits: Tensor,
) -> bool:
    """Whether other logits keep the given ones' goal, and their co-occur mAP within the limit."""
    if not pairs:
        return True
    old, new = (_pair_means(given.targets, pairs, thresholds, x) for x in (given.logits, logits))
    change = {name: new[name][0] - old[name][0] for name in _FIGURES}
    loses = change["cooccur_AP"] < -options.max_cooccur_loss
    return not (loses or options.sign * change[options.goal] < 0)


def _pair_means(
    targets: Tensor,
    pairs: Sequence[tuple[int, int]],
    thresholds: Sequence[float],
    logits: Tensor,
    resamples: int = 0,
) -> dict[str, Array]:
    labels, cuts = targets.numpy(), torch.tensor(thresholds, dtype=torch.float64).logit().tolist()
    measures = [
        pair_figures(logits[:, b].numpy(), labels[:, b], labels[:, c], cuts[b]) for b, c in pairs
    ]
    by_pair = resample(measures, len(labels), resamples)
    return {name: mean_of([own[name] for own in by_pair]) for name in _FIGURES}
