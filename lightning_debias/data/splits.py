"""Which of a data set's photos train, validate and test."""

from lightning_debias.data.readers import LabelSource
from lightning_debias.data.skew import Skew
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError, check_choice, check_fraction

_DEFAULT_VAL_FRACTION = 0.1


class SplitPlan:
    """Maps the roles "train", "val" and "test" to tables; ``MultiLabelDataModule`` has the options.

    Only the splits that a command needs are read, so testing works without the training labels.
    """

    def __init__(
        self,
        source: LabelSource,
        train: str,
        val: str | None,
        test: str | None,
        val_fraction: float | None,
        seed: int,
        drop_unlabelled: bool,
        skew: Skew | None,
    ) -> None:
        if val_fraction is not None and val is not None:
            raise InputError("Give val_split or val_fraction, not both.")
        if val_fraction is not None:
            check_fraction("val_fraction", val_fraction, inclusive=False)
        for split in filter(None, (val, test)):
            source.check_split(split)
        # VOC's trainval contains its val.
        spare = [name for name in ("test", "val") if name in source.splits and name not in train]
        if val is None and val_fraction is None:
            val, val_fraction = ("val", None) if "val" in spare else (None, _DEFAULT_VAL_FRACTION)
        self._source = source
        self._splits = {"train": train, "val": val, "test": test or next(iter(spare), val)}
        self._lacks_test = test is None and "test" not in spare
        self._val_fraction = val_fraction
        self._seed = seed
        self._drop_unlabelled = drop_unlabelled
        self._skew = skew
        self._tables: dict[str, LabelTable] = {}
        self.classes = source.read(val or self._splits["test"] or train).classes

    def table(self, role: str) -> LabelTable:
        """Return a role's photos and labels."""
        check_choice("role", role, list(self._splits))
        if role not in self._tables:
            split = self._splits[role]
            table = self._read(split or str(self._splits["train"]))
            if self._val_fraction is not None and (role == "train" or split is None):
                rest, held = table.split(self._val_fraction, self._seed)
                table = rest if role == "train" else held
            if self._skew and role == "train":
                table = self._skew.apply(table, self._seed)
            self._tables[role] = table
        return self._tables[role]

    def describe(self, role: str) -> str:
        """Say where a role's photos come from."""
        split = self._splits[role]
        origin = f"the {split} split" if split else f"{self._splits['train']}, held out"
        if role == "test" and self._lacks_test:
            return f"{origin}, as there is no labelled test split"
        return f"{origin}, skewed" if self._skew and role == "train" else origin

    def _read(self, split: str) -> LabelTable:
        table = self._source.read(split).with_class_order(self.classes)
        if self._drop_unlabelled:
            table = table.select((table.targets == 1).any(dim=1))
        if not len(table):
            raise InputError(f"The {split} split of {self._source.path} has no labelled photos.")
        return table
