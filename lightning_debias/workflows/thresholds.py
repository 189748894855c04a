"""Put a threshold for each class into a checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_debias.checkpoints.checkpoint import (
    Record,
    check_new_file,
    read_checkpoint,
    write_checkpoint,
)
from lightning_debias.metrics.thresholds import Thresholds, best_f1_thresholds, checked_thresholds
from lightning_debias.runtime.hardware import choose_device
from lightning_debias.training.loading import load_model
from lightning_debias.workflows.saved_data import data_of, logits_of


def set_thresholds(
    ckpt_path: str | Path,
    out: str | Path,
    thresholds: Thresholds | None = None,
    device: str | None = None,
    data: dict[str, Any] | None = None,
) -> dict[str, float]:
    """Copy a checkpoint with thresholds that are given, or tuned on its validation split.

    Args:
        ckpt_path: The checkpoint.
        out: The new checkpoint.
        thresholds: A probability for all classes, a list with one for each, or some by name. By
            default, each class's best for F1.
        device: Such as "cpu" or "cuda:1". By default, the first GPU if there is one.
        data: Settings of the DataModule that differ from the checkpoint's.

    Returns:
        The thresholds by class.
    """
    checkpoint, out = read_checkpoint(ckpt_path), check_new_file(out)
    record = Record.of(checkpoint)
    if thresholds is None:
        module = data_of(checkpoint, data or {})
        module.setup("validate")
        table, model = module.table("val"), load_model(ckpt_path).to(choose_device(device))
        thresholds = best_f1_thresholds(
            logits_of(model, module.table_dataloader(table)), table.targets
        )
    values = checked_thresholds(thresholds, record.classes, record.thresholds)
    replace(record, thresholds=values).add_to(checkpoint)
    write_checkpoint(checkpoint, out)
    return dict(zip(record.classes, values, strict=True))
