"""Choose a row's setting on some photos, and score it on the others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_debias.bias.groups import IndexPairs
from lightning_debias.metrics import average_precision, context_average_precision
from lightning_debias.workflows.comparing.scoring import Scores
from lightning_debias.workflows.comparing.setting import Setting
from lightning_debias.workflows.refitting.choice import RefitOptions
from lightning_debias.workflows.refitting.selection import Candidates

Folds = Sequence[tuple[Tensor, Tensor]]
Variants = dict[str, Scores]

_REFIT_CURVE = (0.0, 0.01, 0.02, 0.04)  # Limits on the loss of co-occur mAP.


class Tuned(NamedTuple):
    """A row's scores, the setting that each fold chose, and the scores along its knob."""

    scores: Scores
    chosen: list[str]
    curve: Variants


def tune_knob(variants: Variants, plain: Variants, setting: Setting, pairs: IndexPairs) -> Tuned:
    """Choose among a row's variants, given the plain model's.

    The plain model takes the most mAP. Another takes the most exclusive mAP within ``max_loss``
    of that model's co-occur mAP, or else the least loss.
    """
    pooled, chosen = Scores(*(part.clone() for part in next(iter(variants.values())))), []
    max_loss = setting.plan.max_loss
    for choosing, scored in setting.folds:
        targets = setting.table.targets[choosing]
        by_class = {k: average_precision(v.logits[choosing], targets) for k, v in plain.items()}
        overall = {name: float(values.nanmean()) for name, values in by_class.items()}
        best = max(overall, key=overall.__getitem__)
        if variants is not plain:
            floor = _figures(plain[best].select(choosing), targets, pairs)[1] - max_loss
            tried = {k: _figures(v.select(choosing), targets, pairs) for k, v in variants.items()}
            merit = {name: (min(cooccur, floor), alone) for name, (alone, cooccur) in tried.items()}
            best = max(merit, key=merit.__getitem__)
        chosen.append(best)
        for whole, part in zip(pooled, variants[best], strict=True):
            whole[scored] = part[scored]
    return Tuned(pooled, chosen, variants)


def tune_refit(candidates: Candidates, folds: Folds, options: RefitOptions) -> Tuned:
    """Choose as ``lightning refit`` does. The curve comes from other limits on the loss."""
    limits = sorted({*_REFIT_CURVE, options.max_cooccur_loss})
    names = {limit: f"max_cooccur_loss {limit}" for limit in limits}
    points = ["rewind alone"] * bool(options.rewind) + [*names.values()]
    pooled, chosen = {name: candidates.given.held.logits.clone() for name in points}, []
    for choosing, scored in folds:
        for limit, name in names.items():
            selection = candidates.select(replace(options, max_cooccur_loss=limit), choosing)
            pooled[name][scored] = selection.logits[scored]
            if limit == options.max_cooccur_loss:
                chosen.append(selection.describe())
                if options.rewind:
                    pooled["rewind alone"][scored] = selection.start.held.logits[scored]
    curve = {name: Scores.of(logits) for name, logits in pooled.items()}
    return Tuned(curve[names[options.max_cooccur_loss]], chosen, curve)


def _figures(scores: Scores, targets: Tensor, pairs: IndexPairs) -> list[float]:
    """Return exclusive and co-occur mAP, with 0 for one that these photos leave undefined."""
    exclusive = context_average_precision(scores.exclusive, targets, pairs).exclusive
    cooccur = context_average_precision(scores.cooccur, targets, pairs).cooccur
    return torch.stack([exclusive.nanmean(), cooccur.nanmean()]).nan_to_num().tolist()
