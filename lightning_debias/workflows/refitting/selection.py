"""The one choice of a refit, which the command makes on all held-out images and compare on some."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from lightning_debias.network.network import Network
from lightning_debias.workflows.refitting.choice import Choice, RefitOptions, choose, is_harmless
from lightning_debias.workflows.refitting.rewinding import Start, best_start
from lightning_debias.workflows.refitting.rows import SETTINGS, Trials, try_settings


class Selection(NamedTuple):
    """What some held-out images chose.

    Attributes:
        start: The model to begin from.
        trials: What each setting makes of it, or None if there are no pairs.
        choice: The setting, and the figures on the images that chose.
    """

    start: Start
    trials: Trials | None
    choice: Choice

    @property
    def logits(self) -> Tensor:
        """The refitted model's logits, on all the held-out images."""
        place, held = self.choice.place, self.start.held.logits
        return held if place is None or self.trials is None else self.trials.logits(held, place)

    def describe(self) -> str:
        """Name the steps."""
        steps = [] if self.start.share is None else [f"rewind {self.start.share}"]
        steps += [] if self.choice.place is None else [SETTINGS[self.choice.place].describe()]
        return ", ".join(steps) or "no change"


class Candidates:
    """Every way to refit one model. Each is fitted once, however often a choice is made.

    Args:
        network: Its classes' thresholds count, and its kind of head.
        starts: The model as it was given, and then any rewound ones.
        pairs: (biased, context) columns.
    """

    def __init__(
        self, network: Network, starts: Sequence[Start], pairs: Sequence[tuple[int, int]]
    ) -> None:
        self.given, *self._rewound = starts
        self._pairs, self._thresholds, self._head = pairs, network.thresholds, network.head
        self._trials: dict[int, Trials] = {}

    def start(self, options: RefitOptions, rows: Tensor | slice = slice(None)) -> Start:
        """Return the start that some ``rows`` of the held-out images choose."""
        held = self.given.held
        figures = (held.targets[rows], self._pairs, self._thresholds)
        allows = partial(is_harmless, *figures, options, held.logits[rows])
        return best_start(self.given, self._rewound, allows, rows)

    def select(self, options: RefitOptions, rows: Tensor | slice = slice(None)) -> Selection:
        """Return the start and the setting that they choose."""
        start = self.start(options, rows)
        if not self._pairs:
            return Selection(start, None, Choice(None, {}, {}, {}))
        if id(start) not in self._trials:
            self._trials[id(start)] = try_settings(self._head, start.seen, start.held, self._pairs)
        trials, held = self._trials[id(start)], start.held
        choice = choose(
            held.targets[rows],
            self._pairs,
            self._thresholds,
            options,
            self.given.held.logits[rows],
            lambda place: (held.logits if place is None else trials.logits(held.logits, place))[
                rows
            ],
            None if held.units is None else held.units[rows],
        )
        return Selection(start, trials, choice)
