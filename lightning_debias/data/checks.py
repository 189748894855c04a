"""What is checked of the photos before a run starts."""

import filecmp
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from lightning_debias.data.cache import Parsed, cached
from lightning_debias.data.photos.decoding import open_photo
from lightning_debias.data.table import LabelTable
from lightning_debias.errors import InputError
from lightning_debias.runtime.progress import tracked


def missing_photos(table: LabelTable) -> list[Path]:
    """Return the photos that are not there."""
    return [path for path in table.paths if not _exists(path)]


def readable(table: LabelTable) -> torch.Tensor:
    """Return the (N,) mask of the photos that decode.

    They are all tried before training, so that every rank has the same photos and the same
    number of steps.
    """

    def try_all() -> Parsed:
        with ThreadPoolExecutor() as pool:
            results = tracked(pool.map(_decodes, table.paths), len(table), "Trying the photos")
            return Parsed([], [], np.fromiter(results, np.int8))

    return torch.from_numpy(cached(f"photos {len(table)}", table.paths, try_all).targets).bool()


def overlaps(train: LabelTable, other: LabelTable, name: str) -> list[str]:
    """Describe what would inflate the scores on ``other``: photos or groups seen in training."""
    by_name = defaultdict(list)
    for path in train.paths:
        by_name[path.name].append(path)
    paths = set(train.paths)
    photos = [
        path
        for path in other.paths
        # A copy keeps its name. Where many photos share one, the folder is their identity.
        if path in paths
        or (len(twins := by_name.get(path.name, [])) == 1 and _same_content(path, twins[0]))
    ]
    if photos:
        return [
            f"{len(photos):,} photos are in both train and {name}, such as {photos[0]}, so "
            f"{name} is inflated."
        ]
    if groups := sorted(set(train.groups or ()).intersection(other.groups or ()) - {""}):
        return [
            f"{len(groups):,} groups have photos in both train and {name}, such as "
            f"{groups[0]!r}, so {name} may be inflated."
        ]
    return []


def _exists(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # A name that is too long, or a folder that may not be entered.
        return False


def _same_content(first: Path, second: Path) -> bool:
    return _exists(first) and _exists(second) and filecmp.cmp(first, second, shallow=False)


def _decodes(path: Path) -> bool:
    try:
        with open_photo(path) as image:
            image.draft(None, (32, 32))  # A JPEG is read to its end, but at an eighth of its size.
            image.load()
    except InputError:
        return False
    return True
