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
from torchvision.tv_tensors import BoundingBoxes

from lightning_debias.data.photos.levels import in_range
from lightning_debias.data.photos.preprocessing import Preprocessing

Augment = Literal["none", "flip", "cutout_randaugment", "random_crop", "random_resized_crop"]
Transform = Callable[[Image.Image | Tensor], Tensor]

CROPPING_AUGMENTS = ("random_crop", "random_resized_crop")


def build_transform(preprocessing: Preprocessing, augment: Augment = "none") -> "Pipeline":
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
        "random_resized_crop": [_ResizedCrop(size, preprocessing.interpolation)],
    }[augment]
    mean, std = (torch.tensor(rgb).view(3, 1, 1) for rgb in (preprocessing.mean, preprocessing.std))
    flips = augment not in ("none", "cutout_randaugment")
    window = partial(in_range, pixel_range=preprocessing.pixel_range)
    return Pipeline([window, *steps], flips, 1 / (255 * std), mean / std)


def scaling(preprocessing: Preprocessing, crops: bool) -> Any:
    """Return the step that scales a photo: to the square, or to the short side if it ``crops``."""
    size = preprocessing.short_side if crops else (preprocessing.image_size,) * 2
    return v2.Resize(size, InterpolationMode(preprocessing.interpolation))


@dataclass
class Pipeline:
    """The steps from a photo to a normalised tensor."""

    steps: list[Any]
    flips: bool
    factor: Tensor
    shift: Tensor

    def __call__(self, image: Image.Image | Tensor) -> Tensor:
        """Return the (3, S, S) tensor."""
        for step in self.steps:
            image = step(image)
        return self._finish(image)[0]

    def with_boxes(self, image: Image.Image | Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
        """Also move (K, 4) lefts, tops, rights and bottoms, which are fractions of the picture."""
        height, width = v2.functional.get_size(image)
        pixels = edges * torch.tensor([width, height] * 2)
        boxes = BoundingBoxes(pixels, format="XYXY", canvas_size=(height, width))
        for step in self.steps:
            moves = isinstance(step, v2.Transform | _ResizedCrop)
            image, boxes = step(image, boxes) if moves else (step(image), boxes)
        result, is_flipped = self._finish(image)
        boxes = v2.functional.horizontal_flip(boxes) if is_flipped else boxes
        return result, boxes.as_subclass(Tensor) / result.shape[-1]

    def _finish(self, image: Image.Image | Tensor) -> tuple[Tensor, bool]:
        pixels = _as_bytes(image)
        if pixels.dtype != torch.uint8:
            pixels = 255 * v2.functional.to_dtype(pixels, scale=True)
        pixels = pixels.to(torch.float32, memory_format=torch.contiguous_format)
        is_flipped = self.flips and bool(torch.rand(1) < 0.5)
        pixels = pixels.flip(-1) if is_flipped else pixels
        return pixels.mul_(self.factor).sub_(self.shift), is_flipped


@dataclass
class _ResizedCrop:
    size: int
    interpolation: str

    def __call__(self, image: Any, boxes: BoundingBoxes | None = None) -> Any:
        window = RandomResizedCrop.get_params(image, (0.08, 1.0), (3 / 4, 4 / 3))
        shape = (self.size, self.size)
        part = self._scaled(v2.functional.crop(image, *window), shape)
        return part if boxes is None else (part, v2.functional.resized_crop(boxes, *window, shape))

    def _scaled(self, part: Any, shape: tuple[int, int]) -> Any:
        mode = self.interpolation
        if mode not in ("bilinear", "bicubic"):
            return v2.functional.resize(_as_picture(part), shape, InterpolationMode(mode))
        # With these filters torch scales bytes as Pillow does, but for rounding, and much faster.
        pixels = part if isinstance(part, Tensor) else _padded_bytes(part)
        return F.interpolate(pixels[None], shape, mode=mode, antialias=True)[0, :3]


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
