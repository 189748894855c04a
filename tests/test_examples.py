"""Every shipped YAML, through the real CLI."""

import logging

import pytest
import timm
import yaml

from lightning_debias import CCDHead, InterventionalHead, LinearHead, load_model
from tests.helpers import EXAMPLES, QUIET, read_csv, run_cli

RUN = "lightning_logs/version_0"
# The recipes keep their own backbones and image sizes; only widths and depths shrink.
RESNET = '{"layers":[1,1,1,1],"channels":[4,4,4,4]}'
VIT = '{"embed_dim":16,"depth":1,"num_heads":1}'
SWIN = '{"embed_dim":4,"depths":[1,1,1,1],"num_heads":[1,1,1,1]}'
OVERLAYS = {
    "": (RESNET, 448, CCDHead),
    "small": (RESNET, 128, CCDHead),
    "ccd_576": (RESNET, 576, CCDHead),
    "ccd_vit_l": (VIT, 224, CCDHead),
    "ccd_swin_b": (SWIN, 384, CCDHead),
    "ccd_swin_l": (SWIN, 384, CCDHead),
    "small ccd_authors": (RESNET, 128, CCDHead),
    "small ablations/baseline": (RESNET, 128, LinearHead),
    "small ablations/intervention": (RESNET, 128, InterventionalHead),
    "small ablations/counterfactual": (RESNET, 128, CCDHead),
}


def test_no_example_is_left_out():
    shipped = {
        path.relative_to(EXAMPLES).with_suffix("").as_posix() for path in EXAMPLES.rglob("*.yaml")
    }
    assert shipped == {"quickstart", "ccd_coco", *" ".join(OVERLAYS).split()}


@pytest.mark.parametrize("overlays", OVERLAYS)
def test_recipe(overlays, scenes, capsys, caplog):
    shrink, size, head = OVERLAYS[overlays]
    with caplog.at_level(logging.INFO):
        run_cli(
            "fit",
            *(f"--config {EXAMPLES}/{name}.yaml" for name in ["ccd_coco", *overlays.split()]),
            f"--data.root {scenes} --data.val_fraction 0.85 --data.batch_size 2 {QUIET}",
            f"--model.pretrained false --model.backbone_args {shrink} --trainer.max_epochs 6",
            "--trainer.limit_train_batches 1 --trainer.limit_val_batches 2",
        )
    model = load_model(f"{RUN}/checkpoints/best.ckpt")
    assert (type(model.head), model.preprocessing.image_size) == (head, size)
    assert head is not CCDHead or model.head.active
    assert timm.get_pretrained_cfg(model.backbone.name).has_weights
    assert "AP by class" in capsys.readouterr().out
    assert "in fp32" in caplog.text
    assert ("meant for 512" in caplog.text) == ("small" not in overlays)


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("ccd_*.yaml")))
def test_four_gpus_make_the_papers_batch(name):
    base, recipe = (yaml.safe_load((EXAMPLES / n).read_text()) for n in ("ccd_coco.yaml", name))
    data, trainer = (base[key] | recipe.get(key, {}) for key in ("data", "trainer"))
    assert 4 * data["batch_size"] * trainer["accumulate_grad_batches"] == base["recipe_batch_size"]


def test_the_quick_start_learns_its_scenes():
    run_cli(f"fit --config {EXAMPLES}/quickstart.yaml --trainer.max_epochs 4", QUIET)
    scores = [float(row["val/mAP"]) for row in read_csv(f"{RUN}/metrics.csv") if row["val/mAP"]]
    assert scores[-1] > 0.9  # Chance is about 0.3.
