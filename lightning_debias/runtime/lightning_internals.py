"""Public attributes of a Trainer that Lightning sets from outside its class, with their types."""

from lightning.pytorch import Callback, Trainer


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """Return the Trainer's callbacks."""
    return list(trainer.callbacks)  # type: ignore[attr-defined]


def fast_dev_batches(trainer: Trainer) -> int:
    """Return the batches of a ``fast_dev_run``, or 0 in a real run."""
    return int(trainer.fast_dev_run)  # type: ignore[attr-defined]


def logs_after(trainer: Trainer, batch_idx: int) -> bool:
    """Whether a batch ends one of the epoch's stretches of ``log_every_n_steps``."""
    every: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return every > 0 and (batch_idx + 1) % every == 0
