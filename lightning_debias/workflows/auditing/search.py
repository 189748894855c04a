"""Choose the pairs that an audit reports on, and judge each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from lightning_debias.bias import find_biased_pairs
from lightning_debias.bias.faults import context_shares, p_values, weigh_evidence
from lightning_debias.bias.pairs import PairSource, index_pairs, named_pairs
from lightning_debias.errors import check_at_least, check_fraction
from lightning_debias.metrics.resampling import Figures, pair_figures
from lightning_debias.workflows.auditing.case import Case, Scored

IndexPair = tuple[int, int]

# For each fault, the AUROC that it lowers and the one to compare that with.
FAULTS = {
    "misses": ("exclusive_AUROC", "cooccur_AUROC"),
    "false_alarms": ("context_only_AUROC", "neither_AUROC"),
}
SIGNIFICANCE, LEAST_GAP = 0.01, 0.01


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    """How an audit searches.

    Args:
        pairs: The (biased, context) pairs to judge: a list, a CSV file or a preset. By default,
            they are searched for.
        k: The most pairs that a search reports.
        min_cooccurrence: The least share of a class's images that must have a context.
        min_images: The fewest images in a group by which to judge.
        resamples: How many bootstrap resamples give the intervals.
        examples: How many misses and false alarms to show for each pair.
    """

    pairs: PairSource | None = None
    k: int = 20
    min_cooccurrence: float = 0.2
    min_images: int = 10
    resamples: int = 1000
    examples: int = 4

    def __post_init__(self) -> None:
        """Check the values, and read the pairs."""
        check_fraction("min_cooccurrence", self.min_cooccurrence)
        for name, least in {"k": 1, "min_images": 2, "resamples": 1, "examples": 0}.items():
            check_at_least(name, getattr(self, name), least)
        if self.pairs is not None:
            object.__setattr__(self, "pairs", named_pairs(self.pairs))


class Selection(NamedTuple):
    """The pairs of a report.

    Attributes:
        chosen: Those that were given, or else those with a proven fault, the costliest first.
        others: Those that a model was trained on, then the highest by Singh et al.'s Eq. 1.
        tests: How many tests were made, which every p-value allows for.
    """

    chosen: list[IndexPair]
    others: list[IndexPair]
    tests: int


def select(case: Case, options: AuditOptions) -> Selection:
    """Return the given pairs, or search the first model's scores."""
    if options.pairs is not None:
        given = index_pairs(named_pairs(options.pairs), case.classes)
        return Selection(given, [], len(FAULTS) * len(given))
    model, known = case.models[0], set(case.classes)
    trained = [pair for own in case.models for pair in own.pairs if set(pair) <= known]
    others = index_pairs(trained, case.classes)
    shares = context_shares(case.targets)
    if case.train_targets is not None:
        shares = shares.maximum(context_shares(case.train_targets))
    eligible = shares >= options.min_cooccurrence
    for pair in others:
        eligible[pair] = True
    evidence = weigh_evidence(model.logits, case.targets, options.min_images)
    tests = sum(int((own.z_scores.isfinite() & eligible).sum()) for own in evidence.values())

    found = []
    for fault, (z_scores, gaps) in evidence.items():
        # A class's other contexts mostly come along with the costliest.
        costs, contexts = gaps.where(eligible & (p_values(z_scores, tests) <= SIGNIFICANCE), 0).max(
            1
        )
        for biased in costs.nonzero().flatten().tolist():
            found.append((float(costs[biased]), (biased, int(contexts[biased])), fault))
    chosen: list[IndexPair] = []
    for _, pair, fault in sorted(found, reverse=True):
        if len(chosen) < options.k and pair not in chosen:
            figures = measure(case, model, pair)(np.ones((len(case.targets), 1), np.float32))
            if gap({name: float(value[0]) for name, value in figures.items()}, fault) >= LEAST_GAP:
                chosen.append(pair)
    suspects = find_biased_pairs(
        model.logits.double().sigmoid(),
        case.targets,
        options.k,
        options.min_cooccurrence,
        min_exclusive=1,
    )
    taken = {biased for biased, _ in (*chosen, *others)}
    rest = [(p.biased, p.context) for p in suspects if p.bias > 1 and p.biased not in taken]
    rest = [*others, *rest[: max(0, options.k - len(chosen) - len(others))]]
    return Selection(chosen, [pair for pair in dict.fromkeys(rest) if pair not in chosen], tests)


def measure(case: Case, model: Scored, pair: IndexPair) -> Figures:
    """Return the function that gives a model's figures on a pair."""
    biased, context = (case.targets[:, column].numpy() for column in pair)
    threshold = float(torch.tensor(model.thresholds[pair[0]], dtype=torch.float64).logit())
    return pair_figures(model.logits[:, pair[0]].double().numpy(), biased, context, threshold)


def gap(figures: Mapping[str, float], fault: str) -> float:
    """Return the AUROC that a fault costs."""
    harder, easier = FAULTS[fault]
    return figures[easier] - figures[harder]
