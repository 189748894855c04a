"""``lightning refit``: from a saved model to a refitted copy."""

from pathlib import Path
from typing import Any

from lightning_debias.bias.pairs import PairSource
from lightning_debias.checkpoints.checkpoint import Checkpoint
from lightning_debias.files.outputs import Outputs
from lightning_debias.metrics.thresholds import Thresholds
from lightning_debias.workflows.opening import data_of, open_network
from lightning_debias.workflows.refitting.choice import RefitOptions
from lightning_debias.workflows.refitting.in_place import refit_network
from lightning_debias.workflows.refitting.result import Refit


def refit_checkpoint(
    ckpt_path: str | Path,
    out: str | Path,
    pairs: PairSource | None = None,
    thresholds: Thresholds | None = None,
    device: str | None = None,
    data: dict[str, Any] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Refit:
    """Copy a checkpoint with its last layer refitted on its training and validation images.

    Args:
        ckpt_path: A checkpoint with a linear or a local head.
        out: The new checkpoint. If nothing helps, it is an unchanged copy.
        pairs: (biased, context) names, a CSV file or a preset. By default the checkpoint's, or else
            those that an audit of the validation images finds.
        thresholds: At which to count precision, recall and false alarms. By default, the
            checkpoint's.
        device: Such as "cpu" or "cuda:1". By default, the first GPU if there is one.
        data: Settings of the DataModule that differ from the checkpoint's.
        overwrite: Replace a file at out that this command did not write.
        **options: Those of ``RefitOptions``.
    """
    checkpoint, aim = Checkpoint.read(ckpt_path), RefitOptions(**options)
    outputs = Outputs.file("refit", out, overwrite, inputs=[ckpt_path, pairs, aim.rewind])
    network = open_network(checkpoint, device).with_thresholds(thresholds)
    module = data_of(checkpoint, data or {}, skewed=True)
    module.setup("fit")
    train, val = (module.table_dataloader(module.table(role)) for role in ("train", "val"))
    result = refit_network(network, train, val, pairs or network.pairs or None, aim)
    if result.changed:
        state = network.module.state_dict()
        new = {k: v.cpu() for k, v in state.items() if result.rewind or k.startswith("head.")}
        checkpoint = checkpoint.changed(new, pairs=result.pairs, scores={})
    with outputs.drafting() as draft:
        checkpoint.write(draft / outputs.names[0])
    return result
