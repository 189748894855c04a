"""What a run gets where its settings leave out the backbone, or the head's bias."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch

from lightning_debias.errors import InputError
from lightning_debias.recipes.layers import Layer, peek
from lightning_debias.recipes.recipe import Recipe

_DEFAULTS = {
    "trainer.max_epochs": 8,
    "model.backbone": "vit_small_patch14_dinov2.lvd142m",
    "model.frozen_stages": -1,
    "model.head": "lightning_debias.LocalHead",
    "model.lr": 3e-3,
    "model.schedule": "one_cycle",
    "data.batch_size": 32,
    "data.image_size": 224,
}
_ON_A_GPU = {"data.image_size": 448, "trainer.precision": "16-mixed"}
_HEADER_OF_0_2 = b"# lightning.pytorch=="
_WITH_OWN_BIAS = ("lightning_debias.LinearHead", "lightning_debias.SplitBiasedHead")


def completed(recipe: Recipe) -> Recipe:
    """Return a recipe on top of the default one if it names no backbone, or else as it is."""
    try:
        recipe["model"]  # Only the parser knows what a subclass or a nested config supplies.
    except InputError as error:
        if "model.backbone" not in str(error).partition("required")[2]:
            raise
    else:
        return recipe
    offered = recipe.parser.get_defaults()
    defaults = {name: value for name, value in _DEFAULTS.items() if name in offered}
    on_cpu = runs_on_cpu(replace(recipe, defaults=defaults)["trainer.accelerator"])
    return replace(recipe, defaults=defaults if on_cpu else defaults | _ON_A_GPU)


def inherited(recipe: Recipe, configs: Iterable[Path]) -> Layer:
    """Return what must lie under a recipe for it to go on as the runs with these configs began.

    In release 0.2 a named head took ``LinearHead``'s bias, which those runs' commands do not state.
    """
    old = (file for file in configs if file.read_bytes().startswith(_HEADER_OF_0_2))
    heads = (peek(str(file)).get("model", {}).get("head") or {} for file in old)
    others = (head for head in heads if head.get("class_path") not in _WITH_OWN_BIAS)
    if not any(head.get("init_args", {}).get("bias") is True for head in others):
        return {}
    default = recipe.parser.get_defaults().get("model.head.class_path", "")
    linear = {"model.head": {"class_path": default, "init_args": {"bias": True}}}
    return linear if default.endswith(".LinearHead") else {}


def describe_defaults(recipe: Recipe) -> str:
    """Say in a line what the defaults came to, under the user's settings."""
    head = (recipe["model.head.class_path"] or "its head").rpartition(".")[2]
    return (
        f"No --model.backbone is given, so the default recipe applies: {recipe['model.backbone']} "
        f"with {head}, {recipe['data.image_size']} px, max_epochs {recipe['trainer.max_epochs']}. "
        "`lightning fit --print_config` shows the rest."
    )


def runs_on_cpu(accelerator: object) -> bool:
    """Whether a Trainer with this ``accelerator`` would."""
    has_gpu = torch.cuda.device_count() > 0 or torch.backends.mps.is_available()
    return accelerator == "cpu" or (accelerator == "auto" and not has_gpu)
