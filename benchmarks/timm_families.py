"""Try one model of every timm family: each must work, or be refused by name with the reason.

A map works if it is the right way up: its top right must depend on the photo's top right more
than on the other corners. Any other error ends the script with status 1.

    python benchmarks/timm_families.py [FAMILY ...]
"""

import re
import sys
from collections import Counter
from collections.abc import Callable

import timm
import torch

from lightning_debias import InputError
from lightning_debias.data.photos.preprocessing import Preprocessing
from lightning_debias.network.backbone import Backbone

_SMALL = [
    "test",
    "zepto",
    "atto",
    "pico",
    "nano",
    "xx",
    "tiny",
    "_ti",
    r"_[tbs][01]?$",
    "xs",
    "small",
]


def small_model(family: str) -> str | None:
    """Return a family's smallest model, going by the names."""

    def size(name: str) -> tuple[int, list[int]]:
        word = next((n for n, mark in enumerate(_SMALL) if re.search(mark, name)), len(_SMALL))
        return word, [int(number) for number in re.findall(r"\d+", name)]

    return min(timm.list_models(module=family), key=size, default=None)


def check_freezing(name: str) -> None:
    """Freeze the stem, and then everything."""
    with torch.device("meta"):
        stem, whole = (list(Backbone(name, frozen_stages=n).parameters()) for n in (1, -1))
    assert 0 < sum(p.requires_grad for p in stem) < len(stem), "The stem is all, or nothing."
    assert not any(p.requires_grad for p in whole), "Some weights are not frozen."


def check_map(name: str) -> None:
    """Run an image through, and see where the map's top right comes from."""
    backbone = Backbone(name).eval().requires_grad_(False)
    size = Preprocessing.of(backbone).image_size
    images = torch.randn(1, 3, size, size, requires_grad=True)
    pooled, unpooled = backbone(images)
    assert pooled.shape == (1, backbone.out_features), f"Pooled to {tuple(pooled.shape)}."
    found = backbone.as_map(unpooled)
    assert found.shape[2] == found.shape[3] > 1, f"The map is {tuple(found.shape)}."
    corner = found[0, :, 0, -1]
    (gradient,) = torch.autograd.grad(corner @ torch.randn_like(corner), images)
    quarters = torch.nn.functional.adaptive_avg_pool2d(gradient.abs().sum(dim=1), 2).flatten()
    assert quarters.argmax() == 1, f"The quarters' gradients are {quarters.tolist()}."


def outcome(check: Callable[[str], None], name: str) -> tuple[str, str]:
    """Return "works", "refused" or "FAILS", and the reason."""
    torch.manual_seed(0)
    try:
        check(name)
    except InputError as error:
        return "refused" if name in str(error) else "FAILS", str(error)
    except Exception as error:
        return "FAILS", repr(error)
    return "works", ""


if __name__ == "__main__":
    counts = Counter[str]()
    for model in filter(None, map(small_model, sys.argv[1:] or timm.list_modules())):
        for part, test in {"freezing": check_freezing, "map": check_map}.items():
            verdict, reason = outcome(test, model)
            counts[f"{part} {verdict}"] += 1
            print(f"{model:40} {part:9} {verdict:8} {reason}", flush=True)
    print(dict(counts))
    sys.exit(any("FAILS" in key for key in counts))
