"""Assemble an audit's case from saved models or score files, and labels."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from lightning_debias.data import LabelTable
from lightning_debias.data.photos.decoding import UnreadablePhotoError, load_photo
from lightning_debias.data.readers import LabelSource
from lightning_debias.data.readers.base import collector_paused
from lightning_debias.data.readers.coco_json import parse_coco
from lightning_debias.data.regions import Regions
from lightning_debias.data.score_files import ScoreKind, match_photos, read_scores
from lightning_debias.errors import InputError, some
from lightning_debias.metrics.thresholds import DEFAULT_THRESHOLD, Thresholds, checked_thresholds
from lightning_debias.network.network import Network, softmax_log_odds
from lightning_debias.report.pictures import as_picture
from lightning_debias.runtime.notes import announce, collecting
from lightning_debias.workflows.auditing.case import Case, Outlines, Scored, Viewer
from lightning_debias.workflows.opening import SavedModel


@dataclass(frozen=True)
class Scores:
    """A model's or a file's scores, before they are cut to what all models share.

    Attributes:
        file: Where they are from.
        rows: The row of ``logits`` for each row of the labels that has one.
        classes: The columns of ``logits``.
        logits: The scores.
        strangers: Its photos and classes that have no labels.
        network: The model itself, if it is at hand.
        trained_on: The photos that the checkpoint's run trained on, if they can be told.
    """

    file: Path
    rows: dict[int, int]
    classes: list[str]
    logits: Tensor
    strangers: tuple[list[str], list[str]]
    network: Network | None = None
    trained_on: frozenset[Path] = frozenset()


def from_score_file(
    file: Path, table: LabelTable, kind: ScoreKind, has_softmax: bool = False
) -> Scores:
    """Join a file's scores to the labels."""
    read = read_scores(file, table.classes, kind)
    if has_softmax and kind == "logits":
        read = read._replace(logits=softmax_log_odds(read.logits))
    rows = match_photos(read.names, table.paths, file)
    used = set(rows.values())
    photos = [name for row, name in enumerate(read.names) if row not in used]
    return Scores(file, rows, read.classes, read.logits, (photos, read.other_columns))


def from_model(file: Path, saved: SavedModel, table: LabelTable, **loading: Any) -> Scores:
    """Score the labels' photos."""
    network, trained_on = saved.network, frozenset[Path]()
    strangers = [name for name in network.classes if name not in table.classes]
    if strangers == network.classes:
        raise InputError(
            f"{network.name} ({some(strangers, 3)}) and the labels ({some(table.classes, 3)}) have "
            "no classes in common. Say which is which with --class_map."
        )
    logits = network.logits(network.loader(table, **loading))
    with suppress(InputError), collecting():  # Only our checkpoints say where their data is.
        trained_on = frozenset(saved.data({"skip_unreadable": False}).table("train").paths)
    rows = {row: row for row in range(len(table))}
    return Scores(file, rows, network.classes, logits, ([], strangers), network, trained_on)


@collector_paused()
def assemble(
    source: LabelSource,
    split: str | None,
    table: LabelTable,
    scores: list[Scores],
    thresholds: Thresholds | None,
) -> Case:
    """Keep the photos that the labels and all the scores have, and list what does not match.

    Args:
        source: The data set.
        split: The split that ``table`` is from, or None if it is all.
        table: The labels.
        scores: Of the model, and of its successor if there is one.
        thresholds: In place of the checkpoints'.
    """
    rows = [row for row in range(len(table)) if all(row in read.rows for read in scores)]
    classes = [name for name in table.classes if all(name in read.classes for read in scores)]
    if not rows or not classes:
        raise InputError("The labels and the scores have no photos, or no classes, in common.")
    kept = table.select(torch.tensor(rows))
    paths = set(kept.paths)
    if split is None:  # Other splits' photos are then no surprise.
        holders = [name for name in source.splits if paths <= set(source.read(name).paths)]
        split = min(holders, key=lambda name: len(source.read(name)), default=None)
    expected = (
        source.read(split).paths if split and len(table) > len(source.read(split)) else table.paths
    )
    unmatched = {
        "Labelled photos with no scores": [_name(p, source) for p in expected if p not in paths],
        "Scored photos with no labels": [name for read in scores for name in read.strangers[0]],
        "Labelled classes with no scores": [name for name in table.classes if name not in classes],
        "Scored classes with no labels": [name for read in scores for name in read.strangers[1]],
    }
    train = None
    if "train" in source.splits:
        with suppress(InputError):  # An audit does not need the training labels.
            train = source.read("train").with_classes(table.classes)
    if train and len(source.splits) > 1 and not scores[0].trained_on and paths & set(train.paths):
        announce("Some photos are from the train split. A model's faults are smaller on those.")
    for read in scores:
        if seen := len(paths & read.trained_on):
            announce(f"{read.file} trained on {seen:,} of these photos, which hides its faults.")

    def photo(row: int) -> Image.Image | None:
        with suppress(UnreadablePhotoError):
            return load_photo(kept.paths[row])
        return None

    has_outlines = split is not None and split in source.coco_files
    has_softmax = any(read.network and read.network.task == "multiclass" for read in scores)
    case = Case(
        classes=table.classes,
        unscored=[column for column, name in enumerate(table.classes) if name not in classes],
        targets=kept.targets,
        names=[_name(path, source) for path in kept.paths],
        models=[_scored(read, rows, kept, thresholds) for read in scores],
        photo=photo,
        table=kept,
        source=f"{source.path.name} ({split})" if split else source.path.name,
        train_targets=train.targets if train else None,
        outlines=partial(_outlines, source, str(split), kept.paths) if has_outlines else None,
        unmatched={kind: list(dict.fromkeys(names)) for kind, names in unmatched.items() if names},
        units=kept.units,
        task="multiclass" if has_softmax or source.single_label else "multilabel",
    )
    return case.with_contexts(kept.context_names, kept.contexts, train.contexts if train else None)


def _name(path: Path, source: LabelSource) -> str:
    root = source.path.parts[: -1 if source.path.suffix else None]
    return "/".join(path.parts[len(root) :]) if path.parts[: len(root)] == root else path.name


def _scored(read: Scores, rows: list[int], table: LabelTable, given: Thresholds | None) -> Scored:
    place, model = {name: column for column, name in enumerate(read.classes)}, read.network
    columns = [place.get(name, -1) for name in table.classes]  # The padding is for the unscored.
    logits = F.pad(read.logits[[read.rows[row] for row in rows]], (0, 1))[:, columns]
    stated = checked_thresholds(given, read.classes, model.thresholds if model else None)
    thresholds = [[*stated, DEFAULT_THRESHOLD][column] for column in columns]
    if model is None or model.preprocessing is None:
        return Scored(read.file.name, logits, thresholds)
    prepare, frame = model.prepare, model.frame

    def maps(rows: Sequence[int], name: str) -> dict[str, Tensor]:
        images = torch.stack([prepare(load_photo(table.paths[row])) for row in rows])
        return model.maps(images, name)

    viewer = Viewer(maps, lambda row: as_picture(frame(load_photo(table.paths[row]))), frame)
    return Scored(read.file.name, logits, thresholds, model.pairs, viewer)


def _outlines(source: LabelSource, split: str, paths: list[Path], rows: Sequence[int]) -> Outlines:
    files = source.coco_files[split]
    ids = dict(zip(source.read(split).paths, parse_coco(files[0]).ids, strict=True))
    regions = Regions(files, {paths[row]: ids[paths[row]] for row in rows})

    def outlines(row: int, *names: str) -> Image.Image | None:
        size = load_photo(paths[row]).size
        inside, other = (regions.mask(paths[row], name, size) for name in names)
        if inside is None or other is None:
            return None
        return Image.fromarray(np.stack([inside, other, inside * 0], axis=2) * np.uint8(255))

    return outlines
