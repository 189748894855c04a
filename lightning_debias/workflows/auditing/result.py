"""A finished audit, and its three files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_debias.files.writing import with_nulls, write_csv, write_text
from lightning_debias.report import audit_words as words
from lightning_debias.report.audit_words import Origin
from lightning_debias.report.pages import render
from lightning_debias.workflows.auditing.case import Case
from lightning_debias.workflows.auditing.exhibits import exhibits, map_shares
from lightning_debias.workflows.auditing.findings import findings
from lightning_debias.workflows.auditing.search import AuditOptions, select

FILES = ("report.html", "metrics.json", "pairs.csv")
_FIGURES = ("bias", "exclusive_AP", "cooccur_AP", "exclusive_AUROC", "cooccur_AUROC", "false_alarm")
_GROUPS = ("cooccur", "exclusive", "context_only", "neither")


@dataclass(frozen=True, repr=False)
class Audit:
    """What an audit found. Printing it gives the summary.

    Attributes:
        metrics: The contents of metrics.json. An undefined figure is None.
        exhibits: The report's pictures and plots.
        origin: The files that it was made from, for the command that it advises.
    """

    metrics: dict[str, Any]
    exhibits: dict[str, Any]
    origin: Origin

    @classmethod
    def of(cls, case: Case, options: AuditOptions, origin: Origin) -> "Audit":
        """Search, measure and draw."""
        selection = select(case, options)
        pairs, metrics = [*selection.chosen, *selection.others], findings(case, selection, options)
        for model, shares in zip(
            (metrics, metrics["after"]), map_shares(case, pairs), strict=False
        ):
            for pair, share in zip(model["pairs"], shares, strict=True):
                pair["map_share"] = share
        shown = exhibits(case, pairs, options.examples)  # First, as it may add a note.
        return cls(with_nulls(metrics), shown, origin)

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """The pairs that were given, or else those with a proven fault. Any method takes them."""
        return [(p["biased"], p["context"]) for p in self.metrics["pairs"] if p["chosen"]]

    def __repr__(self) -> str:
        """Return the summary."""
        return words.summary_text(self.metrics)

    def save(self, out: str | Path) -> Path:
        """Write report.html, metrics.json and pairs.csv into a folder, and return the first."""
        page, figures, pairs = (Path(out).expanduser() / name for name in FILES)
        rows = [
            [
                *(pair["biased"], pair["context"], " and ".join(pair["faults"]).replace("_", " ")),
                *("" if pair[name] is None else pair[name] for name in _FIGURES),
                *(pair["counts"][group] for group in _GROUPS),
            ]
            for pair in self.metrics["pairs"]
            if pair["chosen"]
        ]
        header = ["biased", "context", "fault", *_FIGURES, *(f"{g}_images" for g in _GROUPS)]
        shown = {"audit": self.metrics, "exhibits": self.exhibits, "words": words}
        steps = words.next_steps(self.metrics, self.origin, pairs)
        write_text(page, render("audit.html", steps=steps, **shown))
        write_text(figures, json.dumps(self.metrics, indent=2) + "\n")
        write_csv(pairs, [header, *rows])
        return page
