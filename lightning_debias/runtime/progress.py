"""Progress of slow work outside the Trainer."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

T = TypeVar("T")


@contextmanager
def progress_bar(title: str, shown: bool = True) -> Iterator[Progress]:
    """Show a bar with one task on a terminal, or one line in a log."""
    console = Console(stderr=True)
    if shown and not console.is_terminal:
        console.out(f"{title} ...", highlight=False)
    hidden = not (shown and console.is_terminal)
    with Progress(console=console, transient=True, disable=hidden) as bar:
        bar.add_task(escape(title), total=None)
        yield bar


def tracked(items: Iterable[T], total: int, title: str, slow: bool = False) -> Iterator[T]:
    """Yield the items, with progress if they are many, or said to be ``slow``."""
    if total < 1000 and not slow:
        yield from items
        return
    with progress_bar(title) as bar:
        yield from bar.track(items, total, task_id=bar.task_ids[0])
