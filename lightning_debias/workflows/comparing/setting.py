"""What all rows of a comparison share: the recipe, the photos and the pairs."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_debias.bias.pairs import Pair, PairSource, index_pairs, named_pairs
from lightning_debias.callbacks import BiasDiscovery, BiasMonitor
from lightning_debias.data import LabelTable, MultiLabelDataModule
from lightning_debias.errors import InputError
from lightning_debias.workflows.comparing.checks import callback_arguments, check_budget
from lightning_debias.workflows.comparing.commands import Fit, arguments, as_stored, resolved
from lightning_debias.workflows.comparing.plan import Plan

# A run is the same run whatever these say.
_INCIDENTAL = {"data.root", "data.images", "data.num_workers", "data.cache_photos"}
_INCIDENTAL |= {"trainer.enable_progress_bar", "trainer.log_every_n_steps"}


class Setting:
    """A plan's recipe, resolved and checked.

    Attributes:
        flags: The options that every run gets.
        recipe: Every setting of the plain run.
        data: Its DataModule.
        access: Those of its arguments that say how this job reaches the photos.
        device: Where to score.
        pairs: The pairs, or None if the first stage is to discover them.
        first_stage: How many plain epochs the rows can share.
        held_back: The arguments of ``HoldBack``, if discovery takes training photos.
        table: The photos that are reported on, followed by any others that tune.
        is_reported: The mask of the first kind.
        folds: Pairs of masks over ``table``: photos that choose a setting, and those it scores.
    """

    def __init__(
        self, plan: Plan, flags: Mapping[str, Any], pairs: PairSource | None, fit: Fit
    ) -> None:
        self.plan, self.flags, test_data = plan, as_stored(dict(flags)), dict(plan.test_data)
        if "test_data.root" in flags:
            test_data["root"] = self.flags.pop("test_data.root")
        if test_data and "root" not in test_data:
            raise InputError("test_data needs a root.")
        if any(name.startswith("trainer.callbacks") for name in flags):
            raise InputError("Give callbacks in the config. A flag would change every method's.")
        self.recipe = recipe = resolved(fit, arguments(plan.recipe, self.flags))
        check_budget(recipe)
        data = recipe["data"]
        if pairs is not None and data["skew"]:  # An experiment skews the pairs that it scores.
            data["skew"]["pairs"] = self.flags["data.skew.pairs"] = named_pairs(pairs)
        self.data = MultiLabelDataModule(**data)
        self.access = {name: own for name, own in data.items() if f"data.{name}" in _INCIDENTAL}
        self.device = "cpu" if recipe["trainer"]["accelerator"] == "cpu" else None
        monitor, discovery = (
            callback_arguments(recipe, kind) for kind in (BiasMonitor, BiasDiscovery)
        )
        self.non_biased = (monitor or {}).get("non_biased")
        pairs = pairs or recipe["pairs"] or (monitor or {}).get("pairs")
        self.pairs: list[Pair] | None = named_pairs(pairs) if pairs else self.data.skew_pairs
        index_pairs(self.pairs, self.data.classes)
        stages = recipe["model"].get("stages") or []
        self.first_stage: int = max((stage["start_epoch"] for stage in stages), default=0)
        self.held_back: dict[str, Any] | None = None
        self._choose_photos(data, test_data)
        if discovery is not None and not pairs:
            self._plan_discovery(discovery)

    def seed_flags(self, seed: int) -> dict[str, int]:
        """Return a seed's options. It draws the skew too, unless that would move the splits."""
        holds_out = self.data.split_of("val") == self.data.split_of("train")
        return {"seed_everything": seed} | ({} if holds_out else {"data.seed": seed})

    def training_identity(self) -> dict[str, Any]:
        """Return what, of all this, decides the result of training."""
        flags = {name: own for name, own in self.flags.items() if name not in _INCIDENTAL}
        return {"recipe": self.plan.recipe, "flags": flags, "labels": self._training_labels}

    def _choose_photos(self, settings: dict[str, Any], test_data: dict[str, Any]) -> None:
        self._training_labels = digest(self.data.table("train"))
        self.test_data = self.data
        if test_data:
            fresh = {"classes": self.data.classes, "batch_size": settings["batch_size"]}
            self.test_data = MultiLabelDataModule(**fresh | test_data)
        self.test_data.setup("test")
        self.table, tuning = self.test_data.table("test"), self.data.table("val")
        self._reported = set(self.table.paths)
        self.is_reported = torch.ones(len(self.table), dtype=torch.bool)
        self.folds: list[tuple[Tensor, Tensor]] = []
        if self._overlaps(self.data.table("train")):
            raise InputError("Some training photos are also in the split that is reported on.")
        if not any(row.knob or row.refit for row in self.plan.methods.values()):
            return
        if self._overlaps(tuning):
            half = self.table.held_out(0.5, seed=0)
            self.folds = [(half, ~half), (~half, half)]
        else:
            self.table = LabelTable.joined([self.table, tuning])
            self.is_reported = torch.arange(len(self.table)) < len(self.is_reported)
            self.folds = [(~self.is_reported, self.is_reported)]

    def _plan_discovery(self, options: dict[str, Any]) -> None:
        self.pairs, split = None, options.get("split") or "train"
        if self._overlaps(self.data.table(split)):
            raise InputError(
                f"BiasDiscovery would find the pairs on the {split} photos, which are reported on. "
                "Give it split: train, or give --pairs."
            )
        start = options["start_epoch"]
        epochs = start if isinstance(start, int) else self.first_stage
        self.first_stage = max(self.first_stage, epochs)
        if split == "train":
            self.held_back = {"epochs": epochs} | {k: options[k] for k in ("fraction", "seed")}
        if not self.first_stage:
            raise InputError("No plain epoch comes before BiasDiscovery. Give --pairs instead.")

    def _overlaps(self, table: LabelTable) -> bool:
        return not self._reported.isdisjoint(table.paths)


def digest(table: LabelTable) -> str:
    """Return a fingerprint of a table's names and labels, wherever its photos are."""
    names = repr([table.classes, [path.name for path in table.paths]]).encode()
    return hashlib.sha256(names + table.targets.numpy().tobytes()).hexdigest()[:16]
