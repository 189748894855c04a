"""What an audit shows: the worst photos, their maps, the scores' spread and the co-occurrences."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_debias.bias.faults import context_shares
from lightning_debias.bias.groups import Groups
from lightning_debias.report.pictures import overlay, thumbnail
from lightning_debias.runtime.progress import tracked
from lightning_debias.workflows.auditing.case import Case, Outlines, Viewer
from lightning_debias.workflows.auditing.search import IndexPair

_BINS, _REACH = 28, 7.0  # In logits, so that probabilities near 0 and 1 are spread out.
_HEAT_MAP_CLASSES, _OUTLINED_PHOTOS, _MAPS_AT_ONCE = 20, 50, 4


def exhibits(case: Case, pairs: list[IndexPair], examples: int) -> dict[str, Any]:
    """Return the pictures and plots of the report, as plain values."""
    slow = any(model.viewer for model in case.models) and len(pairs) > 5
    work = tracked(pairs, len(pairs), "Drawing the examples", slow)
    return {"heat_map": _heat_map(case, pairs), "pairs": [_pair(case, p, examples) for p in work]}


def map_shares(case: Case, pairs: list[IndexPair]) -> Iterator[list[dict[str, float] | None]]:
    """Yield for each model, pair by pair, how its maps fall on the class and on its context."""
    photos = [_groups(case, pair).cooccur.nonzero().flatten() for pair in pairs]
    rows = [own[:: len(own) // _OUTLINED_PHOTOS + 1].tolist() for own in photos]
    viewers = [model.viewer for model in case.models]
    wanted = case.outlines if any(viewers) and any(rows) else None
    outlines = wanted([row for own in rows for row in own]) if wanted else None
    for viewer in viewers:
        yield [
            _shares(viewer, outlines, own, case.classes[b], case.classes[c])
            if viewer and outlines
            else None
            for own, (b, c) in zip(rows, pairs, strict=True)
        ]


def _groups(case: Case, pair: IndexPair) -> Groups:
    return Groups.of(case.targets[:, pair[0]], case.targets[:, pair[1]])


def _pair(case: Case, pair: IndexPair, examples: int) -> dict[str, Any]:
    groups, column = _groups(case, pair), pair[0]
    order = case.models[0].logits[:, column].argsort(stable=True)
    worst = {
        "misses": order[groups.exclusive[order]][:examples],
        "false_alarms": order[groups.context_only[order]].flip(0)[:examples],
    }
    spreads = [_spread(m.logits[:, column], groups, m.thresholds[column]) for m in case.models]
    cards = {
        fault: [_card(case, row, column) for row in rows.tolist()] for fault, rows in worst.items()
    }
    return {"spreads": spreads, **cards}


def _card(case: Case, row: int, column: int) -> dict[str, Any]:
    photo = case.photo(row)
    pictures = [("Photo", thumbnail(photo))] if photo else []
    for model, suffix in zip(case.models, ("", ", after"), strict=False):
        if model.viewer and photo:
            maps, view = model.viewer.maps([row], case.classes[column]), model.viewer.view(row)
            pictures += [(title + suffix, overlay(view, own[0])) for title, own in maps.items()]
    probabilities = [float(model.logits[row, column].sigmoid()) for model in case.models]
    return {"name": case.names[row], "probabilities": probabilities, "pictures": pictures}


def _spread(logits: Tensor, groups: Groups, threshold: float) -> dict[str, Any]:
    """Return each group's histogram, and where the threshold lies from 0 to 1 along it."""
    values = logits.double().clamp(-_REACH, _REACH)
    bins = {
        name: np.histogram(values[group].numpy(), _BINS, (-_REACH, _REACH))[0].tolist()
        for name, group in groups._asdict().items()
    }
    marks = torch.tensor([threshold, 0.01, 0.1, 0.5, 0.9, 0.99])
    mark, *places = ((marks.logit().clamp(-_REACH, _REACH) + _REACH) / (2 * _REACH)).tolist()
    return {
        "bins": bins,
        "threshold": mark,
        "ticks": list(zip(marks[1:].tolist(), places, strict=True)),
    }


def _heat_map(case: Case, pairs: list[IndexPair]) -> dict[str, Any]:
    common = (case.targets == 1).sum(dim=0).argsort(descending=True, stable=True).tolist()
    rows, columns = (
        list(dict.fromkeys([*(pair[side] for pair in pairs), *common]))[:_HEAT_MAP_CLASSES]
        for side in (0, 1)
    )
    return {
        "rows": [case.classes[row] for row in rows],
        "columns": [case.classes[column] for column in columns],
        "shares": context_shares(case.targets)[rows][:, columns].tolist(),
    }


def _shares(
    viewer: Viewer, outlines: Outlines, rows: Sequence[int], biased: str, context: str
) -> dict[str, float] | None:
    """Return the mean share of the map's positive part, and of the area, in each region."""
    results = []
    for start in range(0, len(rows), _MAPS_AT_ONCE):
        batch = rows[start : start + _MAPS_AT_ONCE]
        masks = {row: own for row in batch if (own := outlines(row, biased, context))}
        maps = viewer.maps(list(masks), biased) if masks else {}
        if not (maps and viewer.frame):
            continue
        for picture, heat in zip(masks.values(), next(iter(maps.values())), strict=True):
            own, other, _ = viewer.frame(picture)
            regions = torch.stack([own, other * (1 - own)])  # What both cover is the class's.
            heat = F.interpolate(heat.relu()[None, None], own.shape, mode="bilinear")[0]
            if heat.sum() > 0:
                on = (heat * regions).sum(dim=(1, 2)) / heat.sum()
                results.append(torch.cat([on, regions.mean(dim=(1, 2))]))
    if not results:
        return None
    names = ("on_class", "on_context", "class_area", "context_area")
    means = torch.stack(results).mean(dim=0).tolist()
    return dict(zip(names, means, strict=True)) | {"images": len(results)}
