"""Put a threshold for each class into a checkpoint."""

from pathlib import Path
from typing import Any

from lightning_debias.checkpoints.checkpoint import Checkpoint
from lightning_debias.files.outputs import Outputs
from lightning_debias.metrics.thresholds import Thresholds, best_f1_thresholds, checked_thresholds
from lightning_debias.runtime.hardware import Precision
from lightning_debias.workflows.opening import data_of, open_network


def set_thresholds(
    ckpt_path: str | Path,
    out: str | Path,
    thresholds: Thresholds | None = None,
    device: str | None = None,
    data: dict[str, Any] | None = None,
    overwrite: bool = False,
    devices: int | None = 1,
    precision: Precision = "16-mixed",
) -> dict[str, float]:
    """Copy a checkpoint with thresholds that are given, or tuned on its validation split.

    Args:
        ckpt_path: The checkpoint.
        out: The new checkpoint.
        thresholds: A probability for all classes, a list with one for each, or some by name. By
            default, each class's best for F1.
        device: Such as "cpu" or "cuda:1". By default, the first GPU if there is one.
        data: Settings of the DataModule that differ from the checkpoint's.
        overwrite: Replace a file at out that this command did not write.
        devices: How many devices share the photos. The command's default, null, is every GPU.
        precision: "16-mixed" is fp16 on a GPU that is fast at it, and fp32 elsewhere.

    Returns:
        The thresholds by class.
    """
    checkpoint = Checkpoint.read(ckpt_path)
    outputs, record = (
        Outputs.file("thresholds", out, overwrite, inputs=[ckpt_path]),
        checkpoint.record,
    )
    if thresholds is None:
        module = data_of(checkpoint, data or {})
        module.setup("validate")
        table = module.table("val")
        network = open_network(checkpoint, device, None, devices, precision)
        logits = network.logits(module.table_dataloader(table))
        thresholds = best_f1_thresholds(logits, table.targets)
    values = checked_thresholds(thresholds, record.classes, record.thresholds)
    with outputs.drafting() as draft:
        checkpoint.changed(thresholds=values).write(draft / outputs.names[0])
    return dict(zip(record.classes, values, strict=True))
