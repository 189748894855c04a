"""Small pictures that a page carries inside itself."""

import base64
import io

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

_PHOTO_SIDE, _MAP_SIDE = 400, 224
_HEAT = np.array([255, 214, 10], np.float32)


def as_picture(pixels: Tensor) -> Image.Image:
    """Return (3, H, W) or (1, H, W) values from 0 to 1 as a picture."""
    values = (pixels.clamp(0, 1) * 255).round().byte().expand(3, -1, -1)
    return Image.fromarray(values.permute(1, 2, 0).numpy())


def thumbnail(image: Image.Image) -> str:
    """Return a small copy as a data URL."""
    buffer = io.BytesIO()
    small = image.copy()
    small.thumbnail((_PHOTO_SIDE, _PHOTO_SIDE))
    small.save(buffer, "JPEG", quality=65)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def overlay(image: Image.Image, heat: Tensor) -> str:
    """Return a dimmed grey copy, lit in yellow where an (H, W) map is high."""
    image = ImageOps.contain(image.convert("L"), (_MAP_SIDE, _MAP_SIDE))
    heat = heat.float() - heat.min()
    scaled = Image.fromarray((heat / heat.max().clamp(min=1e-12)).numpy())
    light = (
        np.asarray(scaled.resize(image.size, Image.Resampling.BICUBIC)).clip(0, 1)[..., None] ** 2
    )
    grey = np.asarray(image, np.float32)[..., None]
    mixed = 0.55 * grey * (1 - light) + light * (0.45 * grey + 0.55 * _HEAT)
    return thumbnail(Image.fromarray(mixed.astype(np.uint8)))
