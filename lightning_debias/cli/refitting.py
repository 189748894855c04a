"""The refit with which ``lightning fit`` can end."""

import itertools
from dataclasses import asdict
from pathlib import Path

from lightning.pytorch import Trainer

from lightning_debias.data import MultiLabelDataModule
from lightning_debias.errors import InputError
from lightning_debias.runtime.lightning_internals import fast_dev_batches
from lightning_debias.training.classifier import MultiLabelClassifier
from lightning_debias.workflows.refitting import RefitOptions, refit_checkpoint


def check_refit(trainer: Trainer, model: MultiLabelClassifier, options: RefitOptions) -> None:
    """Raise before training for what would fail after it."""
    options.check_file()
    if obstacle := model.as_network().refit_obstacle():
        raise InputError(obstacle)
    if trainer.checkpoint_callback is None and not fast_dev_batches(trainer):
        raise InputError("refit works on the run's checkpoint, so checkpointing must be on.")


def refit_run(
    trainer: Trainer, data: MultiLabelDataModule, path: Path, options: RefitOptions, trained: bool
) -> None:
    """Write a refitted copy beside a run's checkpoint, and print what changed."""
    if not trained and (done := path.with_name("refitted.ckpt")).exists():
        print(f"Refitted checkpoint: {done}")
        return
    names = (f"refitted-v{n}.ckpt" if n else "refitted.ckpt" for n in itertools.count())
    out = next(path.with_name(name) for name in names if not path.with_name(name).exists())
    access = {"num_workers": data.num_workers, "cache_photos": data.cache_photos}
    device = str(trainer.strategy.root_device)
    result = refit_checkpoint(path, out, device=device, data=access, **asdict(options))
    print(f"\n{result}\n\nRefitted checkpoint: {out}")
