"""Where each class is in a photo, from COCO's masks or else its boxes."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as rle

from lightning_debias.data.readers.coco_json import plain_id
from lightning_debias.files.documents import load_json


class Regions:
    """The outlines in a few photos. The rest of each file is dropped as it is read.

    Args:
        files: COCO JSON files.
        ids: The image id of each photo that will be asked for.
    """

    def __init__(self, files: Sequence[Path], ids: Mapping[Path, str]) -> None:
        self._ids = ids
        self._objects: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
        self._sizes: dict[str, tuple[int, int]] = {}
        for file in files:
            self._add(file, set(ids.values()))

    def _add(self, file: Path, wanted: Collection[str]) -> None:
        def slim(record: dict[str, Any]) -> Any:
            skipped = "image_id" in record and str(plain_id(record["image_id"])) not in wanted
            return None if skipped else record

        content = load_json(file, slim)
        names = {plain_id(c["id"]): str(c["name"]).strip() for c in content["categories"]}
        for record in filter(None, content["annotations"]):
            key = str(plain_id(record["image_id"])), names[plain_id(record["category_id"])]
            self._objects[key].append(record)
        for image in content["images"]:
            if image.get("width") and image.get("height"):
                self._sizes[str(plain_id(image["id"]))] = int(image["width"]), int(image["height"])

    def mask(self, photo: Path, name: str, size: tuple[int, int]) -> NDArray[np.uint8] | None:
        """Return a class's (H, W) mask, or None. ``size`` serves if the file states none."""
        width, height = self._sizes.get(self._ids[photo], size)
        shapes = []
        for record in self._objects[self._ids[photo], name]:
            outline, box = record.get("segmentation"), record.get("bbox")
            if isinstance(outline, dict):
                is_plain = isinstance(outline["counts"], list)
                code = rle.frPyObjects(outline, *outline["size"]) if is_plain else outline
                shapes += [code] if list(code["size"]) == [height, width] else []
            elif polygons := [p for p in outline or () if isinstance(p, list) and len(p) >= 6]:
                shapes += rle.frPyObjects(polygons, height, width)
            elif box and len(box) == 4:
                shapes += rle.frPyObjects(np.array([box], np.float64), height, width)
        return np.asarray(rle.decode(rle.merge(shapes))) if shapes else None
