"""Preprocessing, and both papers' augmentations."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

from lightning_debias.preprocessing import Preprocessing

Augment = Literal["none", "flip", "cutout_randaugment", "random_crop", "random_resized_crop"]
Transform = Callable[[Image.Image], Tensor]

CROPPING_AUGMENTS = ("random_crop", "random_resized_crop")


def build_transform(preprocessing: Preprocessing, augment: Augment = "none") -> Transform:
    """Return the function from an RGB photo to a normalised (3, S, S) tensor."""
    size = preprocessing.image_size
    mode = InterpolationMode(preprocessing.interpolation)
    short_side = v2.Resize(preprocessing.short_side, mode)
    flip = v2.RandomHorizontalFlip()
    fitted: list[Any] = [short_side, v2.CenterCrop(size)]
    if preprocessing.resize == "squash":
        fitted = [v2.Resize((size, size), mode)]
    steps = {
        "none": fitted,
        "flip": [*fitted, flip],
        "cutout_randaugment": [*fitted, cutout, v2.RandAugment()],
        "random_crop": [short_side, v2.RandomCrop(size), flip],
        "random_resized_crop": [v2.RandomResizedCrop(size, interpolation=mode), flip],
    }[augment]
    to_float = [v2.PILToTensor(), v2.ConvertImageDtype(torch.float32)]
    normalise = v2.Normalize(preprocessing.mean, preprocessing.std, inplace=True)
    transform: Transform = v2.Compose([*steps, *to_float, normalise])
    return transform


def cutout(image: Image.Image) -> Image.Image:
    """Paint a box half the image's width and height, centred anywhere, in a random colour."""
    x, y = (int(torch.randint(side, ())) for side in image.size)
    dx, dy = image.width // 4, image.height // 4
    image = image.copy()
    image.paste(tuple(torch.randint(256, (3,)).tolist()), (x - dx, y - dy, x + dx, y + dy))
    return image
