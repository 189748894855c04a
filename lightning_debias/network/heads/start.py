"""Where a classifier's weights and bias start."""

from typing import Literal

import torch
from torch import Tensor, nn

from lightning_debias.errors import InputError, check_at_least, check_choice

Bias = bool | Literal["prior"]


class Classifier(nn.Module):
    """What the linear and the interventional heads share: a row and a bias for each class."""

    weight: Tensor
    bias: nn.Parameter

    def _start(self, bias: Bias, init_scale: float) -> None:
        check_choice("bias", bias, (True, False, "prior"))
        check_at_least("init_scale", init_scale, 0)
        self.needs_prior = bias == "prior"
        self.init_scale = init_scale
        self.redraw()
        if bias:
            nn.init.zeros_(self.bias)

    def redraw(self) -> None:
        """Draw the weights as ``nn.Linear`` does, times ``init_scale``."""
        bound = self.init_scale * self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    @torch.no_grad()
    def set_prior(self, prior: Tensor) -> None:
        """Start each untouched bias at the log odds of ``prior`` (M,), a probability a class.

        A bias that has been trained or loaded is no longer exactly zero, and is kept.
        """
        if self.bias is None:
            raise InputError("This head has no bias to set. Build it with bias='prior'.")
        self.bias.copy_(torch.where(self.bias == 0, prior.logit().to(self.bias), self.bias))
