"""An audit's figures, as the plain values of metrics.json."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_debias.bias.faults import weigh_evidence
from lightning_debias.bias.groups import Groups
from lightning_debias.metrics import average_precision
from lightning_debias.metrics.resampling import Array, Contest, interval, mean_of, resample
from lightning_debias.workflows.auditing.case import Case, Scored
from lightning_debias.workflows.auditing.search import (
    FAULTS,
    LEAST_GAP,
    SIGNIFICANCE,
    AuditOptions,
    Selection,
    corrected,
    gap,
    measure,
)

FORMAT_VERSION = 1
FIXED_FALSE_ALARMS, FIXED_RECALL = 0.05, 0.8
_MEANS = {
    "exclusive_mAP": "exclusive_AP",
    "cooccur_mAP": "cooccur_AP",
    "false_alarm": "false_alarm",
    "false_alarm_neither": "false_alarm_neither",
    **{name: name for names in FAULTS.values() for name in names},
}

Series = dict[str, Array]


def findings(case: Case, selection: Selection, options: AuditOptions) -> dict[str, Any]:
    """Return the first model's figures, with the second's and the differences under "after"."""
    drawn = [_resampled(case, model, selection, options.resamples) for model in case.models]
    first, *rest = (
        _describe(case, model, selection, options, *own)
        for model, own in zip(case.models, drawn, strict=True)
    )
    for after in rest:
        (means, by_pair), (later_means, later_by_pair) = drawn
        after["differences"] = _differences(means, later_means)
        for pair, earlier, later in zip(after["pairs"], by_pair, later_by_pair, strict=True):
            pair["differences"] = _differences(earlier, later)
    return {
        "format_version": FORMAT_VERSION,
        **first,
        "after": rest[0] if rest else None,
        "source": case.source,
        "images": len(case.targets),
        "classes": case.classes,
        "searched": options.pairs is None,
        "tests": sum(selection.tests.values()),
        "is_cut": selection.is_cut,
        "min_images": options.min_images,
        "resamples": options.resamples,
        "unmatched": case.unmatched,
        "notes": case.notes,
        "opening": list(case.opening),
        "candidates": [asdict(candidate) for candidate in case.candidates],
    }


def _resampled(
    case: Case, model: Scored, selection: Selection, resamples: int
) -> tuple[Series, list[Series]]:
    """Return the means over the pairs, and each pair's figures."""
    measures = [measure(case, model, pair) for pair in (*selection.chosen, *selection.others)]
    by_pair = resample(measures, len(case.targets), resamples) if measures else []
    counted = by_pair[: len(selection.chosen) or None]
    means = {
        name: mean_of([own[key] for own in counted] or [np.full(resamples + 1, np.nan)])
        for name, key in _MEANS.items()
    }
    if len(case.models) > 1:  # It takes longer than all the rest, and matters in a comparison.
        columns = zip(model.logits.T.numpy(), _scored_targets(case).T.numpy(), strict=True)
        contests = [Contest(scores, labels == 1, labels == 0) for scores, labels in columns]
        means["mAP"] = mean_of([c["AP"] for c in resample(contests, len(case.targets), resamples)])
    return means, by_pair


def _describe(
    case: Case,
    model: Scored,
    selection: Selection,
    options: AuditOptions,
    means: Series,
    by_pair: list[Series],
) -> dict[str, Any]:
    pairs = [*selection.chosen, *selection.others]
    evidence = weigh_evidence(model.logits, case.targets, options.min_images, [b for b, _ in pairs])
    rows = []
    for row, ((b, c), series) in enumerate(zip(pairs, by_pair, strict=True)):
        groups, figures = Groups.of(case.targets[:, b], case.targets[:, c]), _figures(series)
        counts = {name: int(count) for name, count in groups.counts()._asdict().items()}
        p = {f: float(corrected(evidence[f].z_scores[row, c], selection.tests, f)) for f in FAULTS}
        faults = [f for f in FAULTS if p[f] <= SIGNIFICANCE and gap(figures, f) >= LEAST_GAP]
        rows.append(
            {
                "biased": case.classes[b],
                "context": case.classes[c],
                "chosen": row < len(selection.chosen),
                "faults": faults,
                "too_few": [name for name, count in counts.items() if count < options.min_images],
                "p_values": p,
                "counts": counts,
                "threshold": model.thresholds[b],
                **_at_fixed_rates(model.logits[:, b].double(), case.targets[:, b], groups),
                **figures,
            }
        )
    by_class = average_precision(model.logits, _scored_targets(case))
    return {
        "model": model.name,
        "mAP": float(by_class.nanmean()),
        **_figures(means),
        "pairs": rows,
        "AP": dict(zip(case.classes, by_class.tolist(), strict=True)),
    }


def _scored_targets(case: Case) -> Tensor:
    return case.targets.index_fill(1, torch.tensor(case.unscored, dtype=torch.long), -1)


def _figures(series: Series) -> dict[str, Any]:
    values = {name: float(own[0]) for name, own in series.items()}
    return values | {"intervals": {name: interval(own) for name, own in series.items()}}


def _differences(earlier: Series, later: Series) -> dict[str, Any]:
    return _figures({name: later[name] - earlier[name] for name in earlier})


def _at_fixed_rates(logits: Tensor, labels: Tensor, groups: Groups) -> dict[str, float]:
    """Return Eq. 1, and the rates by which the summary says what a fault costs."""

    def level(label: int, share: float) -> Tensor:
        ordered = logits[labels == label].sort(descending=True).values
        return ordered[int(share * len(ordered))] if len(ordered) else torch.tensor(torch.nan)

    found = (logits > level(0, FIXED_FALSE_ALARMS)).double()
    fires, probabilities = (logits >= level(1, FIXED_RECALL)).double(), logits.sigmoid()
    bias = probabilities[groups.cooccur].mean() / probabilities[groups.exclusive].mean()
    return {
        "bias": float(bias),
        "exclusive_recall_at_5": float(found[groups.exclusive].mean()),
        "cooccur_recall_at_5": float(found[groups.cooccur].mean()),
        "false_alarm_at_80": float(fires[groups.context_only].mean()),
        "false_alarm_neither_at_80": float(fires[groups.neither].mean()),
    }
