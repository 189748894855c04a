"""Train a comparison's runs, each once, whichever jobs ask for them and however often they stop."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from lightning.pytorch import Callback

from lightning_debias.bias.pairs import Pair, describe
from lightning_debias.checkpoints.checkpoint import Checkpoint, latest_checkpoint
from lightning_debias.checkpoints.specs import class_path
from lightning_debias.errors import InputError
from lightning_debias.files.writing import write_text
from lightning_debias.workflows.comparing.budget import HoldBack, StopAfter
from lightning_debias.workflows.comparing.checks import check_row
from lightning_debias.workflows.comparing.commands import Fit, arguments, as_stored, resolved
from lightning_debias.workflows.comparing.layers import Layer
from lightning_debias.workflows.comparing.plan import Row
from lightning_debias.workflows.comparing.setting import Setting

_ALWAYS = {
    "trainer.limit_val_batches": 0,
    "trainer.min_epochs": None,
    "trainer.min_steps": None,
    "trainer.enable_checkpointing": True,
    "trainer.enable_model_summary": False,
    "trainer.logger": True,
    "refit": None,  # A comparison refits for itself, away from the photos that it reports on.
}


class Runs:
    """A folder of runs, with one subfolder for each seed of each distinct training."""

    def __init__(self, folder: Path, setting: Setting, fit: Fit) -> None:
        self._folder, self._setting, self._fit = folder, setting, fit

    def check(self, row: Row) -> None:
        """Raise now for a mistake in a row's settings, rather than hours from now."""
        setting = self._setting
        layers = [*setting.plan.recipe, *row.config]
        for variant in row.variants:
            try:
                args = arguments(layers, row.over(setting.flags) | variant)
                own = resolved(self._fit, args) if row.config or variant else setting.recipe
                check_row(row, own, setting.recipe)
            except InputError as error:
                raise InputError(f"In the method {row.name!r}: {error}") from error

    def known_pairs(self) -> list[Pair] | None:
        """Return the pairs, or None if they are yet to be discovered."""
        file = self._folder / "pairs.json"
        if self._setting.pairs is not None or not file.is_file():
            return self._setting.pairs
        saved = json.loads(file.read_bytes())
        is_current = saved["identity"] == as_stored(self._setting.training_identity())
        return [(biased, context) for biased, context in saved["pairs"]] if is_current else None

    def pairs(self, seed: int) -> list[Pair]:
        """Return the pairs. The first seed to discover some does so for all."""
        if self.known_pairs() is None:
            if not (found := Checkpoint.read(self.first_stage(seed)).record.pairs):
                raise InputError("BiasDiscovery found no pairs to compare on. Give --pairs.")
            with locked(self._folder):
                if self.known_pairs() is None:
                    saved = {"pairs": found, "identity": self._setting.training_identity()}
                    write_text(self._folder / "pairs.json", json.dumps(as_stored(saved)))
                    print("Found the pairs", ", ".join(map(describe, found)), flush=True)
        return self.known_pairs() or []

    def branches(self, row: Row) -> bool:
        """Whether a row continues from the shared first stage."""
        return row.branch and self._setting.first_stage > 0

    def identity(self, row: Row, seed: int) -> dict[str, Any]:
        """Return all that decides a row's weights, but for its knob."""
        own = {"config": row.config, "branch": self.branches(row), "pairs": self.known_pairs()}
        return self._setting.training_identity() | own | {"seed": seed}

    def first_stage(self, seed: int) -> Path:
        """Return the checkpoint of a seed's plain epochs, training them if need be."""
        setting = self._setting
        layers = [_adding(StopAfter, epochs=setting.first_stage)]
        identity = setting.training_identity() | {"pairs": setting.pairs, "seed": seed}
        flags = setting.flags | {"pairs": setting.pairs or None}
        return self._train("first_stage", seed, identity, layers, flags, setting.first_stage)

    def finished(self, row: Row, variant: dict[str, Any], seed: int) -> Path:
        """Return the last checkpoint of a row at one setting of its knob, training if need be."""
        setting, layers = self._setting, row.config
        flags = row.over(setting.flags) | variant | {"pairs": self.pairs(seed) or None}
        if setting.held_back and not self.branches(row):
            layers = [*layers, _adding(HoldBack, **setting.held_back)]
        owner = next(  # Rows that differ only in refit share a run.
            own.name
            for own in setting.plan.methods.values()
            if (own.config, own.branch, own.knob) == (row.config, row.branch, row.knob)
        )
        name = "=".join([owner, *map(str, variant.values())])
        identity = self.identity(row, seed) | {"knob": variant}
        epochs = setting.recipe["trainer"]["max_epochs"]
        return self._train(name, seed, identity, layers, flags, epochs, self.branches(row))

    def _train(
        self,
        name: str,
        seed: int,
        identity: dict[str, Any],
        layers: list[Layer],
        flags: dict[str, Any],
        epochs: int | None,
        branches: bool = False,
    ) -> Path:
        setting, folder = self._setting, self._folder / file_name(name, seed)
        with locked(folder):
            done = (folder / "finished").exists() and latest_checkpoint(folder)
            _claim(folder, identity)
            if done:
                return done
            start = latest_checkpoint(folder) or (self.first_stage(seed) if branches else None)
            place = {"trainer.default_root_dir": str(folder), "ckpt_path": start and str(start)}
            flags = flags | setting.seed_flags(seed) | _ALWAYS | place
            print(f"Training {name}, seed {seed}.", flush=True)
            self._fit(arguments([*setting.plan.recipe, *layers], flags))
            checkpoint = latest_checkpoint(folder)
            if checkpoint is None or not self._used_its_budget(checkpoint, epochs):
                raise InputError(f"The run in {folder} stopped early, so it cannot be compared.")
            (folder / "finished").touch()
            return checkpoint

    def _used_its_budget(self, checkpoint: Path, epochs: int | None) -> bool:
        saved, steps = Checkpoint.read(checkpoint), self._setting.recipe["trainer"]["max_steps"]
        return bool(0 < (epochs or 0) <= saved.epoch + 1 or 0 < steps <= saved.global_step)


def file_name(name: str, seed: int) -> str:
    """Return a name for a seed of a method that any file system takes, and no other method has."""
    plain = re.sub(r"[^a-z0-9_+=.-]", "_", name.lower())[:60]
    mark = "" if plain == name else f"~{hashlib.sha256(name.encode()).hexdigest()[:6]}"
    return f"{plain}{mark}-seed{seed}"


def _adding(kind: type[Callback], **init_args: Any) -> Layer:
    return {"trainer": {"callbacks+": [{"class_path": class_path(kind), "init_args": init_args}]}}


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create a folder, and keep other jobs out of it. The lock ends with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=5)
    except Timeout:
        print(f"Waiting for another job, which is working in {folder}.", flush=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _claim(folder: Path, identity: dict[str, Any]) -> None:
    """Note a run's settings, or raise if the folder holds epochs that were trained with others."""
    file, identity = folder / "identity.json", as_stored(identity)
    if not (file.is_file() and latest_checkpoint(folder)):
        write_text(file, json.dumps(identity, indent=2))
    elif (saved := json.loads(file.read_bytes())) != identity:
        old, new = (own | own["flags"] | {"flags": None} for own in (saved, identity))
        changed = " and ".join(key for key in old | new if old.get(key) != new.get(key))
        raise InputError(
            f"{folder} was trained with other settings, as its {file.name} shows: see "
            f"{changed}. Give another --out, or delete that run."
        )
