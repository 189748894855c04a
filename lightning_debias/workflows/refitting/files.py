"""``lightning refit``: from a saved model to a refitted copy."""

from pathlib import Path
from typing import Any

from lightning_debias.bias.pairs import PairSource
from lightning_debias.errors import InputError, describe_class_mismatch
from lightning_debias.files.outputs import Outputs
from lightning_debias.metrics.thresholds import Thresholds
from lightning_debias.network.loaders import ModelOptions
from lightning_debias.runtime.hardware import Precision
from lightning_debias.workflows.opening import SavedModel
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
    devices: int | None = 1,
    precision: Precision = "16-mixed",
    **options: Any,
) -> Refit:
    """Copy a saved model with its last layer refitted on its training and validation images.

    Args:
        ckpt_path: A checkpoint with a linear or a local head, or any other model that predict
            takes, if it ends in a linear layer.
        out: The new file or folder, of the same kind. If nothing helps, its weights are unchanged.
        pairs: (biased, context) names, a CSV file or a preset. By default the checkpoint's, or else
            those that an audit of the validation images finds.
        thresholds: At which to count precision, recall and false alarms. By default, the
            checkpoint's.
        device: Such as "cpu" or "cuda:1". By default, the first GPU if there is one.
        data: Settings of the DataModule that differ from the checkpoint's.
        overwrite: Replace a file at out that this command did not write.
        devices: How many devices share the photos. The command's default, null, is every GPU.
        precision: "16-mixed" is fp16 on a GPU that is fast at it, and fp32 elsewhere.
        **options: Those of ``RefitOptions``, and of ``ModelOptions``.
    """
    described = ModelOptions.take(options)
    aim = RefitOptions(**options)
    saved = SavedModel.open(ckpt_path, device, described, devices, precision)
    network, checkpoint = saved.network.with_thresholds(thresholds), saved.checkpoint
    if obstacle := network.refit_obstacle():
        raise InputError(obstacle)
    if aim.rewind and network.starting_weights is None:
        raise InputError(f"Only timm's networks can be rewound. Refit {network.name} without it.")
    files = network.saver.files if network.saver else ()
    inputs = [ckpt_path, *(Path(ckpt_path, file) for file in files), pairs, aim.rewind]
    inputs += described.given().values()
    outputs = (
        Outputs("refit", Path(out).expanduser(), files, overwrite, inputs)
        if files
        else Outputs.file("refit", out, overwrite, inputs=inputs)
    )
    module = saved.data(data or {}, skewed=True)
    if not set(module.classes) & set(network.classes):
        raise InputError(
            describe_class_mismatch(network.name, network.classes, "the data", module.classes)
            + " Give the model's under the data's names, as --classes."
        )
    module.setup("fit")
    train, val = (saved.loader(module, role) for role in ("train", "val"))
    result = refit_network(network, train, val, pairs or network.pairs or None, aim)
    if checkpoint and result.changed:
        state = network.module.state_dict()
        new = {k: v.cpu() for k, v in state.items() if result.rewind or k.startswith("head.")}
        checkpoint = checkpoint.changed(new, pairs=result.pairs, scores={})
    writer = checkpoint or network.saver
    assert writer is not None
    with outputs.drafting() as draft:
        writer.write(draft if files else draft / outputs.names[0])
    return result
