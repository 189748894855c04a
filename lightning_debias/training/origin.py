"""The weights from which a model's backbone started."""

from pathlib import Path

from torch import Tensor

from lightning_debias.errors import InputError
from lightning_debias.network.backbone import Backbone
from lightning_debias.training.classifier import MultiLabelClassifier
from lightning_debias.training.loading import load_model


def starting_weights(model: MultiLabelClassifier, file: str | None = None) -> dict[str, Tensor]:
    """Return them under the model's names. There are none if they were random.

    Args:
        model: Its checkpoint says where they came from.
        file: timm's weights or one of our checkpoints, to take instead.
    """
    name, weights = model.started_from["backbone"], file or model.started_from["weights"]
    if not weights:
        return {}
    size = model.preprocessing.image_size
    try:
        if isinstance(weights, str) and Path(weights).suffix == ".ckpt":
            backbone = load_model(weights).backbone
            backbone.resize(size)
        else:
            backbone = Backbone(name, weights, size, args=model.backbone.args)
    except InputError as error:
        raise InputError(
            f"rewind needs the weights that training started from, and takes their file in place "
            f"of true. {error}"
        ) from error
    return backbone.state_dict(prefix="backbone.")
