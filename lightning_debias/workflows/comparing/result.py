"""A comparison as far as it has come, and its files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_debias.bias.groups import pair_groups
from lightning_debias.bias.pairs import index_pairs
from lightning_debias.errors import some
from lightning_debias.files.writing import with_nulls, write_csv, write_text
from lightning_debias.report import comparison_table as table
from lightning_debias.report.pages import render
from lightning_debias.workflows.comparing.advice import recommend
from lightning_debias.workflows.comparing.entries import RESAMPLES, Entries
from lightning_debias.workflows.comparing.runs import Runs
from lightning_debias.workflows.comparing.setting import Setting
from lightning_debias.workflows.comparing.summary import summarise_row

FORMAT_VERSION = 1


@dataclass(frozen=True, repr=False)
class Comparison:
    """Printing it gives the table and the advice.

    Attributes:
        results: The contents of results.json. An undefined figure is None.
    """

    results: dict[str, Any]

    @classmethod
    def of(cls, setting: Setting, runs: Runs, entries: Entries) -> "Comparison":
        """Gather what any job has finished."""
        plan, pairs = setting.plan, runs.known_pairs() or []
        rows = {name: own for name, row in plan.methods.items() if (own := entries.finished(row))}
        methods = {
            name: summarise_row(seeds, rows.get(table.PLAIN, {}))
            | {
                "branched": runs.branches(plan.methods[name]),
                "published": {k: own / 100 for k, own in plan.methods[name].published.items()},
            }
            for name, seeds in rows.items()
        }
        targets = setting.table.targets[setting.is_reported]
        counts = pair_groups(targets, index_pairs(pairs, setting.table.classes)).counts()
        figures = [f for f in plan.figures if any(own[f] == own[f] for own in methods.values())]
        results = {
            "format_version": FORMAT_VERSION,
            "title": str(plan.title),
            "recommendation": recommend(rows, plan.max_loss),
            "methods": methods,
            "unfinished": {
                name: seeds
                for name in plan.methods
                if (seeds := [seed for seed in plan.seeds if seed not in rows.get(name, {})])
            },
            "figures": figures,
            "source": str(plan.source),
            "split": setting.test_data.split_of("test"),
            "images": len(targets),
            "tuning": {0: None, 1: "val", 2: "cross-fit"}[len(setting.folds)],
            "max_loss": plan.max_loss,
            "resamples": RESAMPLES,
            "discovered": setting.pairs is None,
            "pairs": [
                {"biased": b, "context": c} | {k: int(n[row]) for k, n in counts._asdict().items()}
                for row, (b, c) in enumerate(pairs)
            ],
        }
        return cls(with_nulls(results))

    def __repr__(self) -> str:
        """Return the table and the advice."""
        lines = [table.as_text(self.results), self.results["recommendation"]["sentence"]]
        if unfinished := list(self.results["unfinished"]):
            lines.append(f"That may change, as seeds of {some(unfinished)} are still to come.")
        return "\n".join(lines)

    def save(self, out: Path) -> None:
        """Write results.json, table.csv, table.tex, the plot and report.html."""
        from lightning_debias.report.comparison_plot import write_plot  # matplotlib loads slowly.

        results = self.results
        write_text(out / "results.json", json.dumps(results, indent=2) + "\n")
        write_csv(out / "table.csv", table.as_rows(results))
        write_text(out / "table.tex", table.as_latex(results))
        plot = write_plot(results, out)
        page = render("comparison.html", results=results, table=table, plot=plot)
        write_text(out / "report.html", page)
