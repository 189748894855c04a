"""The local head, and its box term."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score
from torch import nn

from lightning_debias import InputError, LocalHead, load_model, refit
from lightning_debias.callbacks import ContextOffset, FeatureSplit, WeightedLoss
from lightning_debias.callbacks.box_supervision import box_loss
from lightning_debias.network.saliency import evidence_maps
from tests.helpers import logits_of, make_data, make_model, make_trainer, save
from tests.test_backbones import families

PAIRS = [("ring", "square")]


@pytest.mark.parametrize("r", [0.3, 1, 4])
def test_the_equation_as_a_loop(r):
    head, found = LocalHead(5, 3, sharpness=r, init_scale=3), torch.randn(2, 5, 2, 4)
    nn.init.normal_(head.bias)
    logits = head(found.mean(dim=(2, 3)), found).detach()
    for image, row in zip(found, logits, strict=True):
        for weight, bias, logit in zip(head.weight.data, head.bias.data, row, strict=True):
            terms = [math.exp(r * (weight @ patch + bias)) for patch in image.flatten(1).T]
            assert logit == pytest.approx(math.log(sum(terms) / 8) / r, abs=1e-5)
    assert head(found).equal(logits)


def test_large_logits_stay_finite_in_fp16():
    head, found = LocalHead(8, 3, init_scale=100), 10 * torch.randn(2, 8, 4, 4)
    with torch.autocast("cpu", torch.float16):
        logits = head(found)
    logits.sum().backward()
    assert logits.max() > 100
    assert head.weight.grad.isfinite().all()
    torch.testing.assert_close(logits, head(found), atol=1, rtol=0.01)


@families
def test_any_backbone_reloads_and_shows_its_patches(name, args, size, side):
    model = make_model(name, head=LocalHead, backbone_args=args, image_size=size).eval()
    images = torch.randn(2, 3, size, size)
    logits = logits_of(load_model(save(model)), images)
    (heat,) = evidence_maps(model, images, 2).values()
    assert heat.shape == (2, side, side)
    torch.testing.assert_close(
        (heat / (1 - heat)).mean(dim=(1, 2)).log(), logits[:, 2], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("method", [ContextOffset, WeightedLoss])
def test_the_methods_that_need_no_linear_layer_change_it(method, scenes):
    weights = []
    for callbacks in ([], [method([("disc", "cross")])]):
        torch.manual_seed(0)
        model = make_model(head=LocalHead, optimizer="SGD")
        make_trainer(callbacks=callbacks, max_epochs=1).fit(model, make_data(scenes, image_size=64))
        weights.append(model.head.weight.detach())
    assert (weights[0] - weights[1]).abs().sum(dim=1).argmax() == model.classes.index("disc")


def test_feature_split_is_refused(scenes):
    with pytest.raises(InputError, match="is a LocalHead"):
        make_trainer(callbacks=FeatureSplit(PAIRS)).fit(
            make_model(head=LocalHead), make_data(scenes)
        )


def test_the_box_term_as_a_loop():
    maps, targets = torch.randn(2, 3, 2, 4), torch.tensor([[1, 1, 0], [1, -1, 1]])
    none = [-1] * 5
    boxes = torch.tensor(
        [
            [[0, 0, 0, 0.3, 0.4], [0, 0.8, 0.6, 1, 1], [2, 0, 0, 1, 1]],  # No box for class 1.
            [[2, 0, 0, 1, 1], [0, 0.5, 0.5, 0.5, 1], none],  # All of it, and one with no area.
        ]
    )

    def pooled(values):
        return (values.exp().sum() / 8).log()

    first, inside = maps[0, 0].flatten(), torch.tensor([1, 1, 0, 0, 0, 0, 0, 1]).bool()
    terms = [-pooled(first[inside]), pooled(first[~inside]), -pooled(maps[1, 2])]
    loss = box_loss(maps.requires_grad_(), boxes, targets)
    torch.testing.assert_close(loss, sum(map(F.softplus, terms)))
    loss.backward()
    assert maps.grad.isfinite().all()


def patches(seed, images, together):
    """Skis are faint in one patch, and a person is plain in another."""
    draw = partial(torch.rand, images, generator=torch.Generator().manual_seed(seed))
    skis, chance = draw() < 0.3, draw()
    labels = torch.stack([skis, torch.where(skis, chance < together, chance < 0.2)], dim=1).float()
    found = 0.5 * torch.randn(images, 2, 2, 2, generator=torch.Generator().manual_seed(seed))
    found[:, 0, 0, 0] += 1.5 * labels[:, 0]
    found[:, 1, 1, 1] += 3 * labels[:, 1]
    return found, labels


def test_refit_takes_the_context_out_of_the_biased_row():
    model = nn.Sequential(LocalHead(2, 2))
    model[0].load_state_dict(
        {"weight": torch.tensor([[1.5, 1], [0, 3]]), "bias": -3 * torch.ones(2)}
    )
    train, held = patches(0, 2000, 0.9), patches(1, 1000, 0.5)
    exclusive = held[1].prod(dim=1) == 0

    def score():
        return average_precision_score(
            held[1][exclusive, 0], logits_of(model, held[0])[exclusive, 0]
        )

    before = score()
    result = refit(
        model,
        [train],
        ["skis", "person"],
        "0",
        [("skis", "person")],
        held_out=[held],
        max_cooccur_loss=0.3,
    )
    assert score() > before + 0.05
    assert result.after["exclusive_AP"] == pytest.approx(score(), abs=2e-3)
    assert not result.setting.is_plain
    assert model[0].weight[1].tolist() == [0, 3]
