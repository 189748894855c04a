"""Prepare a GPU's next batch while it works on this one, and notice when it has to wait."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

A = TypeVar("A")
B = TypeVar("B")

_LEAST_SECONDS = 2  # A shorter wait in a whole epoch is not worth a warning.


def one_ahead(work: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """Yield each item's result, while a thread works on the next."""
    with ThreadPoolExecutor(1) as thread:
        pending: deque[Future[B]] = deque()
        for item in items:
            pending.append(thread.submit(work, item))
            if len(pending) > 1:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def beside(
    finish: Callable[[A], list[Any]], batches: Iterable[A], device: torch.device
) -> Iterator[list[Any]]:
    """Yield finished batches, whose first part is on the device.

    On a GPU they are made in another thread and stream, so whatever waits there stops no step.
    """
    if device.type != "cuda":
        yield from map(finish, batches)
        return
    stream = _side_stream(device)

    def work(batch: A) -> list[Any]:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            finished = finish(batch)
            stream.synchronize()
        return finished

    for batch in one_ahead(work, batches):
        # Otherwise its memory could go to a later batch before the step has read it.
        batch[0].record_stream(torch.cuda.current_stream(device))
        yield batch


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the same one each time, as each stream keeps a pool of memory."""
    return torch.cuda.Stream(device, priority=-1)


class Waiting:
    """Warns, once, if a Trainer's device spends a tenth of an epoch waiting for batches."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._device = trainer, trainer.strategy.root_device
        self._has_warned = False

    def watch(self, batches: Iterator[A], remedy: str) -> Iterator[A]:
        """Yield an epoch's batches. The first is not timed, as the workers have to start."""
        gaps: deque[tuple[Any, Any]] = deque()
        asked, started, waited = None, 0.0, 0.0
        for number, batch in enumerate(batches, 1):
            if asked is None:
                started = time.perf_counter()
            else:
                gaps.append((asked, self._mark()))
            while gaps and gaps[0][1].query():
                begin, end = gaps.popleft()
                waited += begin.elapsed_time(end) / 1000
            if number == self._trainer.num_training_batches and waited >= _LEAST_SECONDS:
                self._judge(waited / (time.perf_counter() - started), remedy)
            yield batch
            asked = self._mark()

    def _judge(self, share: float, remedy: str) -> None:
        if share >= 0.1 and not self._has_warned:
            self._has_warned = True
            rank_zero_warn(f"Training waited for photos for {share:.0%} of this epoch. {remedy}")

    def _mark(self) -> Any:
        """Note when the device gets to here. A GPU may still be busy while the host waits."""
        if self._device.type != "cuda":
            return _Moment()
        return torch.cuda.current_stream(self._device).record_event(
            torch.cuda.Event(enable_timing=True)
        )


class _Moment:
    """What a CUDA event is, for a device that works in step with the host."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_Moment") -> float:
        return 1000 * (end._time - self._time)
