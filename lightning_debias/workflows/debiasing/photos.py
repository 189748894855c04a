"""Which photos ``debias`` trains on, chooses on and reports on."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_debias.data import LabelTable, MultiLabelDataModule
from lightning_debias.errors import InputError

_CROSS_VALIDATE_BELOW, _REPORTED_SHARE = 8000, 0.2
_ONE_FOLD_FROM, _MOST_CHOOSING = 1500, 5000
_LEAST_PHOTOS, _LEAST_OF_A_CLASS = 20, 5


@dataclass(frozen=True)
class Plan:
    """The photos of a run. All tensors are rows of ``table``.

    Attributes:
        table: The whole of each split that is used, so that other runs can share its patches.
        train: Those that the final model trains on.
        folds: For each fold, those that the candidates train on and those that judge them.
        reported: Those of the report.
        is_cross_validated: Whether these are the folds' judges, for want of any others.
    """

    table: LabelTable
    train: Tensor
    folds: list[tuple[Tensor, Tensor]]
    reported: Tensor
    is_cross_validated: bool

    @property
    def used(self) -> Tensor:
        """Every photo that takes part."""
        return torch.as_tensor(torch.cat([self.train, self.reported]).unique())


def plan_photos(
    root: Path, settings: Mapping[str, Any], rival_settings: Mapping[str, Any]
) -> tuple[MultiLabelDataModule, Plan]:
    """Read the labels, and divide the photos.

    Args:
        root: The data set.
        settings: The DataModule's other arguments.
        rival_settings: Those that the model to beat was trained with, if they are known. Only the
            photos that it held out can judge it.
    """
    data, cross_validates = MultiLabelDataModule(root, **settings), False
    has_split = data.split_of("test") != data.split_of("train")
    if not has_split and settings.get("val_fraction") is None:
        if len(data.source.read(data.split_of("train"))) < _LEAST_PHOTOS:
            raise _too_small(root)
        if "root" in rival_settings:
            held = {name: rival_settings[name] for name in ("val_fraction", "seed")}
            data = MultiLabelDataModule(root, **{**settings, **held})
        elif len(data.table("train")) + len(data.table("val")) < _CROSS_VALIDATE_BELOW:
            cross_validates = True
        else:
            data = MultiLabelDataModule(root, **{**settings, "val_fraction": _REPORTED_SHARE})
    data.setup("fit")
    if data.split_of("test") != data.split_of("val"):
        data.setup("test")

    splits = dict.fromkeys(map(data.split_of, ("train", "test")))
    parts = [data.source.read(split).with_classes(data.classes) for split in splits]
    table = LabelTable.joined(parts).without_repeats()
    row_of = {path: row for row, path in enumerate(table.paths)}
    train, reported = (
        torch.tensor([row_of[path] for path in data.table(role).paths]).unique()
        for role in ("train", "test")
    )
    train = train[~torch.isin(train, reported)]  # A photo that is in both may not teach.
    divided = torch.cat([train, reported]) if cross_validates else train
    reported = divided.sort().values if cross_validates else reported
    rarer = torch.stack([(table.targets[reported] == label).sum(dim=0) for label in (0, 1)]).amin(0)
    if len(divided) < _LEAST_PHOTOS or rarer.max() < _LEAST_OF_A_CLASS:
        raise _too_small(root)
    one_will_do = len(divided) >= _ONE_FOLD_FROM and not cross_validates
    folds = _folds(table.select(divided), one_will_do, data.seed)
    folds_as_rows = [(divided[~judges], divided[judges]) for judges in folds]
    return data, Plan(table, train, folds_as_rows, reported, cross_validates)


def _folds(table: LabelTable, one_will_do: bool, seed: int) -> list[Tensor]:
    """Return the masks of one quarter, or of all three thirds."""
    if one_will_do:
        return [table.held_out(min(0.25, _MOST_CHOOSING / len(table)), seed)]
    first = table.held_out(1 / 3, seed)
    second = (~first).masked_scatter(~first, table.select(~first).held_out(0.5, seed))
    return [first, second, ~(first | second)]


def _too_small(root: Path) -> InputError:
    return InputError(
        f"{root} is too small to judge a model on. It takes {_LEAST_PHOTOS} training photos, and "
        f"a class that {_LEAST_OF_A_CLASS} of the held-out photos have and as many lack. A verdict "
        "on context takes some hundreds."
    )
