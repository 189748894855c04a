"""What a run checks while there is still only one process to complain."""

from pathlib import Path

from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_debias.bias import index_pairs
from lightning_debias.callbacks.tap.pair_callback import pair_callbacks
from lightning_debias.errors import InputError, check_at_least
from lightning_debias.runtime.lightning_internals import fast_dev_batches
from lightning_debias.training.stage_callback import stage_starts
from lightning_debias.training.stages import check_start_epoch


def check_stages(trainer: Trainer, model: LightningModule) -> None:
    """Raise if the last stage would never start, or never be validated."""
    start, name = max(stage_starts(trainer, model).items())
    check_start_epoch(trainer, start, name)
    every, epochs = trainer.check_val_every_n_epoch, trainer.max_epochs or -1
    validates = trainer.limit_val_batches != 0 and not fast_dev_batches(trainer)
    if validates and every and epochs > 0 and epochs // every * every <= start:
        raise InputError(
            f"With check_val_every_n_epoch={every}, none of the epochs from {start} to "
            f"{epochs - 1} is validated, so no best checkpoint of the last stage can be chosen."
        )


def check_run_folder(trainer: Trainer) -> None:
    """Raise if a logger was given an earlier run's folder, whose metrics it would delete."""
    for logger in trainer.loggers:
        if logger.log_dir and Path(logger.log_dir, "config.yaml").exists():
            raise InputError(
                f"{logger.log_dir} holds an earlier run. Give the logger another version, or none."
            )


def warn_of_slurm_checkpoints(trainer: Trainer) -> None:
    """Say so if Lightning is about to resume, unasked, from what its own requeueing left."""
    if SLURMEnvironment.detect() and any(Path(trainer.default_root_dir).glob("hpc_ckpt_*.ckpt")):
        rank_zero_warn(
            f"Lightning continues from the newest hpc_ckpt_*.ckpt in {trainer.default_root_dir}. "
            "If another experiment left that, give this one its own --trainer.default_root_dir."
        )


def check_pairs(trainer: Trainer, classes: list[str], contexts: list[str]) -> None:
    """Raise if a pair names something that is no class or context."""
    for callback in pair_callbacks(trainer):
        index_pairs(callback.pairs or [], classes, contexts)


def check_global_batch(trainer: Trainer, batch_size: int, intended: int | None) -> None:
    """Say when the global batch is not the recipe's."""
    check_at_least("accumulate_grad_batches", trainer.accumulate_grad_batches, 1)
    per_step = batch_size * trainer.world_size
    actual = per_step * trainer.accumulate_grad_batches
    if intended and actual != intended:
        steps = max(1, round(intended / per_step))
        advice = f" The nearest is with --trainer.accumulate_grad_batches {steps}."
        rank_zero_info(
            f"The global batch is {actual}, but this recipe is meant for {intended}."
            + (advice if per_step * steps != actual else "")
        )
