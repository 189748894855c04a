"""Train a comparison's runs, each once, whichever jobs ask for them and however often they stop."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock, Timeout

from lightning_debias.bias.pairs import Pair, describe
from lightning_debias.callbacks.stopping import StopAfter
from lightning_debias.errors import InputError
from lightning_debias.models.checkpoint import Record, latest_checkpoint, read_checkpoint
from lightning_debias.models.specs import class_path
from lightning_debias.text_files import write_text
from lightning_debias.workflows.comparing.commands import Fit, arguments, resolved
from lightning_debias.workflows.comparing.layers import Layer
from lightning_debias.workflows.comparing.plan import Row
from lightning_debias.workflows.comparing.setting import Setting, check_callbacks

_ALWAYS = {
    "trainer.limit_val_batches": 0,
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
        layers = [*self._setting.plan.recipe, *row.config]
        for variant in row.variants if row.config or row.knob else []:
            try:
                check_callbacks(
                    resolved(self._fit, arguments(layers, self._setting.flags | variant))
                )
            except InputError as error:
                raise InputError(f"In the method {row.name!r}: {error}") from error

    def known_pairs(self) -> list[Pair] | None:
        """Return the pairs, or None if they are yet to be discovered."""
        file = self._folder / "pairs.json"
        if self._setting.pairs is not None or not file.is_file():
            return self._setting.pairs
        return [(biased, context) for biased, context in json.loads(file.read_bytes())]

    def pairs(self, seed: int) -> list[Pair]:
        """Return the pairs. The first seed to discover some does so for all."""
        if self.known_pairs() is None:
            if not (found := Record.of(read_checkpoint(self.first_stage(seed))).pairs):
                raise InputError("BiasDiscovery found no pairs to compare on. Give --pairs.")
            with locked(self._folder):
                if self.known_pairs() is None:
                    write_text(self._folder / "pairs.json", json.dumps(found))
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
        stop = {"class_path": class_path(StopAfter), "init_args": {"epochs": setting.first_stage}}
        layers = [{"trainer": {"callbacks+": [stop]}}]
        identity = setting.training_identity() | {"pairs": setting.pairs, "seed": seed}
        return self._train("first stage", seed, identity, layers, {"pairs": setting.pairs or None})

    def finished(self, row: Row, variant: dict[str, Any], seed: int) -> Path:
        """Return the last checkpoint of a row at one setting of its knob, training if need be."""
        flags: dict[str, Any] = {**variant, "pairs": self.pairs(seed) or None}
        twins = self._setting.plan.methods.values()  # Rows that differ only in refit share a run.
        owner = next(own for own in twins if (own.config, own.branch) == (row.config, row.branch))
        name = " ".join([owner.name, *map(str, variant.values())])
        identity = self.identity(row, seed) | {"knob": variant}
        return self._train(name, seed, identity, row.config, flags, self.branches(row))

    def _train(
        self,
        name: str,
        seed: int,
        identity: dict[str, Any],
        layers: list[Layer],
        flags: dict[str, Any],
        branches: bool = False,
    ) -> Path:
        setting, folder = self._setting, self._folder / file_name(name, seed)
        with locked(folder):
            done = (folder / "finished").exists() and latest_checkpoint(folder)
            _claim(folder, identity)
            if not done:
                start = latest_checkpoint(folder) or (self.first_stage(seed) if branches else None)
                place = {"trainer.default_root_dir": str(folder), "ckpt_path": start and str(start)}
                flags = setting.flags | flags | setting.seed_flags(seed) | _ALWAYS | place
                print(f"Training {name}, seed {seed}.", flush=True)
                self._fit(arguments([*setting.plan.recipe, *layers], flags))
                (folder / "finished").touch()
        if (checkpoint := latest_checkpoint(folder)) is None:
            raise InputError(f"The run in {folder} ended before it had finished an epoch.")
        return checkpoint


def file_name(name: str, seed: int) -> str:
    """Return a name for a seed of a method that any file system takes."""
    return f"{quote(name.replace(' ', '_'), safe='+')}-seed{seed}"


def as_stored(value: Any) -> Any:
    """Return a value as JSON would give it back."""
    return json.loads(json.dumps(value, default=str))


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
        changed = " and ".join(key for key in identity if saved.get(key) != identity[key])
        raise InputError(
            f"{folder} was trained with other settings: the {changed} differ from those in its "
            f"{file.name}. Give another --out, or delete that run."
        )
