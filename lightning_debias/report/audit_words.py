"""An audit's summary, for someone who has read neither paper."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning_debias.errors import some
from lightning_debias.report.pages import percent

Figures = Mapping[str, Any]
Option = tuple[str, str]
_IN_A_TERMINAL = 8
_OVERLAY = "examples/methods/context_offset.yaml"
_TELLING = 0.03  # A smaller difference in a rate would hide the fault, so AUROC is quoted.


class Origin(NamedTuple):
    """The files of an audit, as far as it had any.

    Attributes:
        config: The config of the run that trained it.
        methods: The names of the callbacks that the run had.
        flags: The options that name the model and the images.
        can_refit: Whether it is a checkpoint with a linear head.
    """

    config: str | None = None
    methods: Collection[str] = ()
    flags: Sequence[Option] = ()
    can_refit: bool = False


def verdict(pair: Figures) -> str:
    """Name a pair's faults, or say why it has none."""
    if pair["faults"]:
        return " and ".join(pair["faults"]).replace("_", " ").capitalize()
    return "Too few images" if pair["too_few"] else "No fault shown"


def headline(metrics: Figures) -> str:
    """Say in a line whether the model has the problem."""
    count = len({pair["biased"] for pair in metrics["pairs"] if pair["faults"]})
    if count:
        many = f"{'At least ' * metrics['is_cut']}{count} "
        return many + f"{'class leans' if count == 1 else 'classes lean'} on context"
    unjudged = all(p is None for pair in metrics["pairs"] for p in pair["p_values"].values())
    if not metrics["tests"] or (unjudged and not metrics["searched"]):
        return "There are too few images to judge"
    if not metrics["searched"]:
        return "None of these pairs is shown to have a fault"
    return "No class is shown to lean on context"


def sentences(pair: Figures) -> list[str]:
    """Say what each of a pair's faults costs."""
    b, c = f"“{pair['biased']}”", f"“{pair['context']}”"
    lines = []
    if "misses" in pair["faults"]:
        within, without = pair["cooccur_recall_at_5"], pair["exclusive_recall_at_5"]
        cost = (
            f"Allowed 5% false alarms, the model finds {within:.0%} of them with {c}, but "
            f"{without:.0%} without."
            if within - without >= _TELLING
            else f"It is ranked above a photo that lacks it {pair['cooccur_AUROC']:.0%} of the "
            f"time with {c}, but {pair['exclusive_AUROC']:.0%} without."
        )
        lines.append(f"{b} is missed without {c}. {cost}")
    if "false_alarms" in pair["faults"]:
        beside, elsewhere = pair["false_alarm_at_80"], pair["false_alarm_neither_at_80"]
        cost = (
            f"Set to find 80% of them, the model wrongly reports one in {beside:.0%} of photos "
            f"with {c}, against {elsewhere:.0%} of others."
            if beside - elsewhere >= _TELLING
            else f"A photo with only {c} outscores a real one {1 - pair['context_only_AUROC']:.0%} "
            f"of the time, against {1 - pair['neither_AUROC']:.0%} for others."
        )
        lines.append(f"{b} is imagined beside {c}. {cost}")
    return lines


def threshold_notes(metrics: Figures) -> list[str]:
    """Name the classes that are ranked well, but lost out of context to their threshold."""
    return [
        f"“{pair['biased']}” is ranked well without “{pair['context']}”, but at its threshold only "
        f"{pair['exclusive_recall']:.0%} of those are reported, against "
        f"{pair['cooccur_recall']:.0%} with it. Tune the threshold; `lightning thresholds` can."
        for pair in metrics["pairs"]
        if "misses" not in pair["faults"]
        and pair["p_values"]["misses"] is not None
        and pair["p_values"]["misses"] <= 0.01
        and pair["cooccur_recall"] - pair["exclusive_recall"] >= 0.2
    ]


def comparison(metrics: Figures) -> list[str]:
    """Say how the second model differs from the first, and whether that may be chance."""
    subjects = {
        "exclusive_mAP": "Out of context, precision (exclusive mAP)",
        "cooccur_mAP": "In context, precision (co-occur mAP)",
        "false_alarm": "The rate of false alarms beside the context",
        "mAP": "Over all classes, mAP",
    }
    after, lines = metrics["after"], []
    for key, subject in subjects.items() if after else ():
        change, (low, high) = after["differences"][key], after["differences"]["intervals"][key]
        if change is not None and low is not None:
            lines.append(
                f"{subject} goes from {100 * metrics[key]:.1f} to {100 * after[key]:.1f}: "
                f"{100 * change:+.1f} points ({100 * low:+.1f} to {100 * high:+.1f})"
                + (", which may be chance." if low <= 0 <= high else ".")
            )
    return lines


def next_steps(metrics: Figures, origin: Origin, pairs_file: Path) -> list[tuple[str, str]]:
    """Return what to do about the faults: each step in words, and as a command or code."""
    if metrics["after"] or not any(pair["faults"] for pair in metrics["pairs"]):
        return []
    pairs = str(pairs_file)
    check = (
        "Look at each pair's photos below. If the worst mistakes are wrong labels, mend those "
        f"first. Delete from {pairs_file.name} any pair whose context you want the model to use."
    )
    steps, retrain = [(check, "")], "Train again with the context offset"
    if origin.can_refit:
        faults = [fault for pair in metrics["pairs"] for fault in pair["faults"]]
        goal = [("goal", "false_alarm")] if 2 * faults.count("misses") < len(faults) - 1 else []
        own = [(name, value) for name, value in origin.flags if name != "split"]
        quick = _command("refit", [*own, ("pairs", pairs), *goal, ("out", "NEW.ckpt")])
        words = "Refit the last layer, in one pass over the photos. With three, --rewind true"
        steps.append((f"{words} can gain more, but changes every class's scores:", quick))
        retrain = "Or, if that gains too little, train again with the context offset"
    retrain += (
        ". It aims at fewer false alarms and misses, but can cost much accuracy in context. "
        "If it does, lower its strength from 0.5, or keep fewer pairs"
    )
    if origin.config:
        overlay = [] if "ContextOffset" in origin.methods else [("config", _OVERLAY)]
        fit = _command("fit", [("config", origin.config), *overlay, ("pairs", pairs)])
        steps.append((f"{retrain}:", fit))
    else:
        code = (
            "from lightning_debias.callbacks import ContextOffset\n\n"
            f"offset = ContextOffset({pairs!r}, classes=CLASS_NAMES, classifier='net.fc')\n"
            "Trainer(callbacks=[offset]).fit(module, loader)"
        )
        steps.append((f"{retrain}. With Lightning, add a callback and name your last layer:", code))
    compare = f"audit(model, loader, CLASS_NAMES, after=new_model, pairs={pairs!r}, out='after')"
    if origin.flags:
        new = "NEW.csv" if "scores" in dict(origin.flags) else "NEW.ckpt"
        again = [("pairs", pairs), ("out", f"{pairs_file.parent}_after"), ("after", new)]
        compare = _command("audit", [*origin.flags, *again])
    return [*steps, ("See whether that was a good trade:", compare)]


def _command(name: str, options: list[Option]) -> str:
    """Return a command with each option and its value on a line."""
    lines = (shlex.join([f"--{option}", value]) for option, value in options)
    return f"lightning {name} " + " \\\n    ".join(lines)


def candidate_rows(metrics: Figures) -> list[list[str]]:
    """Return the table of candidates, headings first, or nothing if there were none."""
    candidates = metrics["candidates"]
    titles = list(dict.fromkeys(title for each in candidates for title in each["figures"]))
    rows = [
        [each["name"] + " (chosen)" * each["chosen"]]
        + [percent(each["figures"].get(title)) for title in titles]
        for each in candidates
    ]
    return rows and [["Candidate", *titles], *rows]


def summary_text(metrics: Figures) -> str:
    """Return the summary for a terminal."""
    faults = [line for pair in metrics["pairs"] for line in sentences(pair)]
    lines = [f"{headline(metrics)}, on {metrics['images']:,} photos.", *metrics["opening"]]
    rows = candidate_rows(metrics)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        lines.append("  ".join(["", name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
    lines += [f"- {line}" for line in faults[:_IN_A_TERMINAL]]
    if len(faults) > _IN_A_TERMINAL:
        lines.append(f"- And {len(faults) - _IN_A_TERMINAL} more.")
    lines += threshold_notes(metrics) + comparison(metrics)
    lines += [f"{kind}: {some(names)}." for kind, names in metrics["unmatched"].items()]
    return "\n".join([*metrics["notes"], *lines])
