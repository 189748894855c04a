"""Preprocessing, and both papers' augmentations.

A photo goes through three steps. All that is random is drawn into a ``Plan``. The photo is then
cut to a square of bytes, which a worker can do. The rest is done to a batch, on any device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms.v2 import RandAugment
from torchvision.transforms.v2 import functional as V

from lightning_debias.data.photos.edits import (
    FLIP,
    Edit,
    Hole,
    apply_edits,
    cutout,
    draw_edit,
    draw_hole,
    paint_holes,
)
from lightning_debias.data.photos.levels import in_range
from lightning_debias.data.photos.preprocessing import Preprocessing

Augment = Literal["none", "flip", "cutout_randaugment", "random_crop", "random_resized_crop"]
Transform = Callable[[Image.Image | Tensor], Tensor]

CROPPING_AUGMENTS = ("random_crop", "random_resized_crop")
TORCH_FILTERS = ("bilinear", "bicubic")
"""With these, torch scales a photo as Pillow does, but for rounding."""


class Plan(NamedTuple):
    """What is done to one photo.

    Attributes:
        part: The top, left, height and width of what is scaled.
        scaled: The height and width that it gets.
        corner: The top and left of the square that is then kept.
        hole: Cutout's box, if it has one.
        changes: What follows, in order. None is no change.
    """

    part: tuple[int, int, int, int]
    scaled: tuple[int, int]
    corner: tuple[int, int]
    hole: Hole | None = None
    changes: tuple[Edit | None, ...] = ()


def build_transform(preprocessing: Preprocessing, augment: Augment = "none") -> "Pipeline":
    """Return the function from an RGB photo, or its (3, H, W) bytes, to a normalised tensor."""
    return Pipeline(preprocessing, augment)


def scaled_size(steps: Preprocessing, height: int, width: int, crops: bool) -> tuple[int, int]:
    """Return a photo's size once scaled: to the square, or to the short side if it ``crops``."""
    if not crops:
        return steps.image_size, steps.image_size
    short = min(height, width)
    return steps.short_side * height // short, steps.short_side * width // short


@dataclass(frozen=True)
class Pipeline:
    """The steps from a photo to a normalised tensor."""

    steps: Preprocessing
    augment: Augment

    def __call__(self, image: Image.Image | Tensor) -> Tensor:
        """Return the (3, S, S) tensor."""
        is_edited = self.augment == "cutout_randaugment"
        plan = (replace(self, augment="none") if is_edited else self).plan(*V.get_size(image))
        pixels = self.cut(image, plan)
        if is_edited:  # Pillow edits a single photo twice as fast, with the same result.
            pixels = V.pil_to_tensor(RandAugment()(cutout(V.to_pil_image(pixels))))
        return self.finish(pixels[None], [plan])[0]

    def plan(self, height: int, width: int) -> Plan:
        """Draw what is to be done to a photo of this size, from torch's random numbers."""
        size, augment, part = self.steps.image_size, self.augment, (0, 0, height, width)
        crops = self.steps.resize == "crop" or augment == "random_crop"
        scaled = scaled_size(self.steps, height, width, crops)
        if augment == "random_resized_crop":
            shape = torch.empty(()).expand(1, height, width)
            part = RandomResizedCrop.get_params(shape, (0.08, 1.0), (3 / 4, 4 / 3))
            scaled = (size, size)
        spare = [side - size for side in scaled]
        top, left = (
            int(torch.randint(room + 1, ()))
            if room and augment == "random_crop"
            else round(room / 2)
            for room in spare
        )
        plan = Plan(part, scaled, (top, left))
        if augment == "cutout_randaugment":
            hole = draw_hole(size, size)
            return plan._replace(hole=hole, changes=(draw_edit(), draw_edit()))
        if augment == "none":
            return plan
        return plan._replace(changes=(FLIP if torch.rand(1) < 0.5 else None,))

    def cut(self, image: Image.Image | Tensor, plan: Plan) -> Tensor:
        """Return the plan's (3, S, S) square of a photo, as bytes unless it is other numbers."""
        part, mode = in_range(image, self.steps.pixel_range), self.steps.interpolation
        if list(plan.part[2:]) != V.get_size(part):
            part = V.crop(part, *plan.part)
        if self.augment == "random_resized_crop" and mode in TORCH_FILTERS:  # Much faster so.
            pixels = part if isinstance(part, Tensor) else _padded_bytes(part)
            return F.interpolate(pixels[None], plan.scaled, mode=mode, antialias=True)[0, :3]
        if isinstance(part, Tensor) and self.augment == "random_resized_crop":
            part = V.to_pil_image(part)
        scaled = V.resize(part, plan.scaled, InterpolationMode(mode))
        return self.square(scaled if isinstance(scaled, Tensor) else V.pil_to_tensor(scaled), plan)

    def square(self, scaled: Tensor, plan: Plan) -> Tensor:
        """Return the (3, S, S) that a plan keeps of its scaled part."""
        (top, left), size = plan.corner, self.steps.image_size
        return scaled[:, top : top + size, left : left + size]

    def finish(self, pixels: Tensor, plans: Sequence[Plan]) -> Tensor:
        """Return (B, 3, S, S) squares edited and normalised, on the device that they are on."""
        if holes := [plan.hole for plan in plans if plan.hole]:
            pixels = paint_holes(pixels, holes)
        for changes in zip(*(plan.changes for plan in plans), strict=True):
            pixels = apply_edits(pixels, changes)
        if pixels.dtype != torch.uint8:
            pixels = 255 * V.to_dtype(pixels, scale=True)
        # A user's network may call view on what it is given, so the layout is the ordinary one.
        images = pixels.to(torch.float32, memory_format=torch.contiguous_format)
        factor, shift = self._normalisation.to(images.device)
        return images.mul_(factor).sub_(shift)

    @cached_property
    def _normalisation(self) -> Tensor:
        mean, std = torch.tensor([self.steps.mean, self.steps.std]).view(2, 3, 1, 1)
        return torch.stack([1 / (255 * std), mean / std])

    def moved(self, edges: Tensor, size: Sequence[int], plan: Plan) -> Tensor:
        """Return where a plan puts (K, 4) lefts, tops, rights and bottoms, given as fractions."""
        top, left, *sides = plan.part
        photo, start, part, scaled, corner = (
            torch.tensor([x, y, x, y])
            for y, x in (size, (top, left), sides, plan.scaled, plan.corner)
        )
        edges = ((edges * photo - start) * scaled / part - corner) / self.steps.image_size
        edges = edges.clamp(0, 1)
        if FLIP in plan.changes:
            edges[:, [0, 2]] = 1 - edges[:, [2, 0]]
        return edges


def _padded_bytes(image: Image.Image) -> Tensor:
    """Return (4, H, W) bytes. Both Pillow and torch's scaling work in this layout."""
    values = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    return values.view(image.height, image.width, 4).permute(2, 0, 1)
