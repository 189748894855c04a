"""Real photos and pretrained weights. docs/development.md describes the folder."""

import json

import pytest

from lightning_debias.data import read_labels
from tests.helpers import EXAMPLES, QUIET, read_csv, run_cli


@pytest.mark.parametrize(
    ("split", "images", "positives", "unlabelled"),
    [("train", 2000, 5759, 27), ("val", 1000, 2884, 6)],
)
def test_coco_2014(split, images, positives, unlabelled, real_data):
    table = read_labels(real_data / "coco", split)
    assert table.targets.shape == (images, 80)
    assert table.targets.sum() == positives
    assert (~table.targets.any(dim=1)).sum() == unlabelled
    assert all(path.is_file() for path in table.paths)


@pytest.mark.parametrize(
    "key",
    [
        *(f"coco2017/annotations/instances_{split}2017.json" for split in ("train", "val")),
        *(f"voc2007:{split}" for split in ("train", "val", "trainval", "test")),
    ],
)
def test_publishers_files(key, real_data):
    expected = json.loads((real_data / "formats/EXPECTED.json").read_text())[key]
    path, _, split = key.partition(":")
    table = read_labels(real_data / "formats" / path, split or None)
    counts = zip(table.classes, (table.targets == 1).sum(dim=0).tolist(), strict=True)
    assert table.classes == expected["classes"]
    assert {name: count for name, count in counts if count} == expected["positives_per_class"]
    assert (table.targets == -1).sum() == expected.get("n_difficult_only", 0)
    assert len(table) == expected["n_images"]
    for row, end in ((0, "first"), (-1, "last")):
        labels = [table.classes[c] for c in (table.targets[row] == 1).nonzero()]
        assert {"image": table.paths[row].name, "labels": labels} == expected[end]


@pytest.mark.parametrize(("name", "floor"), [("coco", 0.25), ("voc", 0.55)])
def test_ccd_learns_real_photos(name, floor, real_data):
    run_cli(
        f"fit --config {EXAMPLES}/ccd_coco.yaml --config {EXAMPLES}/small.yaml {QUIET}",
        f"--data.root {real_data / name} --trainer.max_epochs 3",
        "--trainer.check_val_every_n_epoch 3",
    )
    rows = read_csv("lightning_logs/version_0/metrics.csv")
    (score,) = (float(row["val/mAP"]) for row in rows if row["val/mAP"])
    assert score > floor
