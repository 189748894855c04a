"""Audit a model for contextual bias: a network and a loader, a checkpoint, or a file of scores."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_args

import torch
from torch import nn

from lightning_debias.checkpoints.checkpoint import Checkpoint
from lightning_debias.data import LabelTable, ReadOptions
from lightning_debias.data.notes import collecting
from lightning_debias.data.readers import LabelSource
from lightning_debias.data.readers.split_names import split_name
from lightning_debias.data.score_files import ScoreKind
from lightning_debias.errors import InputError, check_choice
from lightning_debias.metrics.thresholds import Thresholds
from lightning_debias.network.access import BatchKey
from lightning_debias.network.network import Network
from lightning_debias.report.audit_words import Origin
from lightning_debias.runtime.modes import left_as_found
from lightning_debias.workflows.auditing import from_files, from_modules
from lightning_debias.workflows.auditing.result import Audit, audit_outputs
from lightning_debias.workflows.auditing.search import AuditOptions
from lightning_debias.workflows.opening import data_of

__all__ = ["Audit", "AuditOptions", "audit", "audit_files"]


def audit(
    model: nn.Module,
    loader: Iterable[Any],
    classes: Sequence[str] | None = None,
    *,
    out: str | Path | None = None,
    after: nn.Module | None = None,
    inputs: BatchKey = 0,
    targets: BatchKey = 1,
    score_kind: ScoreKind = "logits",
    thresholds: Thresholds | None = None,
    feature_map: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Audit:
    """Find which classes of any network lean on which contexts.

    Args:
        model: Maps a batch of images to (B, M) scores, on the device where it is.
        loader: Batches of images that it did not train on, with (B, M) labels of 1, 0 or -1.
        classes: The M class names. By default, the model's classes attribute.
        out: A folder for report.html, metrics.json and pairs.csv.
        after: A second model to compare with the first.
        inputs: Where the images are in a batch.
        targets: Where the labels are.
        score_kind: What the model returns.
        thresholds: The probability from which a class is reported: one for all, a list, or some by
            name. By default 0.5, or a MultiLabelClassifier's own.
        feature_map: The layer for the activation maps. By default, the last that gives a map.
        overwrite: Replace files in out that an audit did not write.
        **options: Those of ``AuditOptions``.
    """
    settings = AuditOptions(**options)
    check_choice("score_kind", score_kind, get_args(ScoreKind))
    if out is not None:
        audit_outputs(out, overwrite, [options.get("pairs")])
    models = [model] if after is None else [model, after]
    names = Network.of(model, classes).classes
    networks = [Network.of(module, names, thresholds=thresholds) for module in models]
    networks = [replace(network, score_kind=score_kind) for network in networks]
    with left_as_found(*models):
        case = from_modules.assemble(networks, loader, (inputs, targets), feature_map)
        result = Audit.of(case, settings, Origin())
    if out is not None:
        result.save(out, overwrite)
    return result


def audit_files(
    out: str | Path,
    ckpt_path: str | Path | None = None,
    scores: str | Path | None = None,
    labels: str | Path | None = None,
    split: str | None = None,
    after: str | Path | None = None,
    score_kind: ScoreKind = "probabilities",
    thresholds: Thresholds | None = None,
    device: str | None = None,
    data: dict[str, Any] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Audit:
    """Audit a checkpoint on its data, or any model from a file of its scores.

    Args:
        out: The folder for report.html, metrics.json and pairs.csv.
        ckpt_path: One of our checkpoints.
        scores: Or a CSV file with a column of photo names and a column for each class.
        labels: The labels' folder or file. For a checkpoint, by default, its run's.
        split: The split to audit on. By default a checkpoint's validation images, or whichever
            photos a file scores.
        after: A second checkpoint or score file to compare with the first.
        score_kind: What a score file holds.
        thresholds: The probability from which a class is reported: one for all, a list, or some by
            name. By default 0.5, or a checkpoint's own.
        device: Such as "cpu" or "cuda:1". By default, the first GPU if there is one.
        data: Settings of the DataModule that differ from the checkpoint's.
        overwrite: Replace files in out that this command did not write.
        **options: Those of ``AuditOptions``.
    """
    settings, folder = AuditOptions(**options), Path(out).expanduser()
    check_choice("score_kind", score_kind, get_args(ScoreKind))
    if (ckpt_path is None) == (scores is None):
        raise InputError("Give --ckpt_path, or else --scores and --labels.")
    data = (data or {}) | ({"root": labels} if labels else {})
    files = [Path(file).expanduser() for file in (ckpt_path or scores, after) if file]
    audit_outputs(folder, overwrite, [*files, data.get("root"), options.get("pairs")])
    loading = {
        "batch_size": data.get("batch_size", 32),
        "num_workers": data.get("num_workers") or 0,
    }
    split = split and split_name(split)
    named = {"ckpt_path": ckpt_path, "scores": scores, "split": split}
    named |= {"score_kind": score_kind} if score_kind == "logits" else {}
    named |= {"labels" if scores and k == "root" else f"data.{k}": v for k, v in data.items()}
    origin = Origin(flags=[(k, str(v)) for k, v in named.items() if v is not None])
    with collecting() as notes:
        if ckpt_path:
            checkpoint = Checkpoint.read(ckpt_path)
            source, split, table = _labels_of_run(checkpoint, data, split)
            if (config := files[0].parent.parent / "config.yaml").is_file():
                origin = origin._replace(config=str(config), methods=list(checkpoint.callbacks))
            del checkpoint
        else:
            source, table = _labels(data, split)
        read = [
            from_files.from_checkpoint(file, table, device, **loading)
            if file.suffix in (".ckpt", ".pt", ".pth") or (ckpt_path and file == files[0])
            else from_files.from_score_file(file, table, score_kind)
            for file in files
        ]
        network = read[0].network
        origin = origin._replace(can_refit=bool(network and not network.refit_obstacle()))
        case = from_files.assemble(source, split, table, read, thresholds)
        del read
        result = Audit.of(replace(case, notes=list(notes)), settings, origin)
    result.save(folder, overwrite)
    return result


def _labels(data: dict[str, Any], split: str | None) -> tuple[LabelSource, LabelTable]:
    if "root" not in data:
        raise InputError("--scores needs --labels: the labels' folder or file.")
    reading = {field.name: data[field.name] for field in fields(ReadOptions) if field.name in data}
    source = LabelSource(data["root"], ReadOptions(**reading))
    return source, source.read(split) if split else source.read_all()


def _labels_of_run(
    checkpoint: Checkpoint, data: dict[str, Any], split: str | None
) -> tuple[LabelSource, str, LabelTable]:
    module = data_of(checkpoint, {**data, **({"test_split": split} if split else {})})
    source = module.source
    assert isinstance(source, LabelSource)
    role = "test" if split or source.splits == ["test"] else "val"
    module.setup("test" if role == "test" else "validate")
    # The run's classes decide what it held out, but the others can still be contexts.
    table, paths = source.read(split := module.split_of(role)), set(module.table(role).paths)
    return source, split, table.select(torch.tensor([path in paths for path in table.paths]))
