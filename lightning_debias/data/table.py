"""The labels of a set of photos."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from lightning_debias.data.holdout import hold_out
from lightning_debias.errors import InputError, describe_class_mismatch, some


@dataclass(frozen=True, eq=False)
class LabelTable:
    """N photos and their labels for M classes. Strings, lists and arrays are converted.

    Attributes:
        paths: Where the N photos are. They need not exist.
        classes: The M class names, in column order.
        targets: (N, M) tensor: 1 present, 0 absent, -1 unknown.
        groups: A name for each photo, such as its patient's. Photos that share one stay on one
            side of a held-out split. An empty name is no group.
    """

    paths: list[Path]
    classes: list[str]
    targets: Tensor
    groups: list[str] | None = None

    def __post_init__(self) -> None:
        """Check that the parts agree."""
        targets = torch.as_tensor(self.targets)
        expected = (len(self.paths), len(self.classes))
        if targets.shape != expected:
            raise InputError(
                f"targets must be (photos, classes) = {expected}, but is {tuple(targets.shape)}."
            )
        signed = targets if targets.dtype.is_signed else targets.short()
        is_whole = not signed.is_floating_point() or signed.equal(signed.round())
        if not is_whole or (signed.numel() and (signed.min() < -1 or signed.max() > 1)):
            raise InputError("targets may hold only 1, 0 and -1 (unknown).")
        if self.groups is not None and len(self.groups) != len(self.paths):
            raise InputError(f"There are {len(self.groups)} groups for {len(self.paths)} photos.")
        converted = {
            "paths": [path if isinstance(path, Path) else Path(path) for path in self.paths],
            "classes": list(map(str, self.classes)),
            "targets": signed.to(torch.int8),
            "groups": None if self.groups is None else list(map(str, self.groups)),
        }
        for name, value in converted.items():
            object.__setattr__(self, name, value)
        if "" in self.classes:
            raise InputError(f"Class {self.classes.index('')} has no name.")
        if repeated := [name for name, count in Counter(self.classes).items() if count > 1]:
            raise InputError(f"More than one class is named {some(repeated)}.")

    def __len__(self) -> int:
        """Return the number of photos."""
        return len(self.paths)

    @classmethod
    def joined(cls, tables: Sequence["LabelTable"]) -> "LabelTable":
        """Return the photos of several tables, in the class order of the first."""
        classes = tables[0].classes
        groups = [group for table in tables for group in table.groups or [""] * len(table)]
        return cls(
            [path for table in tables for path in table.paths],
            classes,
            torch.cat([table.with_class_order(classes).targets for table in tables]),
            groups if any(groups) else None,
        )

    def select(self, rows: Tensor) -> "LabelTable":
        """Return the photos that ``rows`` picks, as indices or as a mask."""
        indices = torch.arange(len(self))[rows].tolist()
        groups = self.groups and [self.groups[index] for index in indices]
        return LabelTable(
            [self.paths[i] for i in indices], self.classes, self.targets[rows], groups
        )

    def without_repeats(self) -> "LabelTable":
        """Return the first row of each photo."""
        if len({path.name for path in self.paths}) == len(self):  # Quicker than whole paths.
            return self
        first: dict[str, int] = {}
        for row, path in enumerate(self.paths):
            first.setdefault(str(path), row)
        return self.select(torch.tensor([*first.values()]))

    def with_class_order(self, classes: Sequence[str]) -> "LabelTable":
        """Return the same labels with the columns in the order of ``classes``."""
        if set(classes) != set(self.classes):
            raise InputError(
                describe_class_mismatch("this split", self.classes, "the others", classes)
            )
        return self.with_classes(classes)

    def with_classes(self, classes: Sequence[str], fill: int = -1) -> "LabelTable":
        """Return the labels of ``classes``, matched by name. Those not here get ``fill``."""
        if list(classes) == self.classes:
            return self
        column = {name: place for place, name in enumerate(self.classes)}
        padded = torch.nn.functional.pad(self.targets, (0, 1), value=fill)
        targets = padded[:, [column.get(name, -1) for name in classes]]
        return replace(self, classes=list(classes), targets=targets)

    def held_out(self, fraction: float, seed: int) -> Tensor:
        """Return the (N,) mask of a seeded ``fraction`` of the photos.

        Groups stay whole. Rare classes, and a class's few photos without its usual context, are
        on both sides as far as the fraction has room for them.
        """
        return torch.from_numpy(hold_out(self.targets.numpy(), self.groups, fraction, seed))

    def split(self, fraction: float, seed: int) -> tuple["LabelTable", "LabelTable"]:
        """Return the rest, and the photos that ``held_out`` picks, each in table order."""
        held = self.held_out(fraction, seed)
        return self.select(~held), self.select(held)

    def prior(self) -> Tensor:
        """Return each class's frequency among its known labels, smoothed away from 0 and 1."""
        return ((self.targets == 1).sum(dim=0) + 0.5) / ((self.targets >= 0).sum(dim=0) + 1)
