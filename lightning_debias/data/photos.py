"""Find photos, and decode them as a viewer shows them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from lightning_debias.errors import InputError

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"}
# Listed although Pillow alone cannot open them, so that they are reported and not passed over.
_SUFFIXES |= {".heic", ".heif"}


def find_photos(folder: Path) -> list[Path]:
    """Return the photos in a folder and below it, sorted, without hidden files and folders."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    photos = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in _SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not photos:
        raise InputError(f"Found no photos in {folder} ({', '.join(sorted(_SUFFIXES))}).")
    return photos


def load_photo(path: Path) -> Image.Image:
    """Decode a photo to upright 8-bit RGB, with any transparency shown over white."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the photo {path}: {error}") from error
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips at 255 instead of scaling.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
