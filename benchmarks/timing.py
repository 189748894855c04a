"""Time things side by side, and print their ratios."""

import statistics
import time
from collections.abc import Callable, Mapping

Timed = Callable[[], float]


def stopwatch(work: Callable[[], object]) -> Timed:
    """Return a function that does the work and returns its seconds."""

    def timed() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return timed


def interleaved(jobs: Mapping[str, Timed], rounds: int) -> dict[str, list[float]]:
    """Return each job's seconds in each round. One more round warms up, and the order turns."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for number in range(rounds + 1):
        for name in list(jobs)[:: -1 if number % 2 else 1]:
            seconds[name].append(jobs[name]())
    return {name: own[1:] for name, own in seconds.items()}


def print_ratio(title: str, above: list[float], below: list[float], target: str) -> None:
    """Print a row of a Markdown table: the median of the rounds' ratios, and their quartiles."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    print(f"| {title} | {median:.2f} | {low:.2f} to {high:.2f} | {target} |", flush=True)
