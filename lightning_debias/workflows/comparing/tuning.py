"""Choose a row's setting on some photos, and score it on the others."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_debias.metrics import context_average_precision
from lightning_debias.workflows.comparing.scoring import Scores
from lightning_debias.workflows.refitting.choice import SETTINGS, RefitOptions, choose, is_harmless
from lightning_debias.workflows.refitting.rewinding import Start, best_start
from lightning_debias.workflows.refitting.rows import changed_logits, fit_changes

Folds = Sequence[tuple[Tensor, Tensor]]
Pairs = Sequence[tuple[int, int]]

_REFIT_CURVE = (0.0, 0.01, 0.02, 0.04)  # Limits on the loss of co-occur mAP.


class Tuned(NamedTuple):
    """A row's scores, the setting that each fold chose, and the scores along its knob."""

    scores: Scores
    chosen: list[str]
    curve: dict[str, Scores]


def tune_knob(
    variants: dict[str, Scores],
    plain: Scores,
    targets: Tensor,
    pairs: Pairs,
    folds: Folds,
    max_loss: float,
) -> Tuned:
    """Take the most exclusive mAP within ``max_loss`` of co-occur mAP, or else the least loss."""
    pooled, chosen = Scores(*(own.clone() for own in plain)), []
    for choosing, scored in folds:
        floor = _figures(plain.select(choosing), targets[choosing], pairs)[1] - max_loss
        tried = {
            k: _figures(v.select(choosing), targets[choosing], pairs) for k, v in variants.items()
        }
        merit = {name: (min(cooccur, floor), alone) for name, (alone, cooccur) in tried.items()}
        chosen.append(max(merit, key=merit.__getitem__))
        for whole, part in zip(pooled, variants[chosen[-1]], strict=True):
            whole[scored] = part[scored]
    return Tuned(pooled, chosen, variants)


def tune_refit(starts: Sequence[Start], pairs: Pairs, folds: Folds, options: RefitOptions) -> Tuned:
    """Refit as the command does. The curve comes from other limits on the loss."""
    given, *others = starts
    thresholds = [0.5] * given.held.logits.shape[1]
    limits = {
        f"max_cooccur_loss {own}": own for own in sorted({*_REFIT_CURVE, options.max_cooccur_loss})
    }
    pooled = {
        name: given.held.logits.clone() for name in ["rewind alone"] * bool(others) + [*limits]
    }
    chosen = []
    for choosing, scored in folds:
        allows = partial(is_harmless, given.held.select(choosing), pairs, thresholds, options)
        start = best_start(given, others, allows, choosing)
        changes = fit_changes(start.seen, pairs, SETTINGS)
        held, earlier = start.held.select(choosing), given.held.logits[choosing]
        for logits in pooled.values():
            logits[scored] = start.held.logits[scored]
        for name, limit in limits.items():
            aim = replace(options, max_cooccur_loss=limit)
            place = choose(held, pairs, changes, thresholds, aim, earlier).place
            if place is not None:
                pooled[name][scored] = changed_logits(
                    start.held.select(scored), pairs, changes, place
                )
            if aim == options:
                steps = [] if start.share is None else [f"rewind {start.share}"]
                steps += [] if place is None else [SETTINGS[place].describe()]
                chosen.append(", ".join(steps) or "no change")
    curve = {name: Scores.of(logits) for name, logits in pooled.items()}
    own = next(name for name, limit in limits.items() if limit == options.max_cooccur_loss)
    return Tuned(curve[own], chosen, curve)


def _figures(scores: Scores, targets: Tensor, pairs: Pairs) -> list[float]:
    """Return exclusive and co-occur mAP, with 0 for one that these photos leave undefined."""
    exclusive = context_average_precision(scores.exclusive, targets, pairs).exclusive
    cooccur = context_average_precision(scores.cooccur, targets, pairs).cooccur
    return torch.stack([exclusive.nanmean(), cooccur.nanmean()]).nan_to_num().tolist()
