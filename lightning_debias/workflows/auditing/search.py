"""Choose the pairs that an audit reports on, and judge each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_debias.bias import find_biased_pairs
from lightning_debias.bias.faults import context_shares, p_values, weigh_evidence
from lightning_debias.bias.pairs import PairSource, index_pairs, named_pairs
from lightning_debias.errors import InputError, check_at_least, check_fraction, some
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
        min_cooccurrence: The least share of a class's images that must have a context, for
            the class to be missed without it.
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
        tests: How many tests were made for each fault.
        is_cut: Whether more than ``k`` pairs have a fault.
    """

    chosen: list[IndexPair]
    others: list[IndexPair]
    tests: dict[str, int]
    is_cut: bool = False


def select(case: Case, options: AuditOptions) -> Selection:
    """Return the given pairs, or search each model's scores."""
    if options.pairs is not None:
        given = index_pairs(named_pairs(options.pairs), case.classes)
        if lacking := [case.classes[biased] for biased, _ in given if biased in case.unscored]:
            raise InputError(f"There are no scores for {some(lacking)}, which the pairs need.")
        return Selection(given, [], dict.fromkeys(FAULTS, len(given)))
    trained = [p for model in case.models for p in model.pairs if set(p) <= set(case.classes)]
    others = [pair for pair in index_pairs(trained, case.classes) if pair[0] not in case.unscored]
    eligible, chosen, is_cut = _eligible(case, others, options), list[IndexPair](), False
    for model in case.models:
        found, tests = _faulty(case, model, eligible, options)
        chosen += [pair for pair in found[: options.k] if pair not in chosen]
        is_cut |= len(found) > options.k
    probabilities = case.models[0].logits.double().sigmoid()
    suspects = find_biased_pairs(
        probabilities, case.targets, options.k, options.min_cooccurrence, 1
    )
    taken = {*case.unscored, *(biased for biased, _ in (*chosen, *others))}
    rest = [(p.biased, p.context) for p in suspects if p.bias > 1 and p.biased not in taken]
    rest = [*others, *rest[: max(0, options.k - len(chosen) - len(others))]]
    return Selection(chosen, [p for p in dict.fromkeys(rest) if p not in chosen], tests, is_cut)


def corrected(z_scores: Tensor, tests: Mapping[str, int], fault: str) -> Tensor:
    """Return p-values that allow for every test. Each fault has half of the risk."""
    return p_values(z_scores, len(FAULTS) * tests[fault])


def _eligible(case: Case, trained: list[IndexPair], options: AuditOptions) -> dict[str, Tensor]:
    """Return the (M, M) mask of the pairs to test for each fault."""
    shares = context_shares(case.targets)
    if case.train_targets is not None:
        shares = shares.maximum(context_shares(case.train_targets))
    usual = shares >= options.min_cooccurrence
    for pair in trained:
        usual[pair] = True
    # A class that fires on something which it avoids is mistaken for it, and leans on nothing.
    meets = shares >= (case.targets == 1).float().mean(dim=0) / 2
    masks = {"misses": usual, "false_alarms": usual | meets}
    for mask in masks.values():
        mask[list(case.unscored)] = False
    return masks


def _faulty(
    case: Case, model: Scored, eligible: dict[str, Tensor], options: AuditOptions
) -> tuple[list[IndexPair], dict[str, int]]:
    """Return up to k + 1 pairs with a fault, the costliest first, and the numbers of tests."""
    evidence = weigh_evidence(model.logits, case.targets, options.min_images)
    tests = {f: int((own.z_scores.isfinite() & eligible[f]).sum()) for f, own in evidence.items()}
    found = []
    for fault, (z_scores, gaps) in evidence.items():
        proven = eligible[fault] & (corrected(z_scores, tests, fault) <= SIGNIFICANCE)
        # A class's other contexts mostly come along with the costliest.
        costs, contexts = gaps.where(proven, 0).max(dim=1)
        order = costs.argsort(descending=True, stable=True)[: int((costs > 0).sum())].tolist()
        for place, biased in enumerate(order):
            found.append((place, -float(costs[biased]), (biased, int(contexts[biased])), fault))
    pairs: list[IndexPair] = []
    # The faults take turns. False alarms cost more AUROC, and would crowd the misses out.
    for *_, pair, fault in sorted(found):
        if len(pairs) <= options.k and pair not in pairs:
            figures = measure(case, model, pair)(np.ones((len(case.targets), 1), np.float32))
            if gap({name: float(value[0]) for name, value in figures.items()}, fault) >= LEAST_GAP:
                pairs.append(pair)
    return pairs, tests


def measure(case: Case, model: Scored, pair: IndexPair) -> Figures:
    """Return the function that gives a model's figures on a pair."""
    biased, context = (case.targets[:, column].numpy() for column in pair)
    threshold = float(torch.tensor(model.thresholds[pair[0]], dtype=torch.float64).logit())
    return pair_figures(model.logits[:, pair[0]].double().numpy(), biased, context, threshold)


def gap(figures: Mapping[str, float], fault: str) -> float:
    """Return the AUROC that a fault costs."""
    harder, easier = FAULTS[fault]
    return figures[easier] - figures[harder]
