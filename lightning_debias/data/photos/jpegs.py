"""JPEG files that travel as they are, and are decoded and scaled on the device."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import rank_zero_warn
from PIL import ExifTags, Image
from torch import Tensor

from lightning_debias.data.photos.decoding import load_photo, open_photo
from lightning_debias.data.photos.transforms import Pipeline, Plan

_MOST_PIXELS = 2_000_000  # A batch is on the device at full size. This keeps it to 6 MB a photo.
_END = b"\xff\xd9"
_WITH_DECODER = ((8, 0), (9, 0), (10, 0))  # A100 and A30, H100 and H200, B200.


class Jpeg(NamedTuple):
    """A file's place, its bytes, and the size of its photo."""

    path: Path
    data: Any
    height: int
    width: int


def has_decoder(device: torch.device) -> bool:
    """Whether a device decodes in hardware. Other cards take the time from the network."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) in _WITH_DECODER


def load_undecoded(path: Path) -> Jpeg | Image.Image:
    """Return a whole, upright JPEG in ordinary colour as its bytes, and any other photo decoded."""
    with open_photo(path) as file:
        is_plain = (file.format, file.mode) == ("JPEG", "RGB") and not file.info.get("progressive")
        is_plain = is_plain and file.getexif().get(ExifTags.Base.Orientation, 1) == 1
        data = path.read_bytes() if is_plain and file.width * file.height <= _MOST_PIXELS else b""
        if data.endswith(_END):
            values = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            return Jpeg(path, values, file.height, file.width)
    return load_photo(path)


def cut_jpegs(
    jpegs: Sequence[Jpeg], plans: Sequence[Plan], pipeline: Pipeline, device: torch.device
) -> Tensor:
    """Return the (B, 3, S, S) bytes that ``Pipeline.cut`` would give, but for rounding."""
    try:
        photos = _decoded([jpeg.data for jpeg in jpegs], device)
    except RuntimeError as error:  # It names no file. Pillow reads them all, or names one.
        cut = [pipeline.cut(load_photo(j.path), plan) for j, plan in zip(jpegs, plans, strict=True)]
        rank_zero_warn(
            f"{device} cannot decode some JPEGs, so their batches are slow. Try "
            f"--data.decode_on workers. ({error})"
        )
        return torch.stack(cut).to(device)
    squares, mode = [], pipeline.steps.interpolation
    for photo, plan in zip(photos, plans, strict=True):
        top, left, height, width = plan.part
        part = photo[None, :, top : top + height, left : left + width].float()
        scaled = F.interpolate(part, plan.scaled, mode=mode, antialias=True)
        squares.append(pipeline.square(scaled[0], plan))
    return torch.stack(squares).round_().clamp_(0, 255).to(torch.uint8)


def _decoded(files: list[Tensor], device: torch.device) -> list[Tensor]:
    try:
        from torchvision.io import decode_jpeg
    except ImportError:  # torchvision is handing its decoders on.
        from torchcodec.decoders import decode_jpeg
    photos: list[Tensor] = decode_jpeg(files, mode="RGB", device=device)
    return photos
