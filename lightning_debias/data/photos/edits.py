"""Flips, Cutout and RandAugment on a batch of bytes, on any device.

Each photo's edits are drawn alone, on the CPU, in the order in which torchvision draws them. The
photos that drew the same edit then pass through it together. The result is Pillow's, byte for byte.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as V

_STRENGTH = 9 / 30  # RandAugment's usual magnitude.
_BLEND = float(torch.linspace(0, 0.9, 31)[9])  # 0.9 of that, as torchvision rounds it.


class Edit(NamedTuple):
    """One of ``RAND_AUGMENT``, or "flip", and its direction."""

    name: str
    sign: int = 1


class Hole(NamedTuple):
    """The centre and the colour of Cutout's box."""

    x: int
    y: int
    red: int
    green: int
    blue: int


FLIP = Edit("flip")
_MOVES = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")
_BLENDS = ("brightness", "colour", "contrast", "sharpness")
RAND_AUGMENT = ("identity", *_MOVES, *_BLENDS, "posterize", "solarize", "autocontrast", "equalize")


def cutout(image: Image.Image) -> Image.Image:
    """Paint a box half the image's width and height, centred anywhere, in a random colour."""
    x, y, *colour = draw_hole(*image.size)
    dx, dy = image.width // 4, image.height // 4
    image = image.copy()
    image.paste(tuple(colour), (x - dx, y - dy, x + dx, y + dy))
    return image


def draw_hole(width: int, height: int) -> Hole:
    """Draw Cutout's box."""
    x, y = (int(torch.randint(side, ())) for side in (width, height))
    return Hole(x, y, *torch.randint(256, (3,)).tolist())


def draw_edit() -> Edit:
    """Draw one of RandAugment's edits."""
    name = RAND_AUGMENT[int(torch.randint(len(RAND_AUGMENT), ()))]
    is_signed = name in _MOVES or name in _BLENDS
    return Edit(name, -1 if is_signed and torch.rand(()) <= 0.5 else 1)


def paint_holes(pixels: Tensor, holes: Sequence[Hole]) -> Tensor:
    """Return (B, 3, S, S) bytes with a box of half the side painted on each photo."""
    size, drawn = pixels.shape[-1], torch.tensor(holes, device=pixels.device)
    away = torch.arange(size, device=pixels.device) - drawn[:, :2, None]
    columns, rows = ((away >= -(size // 4)) & (away < size // 4)).unbind(dim=1)
    inside = rows[:, None, :, None] & columns[:, None, None, :]
    return torch.where(inside, drawn[:, 2:, None, None].to(pixels.dtype), pixels)


def apply_edits(pixels: Tensor, edits: Sequence[Edit | None]) -> Tensor:
    """Return (B, 3, S, S) bytes after one edit each, or none. The input is left as it is."""
    groups: dict[Edit | None, list[int]] = {}
    for row, edit in enumerate(edits):
        groups.setdefault(edit, []).append(row)
    if len(groups) == 1:
        return _edited(pixels, edits[0])
    order = torch.tensor([row for rows in groups.values() for row in rows], device=pixels.device)
    parts = pixels[order].split([len(rows) for rows in groups.values()])
    return torch.cat(list(map(_edited, parts, groups)))[order.argsort()]


def _edited(pixels: Tensor, edit: Edit | None) -> Tensor:
    if edit is None or edit.name == "identity":
        return pixels
    if edit.name in _MOVES:
        sources, is_filled = _sources(edit, pixels.shape[-1], pixels.device)
        return (pixels.flatten(2)[:, :, sources] * is_filled).view(pixels.shape)
    if edit.name in _BLENDS:
        base = _without(edit.name, pixels.float())
        blend = (pixels - base).mul_(1 + _BLEND * edit.sign).add_(base)
        return blend.clamp_(0, 255).to(torch.uint8)
    match edit.name:
        case "flip":
            pixels = pixels.flip(-1)
        case "posterize":
            pixels = V.posterize(pixels, 8 - round(4 * _STRENGTH))
        case "solarize":
            pixels = V.solarize(pixels, math.ceil(255 * (1 - _STRENGTH)))
        case "autocontrast":
            pixels = _stretched(pixels)
        case "equalize":
            pixels = V.equalize(pixels)
    return pixels


# torchvision's kernels for the next two round otherwise than Pillow, and so than a single photo.
def _without(quality: str, levels: Tensor) -> Tensor:
    """Return photos with no brightness, colour, contrast or sharpness."""
    if quality == "brightness":
        return levels.new_zeros(())
    if quality == "sharpness":
        inner = levels[..., 1:-1, 1:-1]
        inner.copy_(((F.avg_pool2d(levels, 3, 1, divisor_override=1) + 4 * inner) / 13).round_())
        return levels
    red, green, blue = levels.split(1, dim=1)
    grey: Tensor = ((19595 * red + 38470 * green + 7471 * blue + 32768) / 65536).floor_()
    if quality == "colour":
        return grey
    return (grey.mean(dim=(2, 3), keepdim=True, dtype=torch.float64) + 0.5).floor_().float()


def _stretched(pixels: Tensor) -> Tensor:
    """Return photos in which each channel runs from 0 to 255, unless it is flat."""
    low, high = (end.double() for end in pixels.flatten(2).aminmax(dim=2, keepdim=True))
    levels = torch.arange(256, device=pixels.device)
    scale = torch.full_like(low, 255) / (high - low)
    table = torch.where(high > low, levels * scale - low * scale, levels).clamp_(0, 255)
    return table.to(torch.uint8).gather(2, pixels.flatten(2).long()).view(pixels.shape)


@lru_cache(maxsize=4 * len(_MOVES))
def _sources(edit: Edit, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the pixel that a move brings to each place, and whether it brings any.

    Pillow moves a picture of the pixels' numbers once, so that a batch needs only a look-up.
    """
    numbers = Image.fromarray(np.arange(1, size**2 + 1, dtype=np.int32).reshape(size, size))
    amount, axis = _STRENGTH * edit.sign, [edit.name.endswith(end) for end in "xy"]
    if edit.name == "rotate":
        moved = V.rotate(numbers, 30 * amount)
    elif edit.name.startswith("shear"):
        shear = [math.degrees(math.atan(0.3 * amount)) * along for along in axis]
        moved = V.affine(numbers, 0, [0, 0], 1, shear, center=[0, 0])
    else:
        shift = [int(150 / 331 * size * amount) * along for along in axis]
        moved = V.affine(numbers, 0, shift, 1, [0, 0])
    found = torch.from_numpy(np.array(moved, np.int64)).flatten().to(device)
    return (found - 1).clamp(min=0), found > 0
