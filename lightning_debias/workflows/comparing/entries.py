"""One seed of one row: its figures, computed once and kept as JSON."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lightning_debias.bias.groups import pair_groups
from lightning_debias.bias.pairs import index_pairs
from lightning_debias.errors import InputError
from lightning_debias.files.writing import write_text
from lightning_debias.metrics import pair_similarity, score_pairs, summarise
from lightning_debias.metrics.resampling import Contest, mean_of, resample
from lightning_debias.report.comparison_table import PLAIN, TITLES
from lightning_debias.workflows.comparing.commands import as_stored
from lightning_debias.workflows.comparing.plan import Row
from lightning_debias.workflows.comparing.runs import Runs, file_name
from lightning_debias.workflows.comparing.scoring import Scores, refits_of, scores_of
from lightning_debias.workflows.comparing.setting import Setting, digest
from lightning_debias.workflows.comparing.tuning import Tuned, tune_knob, tune_refit

Entry = dict[str, Any]
RESAMPLES = 1000


class Entries:
    """A folder of entries, which any number of jobs can fill."""

    def __init__(self, folder: Path, setting: Setting, runs: Runs) -> None:
        self._folder, self._setting, self._runs = folder, setting, runs
        self._photos = digest(setting.table.select(setting.is_reported))
        self._tuning = digest(setting.table)
        self._targets = setting.table.targets[setting.is_reported]

    def finished(self, row: Row) -> dict[int, Entry]:
        """Return a row's entries by seed, without any that other settings made."""
        files = self._folder.glob(file_name(row.name, 0).removesuffix("0") + "*.json")
        entries = [json.loads(file.read_bytes()) for file in files]
        current = [own for own in entries if own["identity"] == self._identity(row, own["seed"])]
        return {own["seed"]: own for own in sorted(current, key=lambda own: own["seed"])}

    def make(self, row: Row, seed: int) -> Entry:
        """Train and score one seed of a row."""
        tuned, weight = self._tuned(row, seed)
        reported = self._setting.is_reported
        entry = {
            "seed": seed,
            "identity": self._identity(row, seed),
            "figures": self._figures(tuned.scores.select(reported), weight),
            "chosen": tuned.chosen,
            "curve": {k: self._figures(own.select(reported)) for k, own in tuned.curve.items()},
            "resampled": self._resampled(tuned.scores.select(reported)),
        }
        write_text(self._folder / f"{file_name(row.name, seed)}.json", json.dumps(entry))
        return entry

    def _identity(self, row: Row, seed: int) -> Any:
        plan = self._setting.plan
        own = {"photos": self._photos, "refit": row.refit and asdict(row.refit), "knob": row.knob}
        limit = {"max_loss": plan.max_loss, "plain": plan.methods[PLAIN].config} if row.knob else {}
        tuning = {"tuning": self._tuning} if row.knob or row.refit else {}
        return as_stored(self._runs.identity(row, seed) | own | limit | tuning)

    def _index(self) -> list[tuple[int, int]]:
        return index_pairs(self._runs.known_pairs() or [], self._setting.table.classes)

    def _tuned(self, row: Row, seed: int) -> tuple[Tuned, Tensor | None]:
        setting, runs = self._setting, self._runs
        if (row.knob or row.refit) and not runs.pairs(seed):
            raise InputError("A knob or a refit needs pairs. Give --pairs.")
        checkpoints = [runs.finished(row, variant, seed) for variant in row.variants]
        if row.refit:
            candidates = refits_of(checkpoints[0], setting, self._index(), row.refit)
            return tune_refit(candidates, setting.folds, row.refit), None
        if not row.knob:
            scores, weight = scores_of(checkpoints[0], setting)
            return Tuned(scores, [], {}), weight
        plain = scores_of(runs.finished(setting.plan.methods[PLAIN], {}, seed), setting)[0]
        ((option, values),) = row.knob.items()
        variants = {
            f"{option.rpartition('.')[2]} {value}": scores_of(checkpoint, setting)[0]
            for value, checkpoint in zip(values, checkpoints, strict=True)
        }
        targets, limit = setting.table.targets, setting.plan.max_loss
        return tune_knob(variants, plain, targets, self._index(), setting.folds, limit), None

    def _figures(self, scores: Scores, weight: Tensor | None = None) -> dict[str, float]:
        classes, pairs = self._setting.table.classes, self._runs.known_pairs() or []
        figures = summarise(scores.logits, self._targets, classes)
        if pairs:
            others, by_group = self._setting.non_biased, scores.by_group
            figures |= score_pairs(
                scores.logits, self._targets, pairs, classes, others, by_group
            ).flat()
            biased = [figures[f"AP/{name}"] for name in dict(pairs)]
            figures["biased_mAP"] = biased[0].new_tensor(biased).nanmean()
            if weight is not None:
                figures["pair_similarity"] = pair_similarity(weight, self._index()).mean()
        return dict.fromkeys(TITLES, np.nan) | {name: float(own) for name, own in figures.items()}

    def _resampled(self, scores: Scores) -> dict[str, list[float]]:
        """Return the three main figures on resampled photos. All entries draw the same ones."""
        labels, index = self._targets.numpy(), self._index()
        by_class = zip(scores.logits.numpy().T, labels.T, strict=True)
        contests = {"mAP": [Contest(values, own == 1, own == 0) for values, own in by_class]}
        groups = pair_groups(self._targets, index)
        for name in ("exclusive", "cooccur") if index else ():
            logits, members = getattr(scores, name).numpy(), getattr(groups, name).numpy()
            contests[f"{name}_mAP"] = [
                Contest(logits[:, b], members[:, pair], labels[:, b] == 0)
                for pair, (b, _) in enumerate(index)
            ]
        drawn = {name: resample(own, len(labels), RESAMPLES) for name, own in contests.items()}
        return {
            name: mean_of([own["AP"] for own in parts]).round(6).tolist()
            for name, parts in drawn.items()
        }
