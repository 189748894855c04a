"""Preprocessing, and both papers' augmentations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode, RandomResizedCrop, v2

from lightning_debias.data.photos.levels import in_range
from lightning_debias.data.photos.preprocessing import Preprocessing

Augment = Literal["none", "flip", "cutout_randaugment", "random_crop", "random_resized_crop"]
Transform = Callable[[Image.Image | Tensor], Tensor]

CROPPING_AUGMENTS = ("random_crop", "random_resized_crop")


def build_transform(preprocessing: Preprocessing, augment: Augment = "none") -> Transform:
    """Return the function from an RGB photo, or its (3, H, W) bytes, to a normalised tensor."""
    size = preprocessing.image_size
    crops = preprocessing.resize == "crop" or augment == "random_crop"
    scale = scaling(preprocessing, crops)
    fitted: list[Any] = [scale, v2.CenterCrop(size)] if crops else [scale]
    steps = {
        "none": fitted,
        "flip": fitted,
        "cutout_randaugment": [*fitted, _as_picture, cutout, v2.RandAugment()],
        "random_crop": [scale, v2.RandomCrop(size)],
        "random_resized_crop": [partial(_random_resized_crop, size, preprocessing.interpolation)],
    }[augment]
    mean, std = (torch.tensor(rgb).view(3, 1, 1) for rgb in (preprocessing.mean, preprocessing.std))
    flips = augment not in ("none", "cutout_randaugment")
    window = partial(in_range, pixel_range=preprocessing.pixel_range)
    return _Pipeline([window, *steps], flips, 1 / (255 * std), mean / std)


def scaling(preprocessing: Preprocessing, crops: bool) -> Any:
    """Return the step that scales a photo: to the square, or to the short side if it ``crops``."""
    size = preprocessing.short_side if crops else (preprocessing.image_size,) * 2
    return v2.Resize(size, InterpolationMode(preprocessing.interpolation))


@dataclass
class _Pipeline:
    steps: list[Any]
    flips: bool
    factor: Tensor
    shift: Tensor

    def __call__(self, image: Image.Image | Tensor) -> Tensor:
        for step in self.steps:
            image = step(image)
        pixels = _as_bytes(image)
        if pixels.dtype != torch.uint8:
            pixels = 255 * v2.functional.to_dtype(pixels, scale=True)
        pixels = pixels.to(torch.float32, memory_format=torch.contiguous_format)
        if self.flips and torch.rand(1) < 0.5:
            pixels = pixels.flip(-1)
        return pixels.mul_(self.factor).sub_(self.shift)


def _random_resized_crop(size: int, interpolation: str, image: Any) -> Any:
    box = RandomResizedCrop.get_params(image, (0.08, 1.0), (3 / 4, 4 / 3))
    part, shape = v2.functional.crop(image, *box), (size, size)
    if interpolation not in ("bilinear", "bicubic"):
        return v2.functional.resize(_as_picture(part), shape, InterpolationMode(interpolation))
    # With these filters torch scales bytes as Pillow does, but for rounding, and much faster.
    pixels = part if isinstance(part, Tensor) else _padded_bytes(part)
    return F.interpolate(pixels[None], shape, mode=interpolation, antialias=True)[0, :3]


def _padded_bytes(image: Image.Image) -> Tensor:
    """Return (4, H, W) bytes. Both Pillow and torch's scaling work in this layout."""
    values = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    return values.view(image.height, image.width, 4).permute(2, 0, 1)


def _as_bytes(image: Image.Image | Tensor) -> Tensor:
    return image if isinstance(image, Tensor) else _padded_bytes(image)[:3]


def _as_picture(image: Image.Image | Tensor) -> Image.Image:
    return Image.fromarray(image.permute(1, 2, 0).numpy()) if isinstance(image, Tensor) else image


def cutout(image: Image.Image) -> Image.Image:
    """Paint a box half the image's width and height, centred anywhere, in a random colour."""
    x, y = (int(torch.randint(side, ())) for side in image.size)
    dx, dy = image.width // 4, image.height // 4
    image = image.copy()
    image.paste(tuple(torch.randint(256, (3,)).tolist()), (x - dx, y - dy, x + dx, y + dy))
    return image
