"""The time of `refit`, against one inference pass over the same images."""

import copy

import torch
from steps import CLASSES, PAIRS, Workload
from timing import interleaved, print_ratio, stopwatch

from lightning_debias import refit


def refit_ratio(rounds: int) -> None:
    """Print the ratio for 2,000 images at 160 px, half of them held out."""
    work = Workload(image_size=160, steps=100)
    model, loader = work.model().eval(), work.loader()

    @torch.no_grad()
    def infer() -> None:
        for images, _ in loader:
            model(images)

    jobs = {
        "pass": infer,
        "refit": lambda: refit(copy.deepcopy(model), loader, CLASSES, pairs=PAIRS),
    }
    seconds = interleaved({name: stopwatch(job) for name, job in jobs.items()}, rounds)
    print_ratio("`refit`, against one inference pass", seconds["refit"], seconds["pass"], "≤ 1.5")
