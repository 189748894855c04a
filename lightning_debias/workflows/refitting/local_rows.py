"""Fit a local head's biased rows again, on stored patches, in every setting at once."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_debias.network.heads.local import LocalHead, pool_patches
from lightning_debias.workflows.patch_training import (
    Patches,
    Rows,
    epochs_for,
    score_rows,
    train_rows,
)
from lightning_debias.workflows.refitting.features import Features
from lightning_debias.workflows.refitting.rows import (
    SETTINGS,
    Trials,
    biased_columns,
    context_terms,
    mean_keeping_shift,
)

RATE = 0.002


def try_local_settings(
    head: LocalHead, seen: Features, held: Features, pairs: Sequence[tuple[int, int]]
) -> Trials:
    """Do what ``try_settings`` does for a linear layer, by a few epochs of Adam."""
    columns, count, device = biased_columns(pairs), len(SETTINGS), head.weight.device
    offsets, exclusive = context_terms(seen.targets, pairs)
    strengths, weights, anchors = torch.tensor(SETTINGS, device=device).T[..., None]

    def loss(batch: Tensor, maps: Tensor, change: Tensor) -> Tensor:
        labels, offset, is_exclusive = (
            part[batch, None].to(device) for part in (labels_of_columns, offsets, exclusive)
        )
        logits = pool_patches(maps.flatten(2), head.sharpness).view(len(batch), count, -1)
        entries = F.binary_cross_entropy_with_logits(
            logits + strengths * offset, labels.expand_as(logits), reduction="none"
        )
        ridge = (anchors * change.square().sum(dim=1).view(count, -1)).sum() / 2
        weighted = entries * weights.where(is_exclusive, 1) * (labels >= 0)
        return torch.add(weighted.sum(), ridge, alpha=len(batch))

    def logits_of(images: Features, rows: Rows) -> Tensor:
        found = score_rows(
            patches_of(images), torch.arange(len(images.targets)), rows, head.sharpness
        )
        return found.view(len(found), count, -1).transpose(0, 1)

    labels_of_columns, photos = seen.targets[:, columns].float(), torch.arange(len(seen.targets))
    start = Rows(*(part.detach().float()[columns * count] for part in (head.weight, head.bias)))
    rates, epochs = torch.full([len(start.bias)], RATE), (epochs_for(len(photos)) + 1) // 2
    rows = train_rows(patches_of(seen), photos, start, rates, loss, epochs)
    shifts = torch.stack(
        [mean_keeping_shift(x, seen.logits[:, columns]) for x in logits_of(seen, rows)]
    )
    moved = (rows.weight - start.weight).cpu().view(count, len(columns), -1)
    biases = (rows.bias - start.bias).cpu().view(count, -1) + shifts
    return Trials(columns, moved, biases, logits_of(held, rows) + shifts[:, None])


def patches_of(images: Features) -> Patches:
    """Return the reader of these images' stored patches."""

    def read(batches: Sequence[Tensor]) -> Iterator[Tensor]:
        assert images.patches is not None
        return (images.patches.read(images.values[batch]) for batch in batches)

    return read
