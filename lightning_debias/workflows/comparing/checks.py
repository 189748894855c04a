"""Refuse, before any training, settings that would be unfair or would fail hours later."""

from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, Timer
from torch import nn

from lightning_debias.callbacks import BiasDiscovery
from lightning_debias.checkpoints.specs import import_class
from lightning_debias.errors import InputError
from lightning_debias.network.network import refit_obstacle
from lightning_debias.workflows.comparing.plan import Row

Settings = dict[str, Any]


def check_budget(settings: Settings) -> None:
    """Raise for what would let validation or the clock decide which weights are scored."""
    kinds = (EarlyStopping, ModelCheckpoint, Timer)
    found = [kind.__name__ for kind in kinds if callback_arguments(settings, kind) is not None]
    if found := found + ["trainer.max_time"] * bool(settings["trainer"]["max_time"]):
        raise InputError(
            f"Leave {found[0]} out: each method trains equally long, and its last epoch is scored."
        )


def check_row(row: Row, settings: Settings, recipe: Settings) -> None:
    """Raise for a row, given all of its run's settings and those of the recipe alone."""
    check_budget(settings)
    discovery = callback_arguments(settings, BiasDiscovery)
    if discovery not in (None, callback_arguments(recipe, BiasDiscovery)):
        raise InputError("All methods share their pairs, so BiasDiscovery belongs in the recipe.")
    if row.refit:
        row.refit.check_file()
        head = settings["model"].get("head")
        kind = import_class(head["class_path"], nn.Module) if head else nn.Linear
        if obstacle := refit_obstacle(
            kind, bool((head or {}).get("init_args", {}).get("bias", True))
        ):
            raise InputError(obstacle)


def callback_arguments(settings: Settings, kind: type[Callback]) -> dict[str, Any] | None:
    """Return the arguments of a run's first callback of some kind, or None if it has none."""
    given = settings["trainer"]["callbacks"] or []
    for spec in given if isinstance(given, list) else [given]:
        if issubclass(import_class(spec["class_path"], Callback), kind):
            return dict(spec.get("init_args", {}))
    return None
