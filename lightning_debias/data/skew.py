"""Make a training set more biased, as in Figure 10 of Singh et al."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_debias.bias.groups import pair_groups
from lightning_debias.bias.pairs import PairSource, index_pairs, named_pairs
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
        groups = pair_groups(table.targets, index_pairs(named_pairs(self.pairs), table.classes))
        generator = torch.Generator().manual_seed(seed)
        kept = torch.ones(len(table), dtype=torch.bool)
        shared = (groups.cooccur | groups.exclusive).sum(dim=1) > 1
        share = self.exclusive_fraction

        def thin(group: Tensor, count: int) -> None:
            rows = (group & kept).nonzero().flatten()
            rows = rows[torch.randperm(len(rows), generator=generator)]
            if self.fixed_total_up_to is not None:  # Dropping these would change another total.
                rows = torch.cat([rows[shared[rows]], rows[~shared[rows]]])
            kept[rows[count:]] = False

        for cooccur, exclusive in zip(groups.cooccur.T, groups.exclusive.T, strict=True):
            if self.fixed_total_up_to is not None:
                # The largest total that the whole table can supply at both ends of the sweep.
                total = min(int(cooccur.sum()), int(int(exclusive.sum()) / self.fixed_total_up_to))
                count = max(round(share * total), int(share > 0))
                thin(exclusive, count)
                thin(cooccur, max(total - count, 1))
            elif share < 1:
                count = round(int((cooccur & kept).sum()) * share / (1 - share))
                thin(exclusive, max(count, int(share > 0)))
        return table.select(kept)
