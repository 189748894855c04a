"""Assemble an audit's case from scores and labels that are in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_debias.bias.labels import checked, checked_classes, within
from lightning_debias.data.score_files import ScoreKind
from lightning_debias.errors import InputError
from lightning_debias.metrics.thresholds import Thresholds, checked_thresholds
from lightning_debias.workflows.auditing.case import Case, Scored


def assemble(
    arrays: Sequence[Any],
    labels: Any,
    classes: Sequence[str] | None,
    kind: ScoreKind,
    thresholds: Thresholds | None,
) -> Case:
    """Check the (N, M) scores of one model or two against their (N, M) labels."""
    given, targets = [_numbers(array, "model") for array in arrays], _numbers(labels, "labels")
    given = [checked(scores, targets)[0] for scores in given]
    if classes is None:
        raise InputError("The class names are needed: give classes=[...].")
    names, models, notes = checked_classes(classes), [], []
    if not len(targets) or len(names) != targets.shape[1]:
        raise InputError(
            f"The scores must be (images, {len(names)} classes), but are {tuple(targets.shape)}."
        )
    for name, scores in zip(("scores", "scores after"), given, strict=False):
        are_probabilities = within(scores[targets >= 0], 0, 1)
        if kind == "probabilities" and not are_probabilities:
            raise InputError(f"score_kind is 'probabilities', but the {name} leave 0 to 1.")
        if kind == "logits" and are_probabilities:  # As logits they would report every class.
            notes.append(f"The {name} all lie from 0 to 1, so they are taken for probabilities.")
        logits = scores.logit() if are_probabilities else scores
        models.append(Scored(name, logits, checked_thresholds(thresholds, names)))
    return Case(
        classes=names,
        targets=targets.to(torch.int8),
        names=[f"row {row}" for row in range(len(targets))],
        models=models,
        photo=lambda _: None,
        source="scores in memory",
        notes=notes,
    )


def _numbers(values: Any, what: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().double()
    try:
        return torch.from_numpy(np.array(values, np.float64, order="C"))
    except (TypeError, ValueError) as error:
        raise InputError(
            "audit takes an nn.Module and a loader, or arrays of scores and labels, but was given "
            f"a {type(values).__name__} as the {what}. For a saved model, use audit_files."
        ) from error
