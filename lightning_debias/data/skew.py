"""Make a training set more biased, as in Figure 10 of Singh et al."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_debias.bias.pairs import PairSource, named_pairs
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError, check_fraction


@dataclass
class Skew:
    """Drops training images at random, for each pair in turn, until few are exclusive.

    Where pairs share images, a later pair can take an earlier one a little below its numbers.

    Attributes:
        pairs: (biased, context) names, a CSV file or a preset.
        exclusive_fraction: The share of a biased class's images that may lack the context. Above
            0, at least one such image is kept.
        fixed_total_up_to: For a sweep of exclusive_fraction, its largest value. Co-occurring images
            are then dropped too, so that a biased class has the same total at every fraction.
    """

    pairs: PairSource
    exclusive_fraction: float = 0.05
    fixed_total_up_to: float | None = None

    def __post_init__(self) -> None:
        """Check the values, and read the pairs."""
        self.pairs = named_pairs(self.pairs)
        check_fraction("exclusive_fraction", self.exclusive_fraction)
        if self.fixed_total_up_to is not None:
            check_fraction("fixed_total_up_to", self.fixed_total_up_to, inclusive=False)
            if self.exclusive_fraction > self.fixed_total_up_to:
                raise InputError(
                    f"exclusive_fraction is {self.exclusive_fraction}, which is beyond "
                    f"fixed_total_up_to={self.fixed_total_up_to}."
                )

    def apply(self, table: LabelTable, seed: int) -> LabelTable:
        """Return the images that remain, in their order."""
        groups = table.all_contexts.groups(named_pairs(self.pairs))
        generator = torch.Generator().manual_seed(seed)
        kept = torch.ones(len(table), dtype=torch.bool)
        share = self.exclusive_fraction

        def thin(group: Tensor, count: int, spare: Tensor | None = None) -> None:
            """Keep ``count`` of a group's images, dropping those in ``spare`` last."""
            rows = (group & kept).nonzero().flatten()
            rows = rows[torch.randperm(len(rows), generator=generator)]
            if spare is not None:
                rows = torch.cat([rows[spare[rows]], rows[~spare[rows]]])
            kept[rows[count:]] = False

        if self.fixed_total_up_to is not None:
            shared = (groups.cooccur | groups.exclusive).sum(dim=1) > 1
            # The largest totals at both ends of the sweep, whatever the other pairs drop.
            safe = (groups.cooccur & ~groups.exclusive.any(dim=1, keepdim=True)).sum(dim=0)
            totals = safe.minimum((groups.exclusive.sum(dim=0) / self.fixed_total_up_to).long())
            for exclusive, total in zip(groups.exclusive.T, totals.tolist(), strict=True):
                thin(exclusive, max(round(share * total), int(share > 0)), spare=~shared)
            room = totals - groups.exclusive[kept].sum(dim=0)
            for cooccur, count in zip(groups.cooccur.T, room.tolist(), strict=True):
                thin(cooccur, max(count, 1), spare=shared)
        elif share < 1:
            for cooccur, exclusive in zip(groups.cooccur.T, groups.exclusive.T, strict=True):
                count = round(int((cooccur & kept).sum()) * share / (1 - share))
                thin(exclusive, max(count, int(share > 0)))
        return table.select(kept)
