"""An image classifier of the transformers library, in a folder or on the hub."""

from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from lightning_debias.errors import InputError, some
from lightning_debias.network.loaders.outside import OutsideModel
from lightning_debias.network.network import Saver

_FILES = ("config.json", "model.safetensors", "preprocessor_config.json")


def read_transformers(source: Path | str) -> OutsideModel:
    """Open a folder, or a name on the hub. Code that comes with a model is never run."""
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            f"{source} is a transformers model: pip install 'lightning_debias[transformers]'."
        ) from error
    library: Any = transformers
    name, _, revision = (source, "", "") if isinstance(source, Path) else source.partition("@")
    safely = {"revision": revision or "main", "trust_remote_code": False}
    try:
        module, loading = library.AutoModelForImageClassification.from_pretrained(
            name, weights_only=True, output_loading_info=True, **safely
        )
        processor = library.AutoImageProcessor.from_pretrained(name, **safely)
    except Exception as error:  # The library's and the hub's errors share no narrower base.
        reason = str(error).partition("\n")[0]
        raise InputError(f"Cannot load {source} as an image classifier: {reason}") from error
    if missing := sorted(loading["missing_keys"]):  # The library would leave them random.
        raise InputError(f"{source} is not a trained classifier: it lacks {some(missing)}.")
    config = module.config
    if config.problem_type == "regression":
        raise InputError(f"{source} was trained for regression, so it has no classes.")

    def write(folder: Path) -> None:
        module.save_pretrained(folder, max_shard_size="1000GB")
        processor.save_pretrained(folder)

    names = [config.id2label[index] for index in range(config.num_labels)]
    is_multilabel = config.problem_type == "multi_label_classification" or len(names) == 1
    return OutsideModel(
        source.absolute().name if isinstance(source, Path) else source,
        module.eval(),
        Saver(write, _FILES),
        _nearest_config(processor),
        partial(_process, processor),
        classes=None if names[0] == "LABEL_0" else names,
        task="multilabel" if is_multilabel else "multiclass",
    )


def _process(processor: Any, photo: Image.Image | Tensor) -> Tensor:
    pixels: Tensor = processor(photo, return_tensors="pt")["pixel_values"][0]
    return pixels


def _nearest_config(processor: Any) -> dict[str, Any]:
    """Describe a processor in timm's terms, for the options that change one of its steps."""
    stated = vars(type(processor)) | vars(processor)
    if "data_config" in stated:  # It wraps a timm model.
        return dict(stated["data_config"])
    shape = _process(processor, Image.new("RGB", (320, 240))).shape
    crops = stated.get("do_center_crop") or stated.get("crop_pct")
    normalises = stated.get("do_normalize")
    return {
        "input_size": tuple(shape),
        "interpolation": "bicubic"
        if stated.get("resample") == Image.Resampling.BICUBIC
        else "bilinear",
        "crop_mode": "center" if crops else "squash",
        "crop_pct": stated.get("crop_pct") if crops else 1.0,
        "mean": stated["image_mean"] if normalises else (0.0, 0.0, 0.0),
        "std": stated["image_std"] if normalises else (1.0, 1.0, 1.0),
    }
