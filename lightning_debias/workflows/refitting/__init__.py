"""Debias a trained model's last layer from one pass over its data."""

from collections.abc import Iterable, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_debias.bias.pairs import PairSource, index_pairs, named_pairs
from lightning_debias.callbacks import access
from lightning_debias.data.holdout import hold_out
from lightning_debias.errors import InputError, some
from lightning_debias.hardware import choose_device
from lightning_debias.labels import checked
from lightning_debias.metrics.thresholds import Thresholds, checked_thresholds
from lightning_debias.models.checkpoint import (
    Record,
    check_new_file,
    data_settings,
    read_checkpoint,
    write_checkpoint,
)
from lightning_debias.models.classifier import MultiLabelClassifier
from lightning_debias.models.loading import load_model
from lightning_debias.progress import tracked
from lightning_debias.workflows.auditing.case import Case, Scored
from lightning_debias.workflows.auditing.search import AuditOptions, select
from lightning_debias.workflows.networks import as_input, class_names, left_as_found
from lightning_debias.workflows.refitting.choice import SETTINGS, RefitOptions, choose
from lightning_debias.workflows.refitting.result import Refit, precision_and_recall
from lightning_debias.workflows.refitting.rows import Features, biased_columns, fit_changes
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
    with left_as_found([model]):
        seen = _features(model, name, layer, loader, (inputs, targets))
        if held_out is None:
            half = torch.from_numpy(hold_out(seen.targets.numpy(), None, 0.5, seed=0))
            seen, held = seen.select(~half), seen.select(half)
        else:
            held = _features(model, name, layer, held_out, (inputs, targets))
    if pairs is None:
        scored = Scored("", held.logits, cuts)
        case = Case(names, held.targets, [], [scored], lambda _: None, "", seen.targets)
        index = select(case, AuditOptions()).chosen
    named = [(names[biased], names[context]) for biased, context in index]
    if not index:
        return Refit([], None, len(held.targets), {}, {}, {})

    changes, columns = fit_changes(seen, index, SETTINGS), biased_columns(index)
    place, logits, before, after = choose(held, index, changes, cuts, aim)
    if place is not None:
        with torch.no_grad():
            layer.weight[columns] += changes[0][place].to(layer.weight)
            layer.bias[columns] += changes[1][place].to(layer.bias)
    rates = {
        names[b]: (
            precision_and_recall(held.logits[:, b], held.targets[:, b], cuts[b]),
            precision_and_recall(logits[:, b], held.targets[:, b], cuts[b]),
        )
        for b in columns
    }
    setting = None if place is None else SETTINGS[place]
    return Refit(named, setting, len(held.targets), before, after, rates)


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
    module = data_of(checkpoint, {"skew": data_settings(checkpoint).get("skew"), **(data or {})})
    module.setup("fit")
    train, val = (module.table_dataloader(module.table(role)) for role in ("train", "val"))
    pairs = pairs or model.pairs or None
    result = refit(model, train, pairs=pairs, held_out=val, thresholds=thresholds, **options)
    if result.setting is not None:
        head = {f"head.{name}": value.cpu() for name, value in model.head.state_dict().items()}
        for key in checkpoint.keys() & {"state_dict", "current_model_state"}:
            checkpoint[key] |= head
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


@torch.no_grad()
def _features(
    model: nn.Module,
    name: str,
    layer: nn.Linear,
    loader: Iterable[Any],
    keys: tuple[access.BatchKey, access.BatchKey],
) -> Features:
    parts, total = [], len(loader) if isinstance(loader, Sized) else 0
    for batch in tracked(loader, total, "Reading the features", slow=total > 10):
        labels = access.pick_targets(batch, keys[1], layer.out_features)
        with access.watch_calls(layer, copy_output=True) as calls:
            model(as_input(access.pick(batch, keys[0], "inputs"), model))
        logits, labels = checked(access.logits_of(calls, labels, name, "the model"), labels)
        values = (*calls[0].args, *calls[0].kwargs.values())[0]
        # Copies, because a view such as a class token would keep its whole map alive.
        parts.append([own.to("cpu", torch.float32, copy=True) for own in (values, logits, labels)])
    if not parts:
        raise InputError("The loader gave no images.")
    values, logits, labels = map(torch.cat, zip(*parts, strict=True))
    return Features(values, logits, labels.to(torch.int8))
