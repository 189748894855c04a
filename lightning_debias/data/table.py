"""The labels of a set of photos."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lightning_debias.errors import InputError, describe_class_mismatch, some


@dataclass(frozen=True, eq=False)
class LabelTable:
    """N photos and their labels for M classes.

    Attributes:
        paths: Where the N photos are. They need not exist.
        classes: The M class names, in column order.
        targets: (N, M) tensor: 1 present, 0 absent, -1 unknown.
    """

    paths: list[Path]
    classes: list[str]
    targets: Tensor

    def __post_init__(self) -> None:
        """Check that the three parts agree."""
        expected = (len(self.paths), len(self.classes))
        if self.targets.shape != expected:
            raise InputError(
                f"targets must be (photos, classes) = {expected}, "
                f"but is {tuple(self.targets.shape)}."
            )
        if not torch.isin(self.targets, torch.tensor([1, 0, -1])).all():
            raise InputError("targets may hold only 1, 0 and -1 (unknown).")
        if repeated := [name for name, count in Counter(self.classes).items() if count > 1]:
            raise InputError(f"More than one class is named {some(repeated)}.")

    def __len__(self) -> int:
        """Return the number of photos."""
        return len(self.paths)

    def select(self, rows: Tensor) -> "LabelTable":
        """Return the photos that ``rows`` picks, as indices or as a mask."""
        indices = torch.arange(len(self))[rows]
        paths = [self.paths[index] for index in indices.tolist()]
        return LabelTable(paths, self.classes, self.targets[indices])

    def with_class_order(self, classes: Sequence[str]) -> "LabelTable":
        """Return the same labels with the columns in the order of ``classes``."""
        if set(classes) != set(self.classes):
            raise InputError(
                describe_class_mismatch("this split", self.classes, "the others", classes)
            )
        columns = [self.classes.index(name) for name in classes]
        return LabelTable(self.paths, list(classes), self.targets[:, columns])

    def held_out(self, fraction: float, seed: int) -> Tensor:
        """Return the (N,) mask of a seeded random ``fraction`` of the photos."""
        count = round(fraction * len(self))
        if not 0 < count < len(self):
            raise InputError(f"Holding out {fraction} of {len(self)} photos leaves a side empty.")
        return torch.randperm(len(self), generator=torch.Generator().manual_seed(seed)) < count

    def split(self, fraction: float, seed: int) -> tuple["LabelTable", "LabelTable"]:
        """Return the rest, and a seeded random ``fraction`` of the photos, each in table order."""
        held = self.held_out(fraction, seed)
        return self.select(~held), self.select(held)

    def prior(self) -> Tensor:
        """Return each class's frequency among its known labels, smoothed away from 0 and 1."""
        return ((self.targets == 1).sum(dim=0) + 0.5) / ((self.targets >= 0).sum(dim=0) + 1)
