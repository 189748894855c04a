"""Assemble an audit's case from any network and loader."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_debias.bias.labels import checked
from lightning_debias.data.score_files import ScoreKind
from lightning_debias.errors import InputError
from lightning_debias.metrics.thresholds import Thresholds, checked_thresholds
from lightning_debias.network.access import BatchKey, pick, pick_targets
from lightning_debias.network.saliency import evidence_maps
from lightning_debias.report.pictures import as_picture
from lightning_debias.training.classifier import MultiLabelClassifier
from lightning_debias.workflows.auditing.case import Case, Scored, Viewer
from lightning_debias.workflows.networks import as_input

_NO_MAPS = "There are no maps, because the model gave no gradient:"


def assemble(
    models: list[nn.Module],
    loader: Iterable[Any],
    classes: list[str],
    keys: tuple[BatchKey, BatchKey],
    kind: ScoreKind,
    thresholds: Thresholds | None,
    feature_map: str | None,
) -> Case:
    """Score a loader in one pass. No image is kept: those that are shown are fetched again."""
    batches, fetch = _replayable(loader)
    labels, places, outputs = [], list[tuple[int, int]](), [list[Tensor]() for _ in models]
    for number, batch in enumerate(batches):
        labels.append(pick_targets(batch, keys[1], len(classes)).cpu())
        places += [(number, row) for row in range(len(labels[-1]))]
        for model, own in zip(models, outputs, strict=True):
            own.append(_logits(model, pick(batch, keys[0], "inputs"), kind))
    if not places:
        raise InputError("The loader gave no images.")
    results = [checked(torch.cat(own), torch.cat(labels)) for own in outputs]

    notes = [] if fetch else ["A stream's images cannot be fetched again, so none is shown."]

    def image(row: int) -> Any:
        batch, place = places[row]
        images = pick(fetch(batch), keys[0], "inputs") if fetch else None
        return images[place] if isinstance(images, Tensor) else None

    def photo(row: int) -> Image.Image | None:
        pixels = image(row)
        is_photo = isinstance(pixels, Tensor) and pixels.ndim == 3 and len(pixels) in (1, 3)
        return view(row) if is_photo else None

    def view(row: int) -> Image.Image:
        pixels = image(row).float().cpu()  # Its normalisation is unknown, so it is stretched.
        return as_picture((pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-9))

    def scored(model: nn.Module, logits: Tensor) -> Scored:
        def maps(rows: Sequence[int], name: str) -> dict[str, Tensor]:
            # The figures stand without maps, and a user's network can refuse them in many ways.
            try:
                images = as_input(torch.stack([image(row) for row in rows]), model)
                return evidence_maps(model, images, classes.index(name), feature_map)
            except (RuntimeError, IndexError, TypeError) as error:
                if not any(note.startswith(_NO_MAPS) for note in notes):
                    notes.append(f"{_NO_MAPS} {error}")
                return {}

        ours = model if isinstance(model, MultiLabelClassifier) else None
        cuts = checked_thresholds(thresholds, classes, ours.thresholds if ours else None)
        pairs = ours.pairs if ours else []
        return Scored(type(model).__name__, logits, cuts, pairs, Viewer(maps, view))

    return Case(
        classes=classes,
        targets=results[0][1].to(torch.int8),
        names=[f"batch {batch}, image {row}" for batch, row in places],
        models=[scored(model, logits) for model, (logits, _) in zip(models, results, strict=True)],
        photo=photo,
        source="a loader",
        notes=notes,
    )


def _replayable(loader: Any) -> tuple[Iterable[Any], Callable[[int], Any] | None]:
    """Return the batches, and the function that gives one again by its number."""
    if isinstance(loader, Sequence):
        return loader, loader.__getitem__
    indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    if not indexed or loader.batch_sampler is None:
        return loader, None
    order, last = list(loader.batch_sampler), dict[int, Any]()  # Fixed now, as it may shuffle.

    def fetch(number: int) -> Any:
        if number not in last:
            last.clear()
            last[number] = loader.collate_fn([loader.dataset[index] for index in order[number]])
        return last[number]

    fixed = DataLoader(
        loader.dataset,
        batch_sampler=order,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
    )
    return fixed, fetch


@torch.no_grad()
def _logits(model: nn.Module, images: Any, kind: ScoreKind) -> Tensor:
    output = model(as_input(images, model))
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    if not isinstance(output, Tensor):
        raise InputError(
            f"The model must return a tensor of scores, not a {type(output).__name__}."
        )
    output = output.cpu().double()
    if kind == "probabilities" and ((output < 0) | (output > 1)).any():
        raise InputError("score_kind is 'probabilities', but the model's scores leave 0 to 1.")
    return output if kind == "logits" else output.logit()
