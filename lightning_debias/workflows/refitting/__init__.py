"""Debias a trained model's last layer from one pass over its data."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_debias.bias.pairs import PairSource, index_pairs, named_pairs
from lightning_debias.checkpoints.checkpoint import (
    Record,
    check_new_file,
    read_checkpoint,
    write_checkpoint,
)
from lightning_debias.data.holdout import hold_out
from lightning_debias.errors import InputError, some
from lightning_debias.metrics.thresholds import Thresholds, checked_thresholds
from lightning_debias.network import access
from lightning_debias.runtime.hardware import choose_device
from lightning_debias.training.classifier import MultiLabelClassifier
from lightning_debias.training.loading import load_model
from lightning_debias.workflows.auditing.case import Case, Scored
from lightning_debias.workflows.auditing.search import AuditOptions, select
from lightning_debias.workflows.networks import class_names, left_as_found
from lightning_debias.workflows.refitting.choice import SETTINGS, RefitOptions, choose, is_harmless
from lightning_debias.workflows.refitting.features import Features, read_features
from lightning_debias.workflows.refitting.result import Refit, Rewind, precision_and_recall
from lightning_debias.workflows.refitting.rewinding import (
    Start,
    Weights,
    best_start,
    blend,
    origin_of,
    rewound_starts,
)
from lightning_debias.workflows.refitting.rows import biased_columns, fit_changes
from lightning_debias.workflows.saved_data import data_of

__all__ = ["Refit", "RefitOptions", "refit", "refit_checkpoint"]


def refit(
    model: nn.Module,
    loader: Iterable[Any],
    classes: Sequence[str] | None = None,
    classifier: str | None = None,
    pairs: PairSource | None = None,
    *,
    held_out: Iterable[Any] | None = None,
    origin: Weights | None = None,
    thresholds: Thresholds | None = None,
    inputs: access.BatchKey = 0,
    targets: access.BatchKey = 1,
    **options: Any,
) -> Refit:
    """Refit the biased classes' rows of any network's linear classifier, in place.

    Args:
        model: Takes a batch of images, on the device where it is.
        loader: The images to fit on, unaugmented, with (B, M) labels of 1, 0 or -1.
        classes: The M class names. By default, the model's classes attribute.
        classifier: The name of the ``nn.Linear`` that gives the logits. Not needed for ours.
        pairs: (biased, context) names, a CSV file or a preset. By default, those that an audit of
            the held-out images finds.
        held_out: Images that the model did not train on, which choose the strength. By default
            half of ``loader``'s, which the model then should not have trained on either.
        origin: The weights that your own module started from, as a part of its ``state_dict``.
            Giving them turns ``rewind`` on.
        thresholds: The probability from which a class is reported: one for all, a list, or some by
            name. By default 0.5, or a MultiLabelClassifier's own.
        inputs: Where the images are in a batch.
        targets: Where the labels are.
        **options: Those of ``RefitOptions``.
    """
    aim, names = RefitOptions(**options), class_names(model, classes)
    ours = model if isinstance(model, MultiLabelClassifier) else None
    cuts = checked_thresholds(thresholds, names, ours.thresholds if ours else None)
    name, layer = _classifier(model, classifier or ("head" if ours else None), len(names))
    index = [] if pairs is None else index_pairs(named_pairs(pairs), names)
    origin = origin_of(model, name, aim.rewind, origin)
    if origin and (
        held_out is None or any(isinstance(own, Iterator) for own in (loader, held_out))
    ):
        raise InputError("rewind passes over the images again, so it needs loaders, and held_out=.")

    def read() -> tuple[Features, Features]:
        with left_as_found([model]):
            seen = read_features(model, name, layer, loader, (inputs, targets))
            if held_out is not None:
                return seen, read_features(model, name, layer, held_out, (inputs, targets))
        half = torch.from_numpy(hold_out(seen.targets.numpy(), None, 0.5, seed=0))
        return seen.select(~half), seen.select(half)

    start = given = Start(*read())
    if pairs is None:
        scored = Scored("", given.held.logits, cuts)
        case = Case(names, given.held.targets, [], [scored], lambda _: None, "", given.seen.targets)
        index = select(case, AuditOptions()).chosen
    if origin is not None:
        allows = partial(is_harmless, given.held, index, cuts, aim)
        start = best_start(given, rewound_starts(model, origin, given, read), allows)
    rewind = None if start.share is None else Rewind(start.share, given.score(), start.score())
    if origin is not None and rewind and start.classifier:
        blend(model, origin, rewind.share)
        layer.weight.data.copy_(start.classifier[0])
        layer.bias.data.copy_(start.classifier[1])
    if not index:
        return Refit([], None, len(given.held.targets), {}, {}, {}, rewind)

    held, earlier = start.held, given.held.logits
    changes, columns = fit_changes(start.seen, index, SETTINGS), biased_columns(index)
    place, logits, before, after = choose(held, index, changes, cuts, aim, earlier)
    if place is not None:
        with torch.no_grad():
            layer.weight[columns] += changes[0][place].to(layer.weight)
            layer.bias[columns] += changes[1][place].to(layer.bias)
    rates = {
        names[b]: (
            precision_and_recall(earlier[:, b], held.targets[:, b], cuts[b]),
            precision_and_recall(logits[:, b], held.targets[:, b], cuts[b]),
        )
        for b in columns
    }
    named = [(names[biased], names[context]) for biased, context in index]
    setting = None if place is None else SETTINGS[place]
    return Refit(named, setting, len(held.targets), before, after, rates, rewind)


def refit_checkpoint(
    ckpt_path: str | Path,
    out: str | Path,
    pairs: PairSource | None = None,
    thresholds: Thresholds | None = None,
    device: str | None = None,
    data: dict[str, Any] | None = None,
    **options: Any,
) -> Refit:
    """Copy a checkpoint with its last layer refitted on its training and validation images.

    Args:
        ckpt_path: A checkpoint with a linear head.
        out: The new checkpoint. If nothing helps, it is an unchanged copy.
        pairs: (biased, context) names, a CSV file or a preset. By default the checkpoint's, or else
            those that an audit of the validation images finds.
        thresholds: At which to count precision, recall and false alarms. By default, the
            checkpoint's.
        device: Such as "cpu" or "cuda:1". By default, the first GPU if there is one.
        data: Settings of the DataModule that differ from the checkpoint's.
        **options: Those of ``RefitOptions``.
    """
    checkpoint, out = read_checkpoint(ckpt_path), check_new_file(out)
    model = load_model(ckpt_path).to(choose_device(device))
    module = data_of(checkpoint, data or {}, skewed=True)
    module.setup("fit")
    train, val = (module.table_dataloader(module.table(role)) for role in ("train", "val"))
    pairs = pairs or model.pairs or None
    result = refit(model, train, pairs=pairs, held_out=val, thresholds=thresholds, **options)
    if result.changed:
        state = {name: value.cpu() for name, value in model.state_dict().items()}
        new = {k: v for k, v in state.items() if result.rewind or k.startswith("head.")}
        for key in checkpoint.keys() & {"state_dict", "current_model_state"}:
            checkpoint[key] |= new
        replace(Record.of(checkpoint), pairs=result.pairs, scores={}).add_to(checkpoint)
    write_checkpoint(checkpoint, out)
    return result


def _classifier(model: nn.Module, name: str | None, classes: int) -> tuple[str, nn.Linear]:
    likely = access.likely_classifiers(model, classes)
    if name is None:
        raise InputError(
            f"refit needs the last layer's name, as classifier=. Likely: {some(likely)}."
        )
    layer = access.find_layer(model, name, likely)
    if not isinstance(layer, nn.Linear) or layer.bias is None:
        raise InputError(
            f"refit needs an nn.Linear with a bias, but {name!r} is {type(layer).__name__}"
            f"{' without one' * isinstance(layer, nn.Linear)}. Train it with ContextOffset instead."
        )
    return name, layer
