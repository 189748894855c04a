"""Which method to use, in one sentence."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_debias.report.comparison_table import PLAIN
from lightning_debias.workflows.comparing.summary import Seeds, differences

_CHANCE = 0.05


def recommend(rows: Mapping[str, Seeds], max_loss: float) -> dict[str, Any]:
    """Return the advised row's name, or None, and the sentence.

    It is the row with the largest proven gain in exclusive mAP among those that lose at most
    ``max_loss`` of the other two figures. Without pairs, it is that with the largest in mAP.
    """
    gaps = {name: differences(own, rows.get(PLAIN, {})) for name, own in rows.items()}
    gaps = {name: own for name, own in gaps.items() if own and name != PLAIN}
    if not gaps:
        return _advice(None, f"No advice yet: {PLAIN} and another method must finish one seed.")
    first = next(iter(gaps.values()))
    goal = (
        "mAP"
        if math.isnan(first.get("exclusive_mAP", {}).get("mean", math.nan))
        else "exclusive_mAP"
    )
    title = "mAP" if goal == "mAP" else "exclusive mAP"
    # Of many methods, one would otherwise look better by chance.
    proven = {name: own for name, own in gaps.items() if own[goal]["p"] < _CHANCE / len(gaps)}
    gains = {name: own[goal]["mean"] for name, own in proven.items() if own[goal]["mean"] > 0}
    if not gains:
        if proven:
            return _advice(PLAIN, f"Keep {PLAIN}: no method is shown to beat its {title}.")
        return _advice(None, f"These data cannot tell the methods apart on {title}.")

    costs = {name: np.nanmin([own["mean"] for own in gaps[name].values()]) for name in gains}
    affordable = [name for name in gains if not costs[name] < -max_loss]
    best = (
        max(affordable, key=gains.__getitem__) if affordable else max(costs, key=costs.__getitem__)
    )
    low, high = (100 * end for end in gaps[best][goal]["interval"])
    gain = f"gains {100 * gains[best]:.1f} points of {title} (95% interval {low:.1f} to {high:.1f})"
    changes = [
        f"{100 * own['mean']:+.1f} in {words}"
        for name, words in (("cooccur_mAP", "co-occur mAP"), ("mAP", "mAP"))
        if goal != "mAP" and not math.isnan((own := gaps[best][name])["mean"])
    ]
    gain += f", with {' and '.join(changes)}" if changes else ""
    if not affordable:
        limit = f"No method gains within the allowed loss of {100 * max_loss:.1f}"
        return _advice(None, f"{limit}; the nearest is {best}, which {gain}.")
    rivals = [name for name in affordable if name != best]
    level = [
        n for n in rivals if differences(rows[best], rows[n]).get(goal, {"p": 1})["p"] >= _CHANCE
    ]
    tie = f", though these data cannot tell it from {' or '.join(level)}" if level else ""
    return _advice(best, f"Use {best}: it {gain}{tie}.")


def _advice(method: str | None, sentence: str) -> dict[str, Any]:
    return {"method": method, "sentence": sentence}
