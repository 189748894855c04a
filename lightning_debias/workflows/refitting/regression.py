"""Ridge logistic regression of many classes on one set of features."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_debias.bias.labels import Task

_ITERATIONS, _CURVATURE = 60, 0.02


class Regression:
    """Holds (N, D) values as ``features``: centred, and scaled to a mean variance of 1."""

    def __init__(self, values: Tensor, task: Task = "multilabel") -> None:
        self._loss = (
            _softmax_loss
            if task == "multiclass"
            else partial(F.binary_cross_entropy_with_logits, reduction="sum")
        )
        self.mean = values.mean(dim=0)
        self.scale = values.var(dim=0, correction=0).mean().sqrt().clamp(min=1e-12)
        self.features = (values - self.mean) / self.scale
        covariance = self.features.T @ self.features / len(values)
        self._variances, self._axes = torch.linalg.eigh(covariance)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def solve(
        self, start: Tensor, labels: Tensor, weights: Tensor, penalty: float
    ) -> tuple[Tensor, Tensor]:
        """Return the (K, D) rows and (K,) biases, for the values, to add to the logits ``start``.

        They minimise the mean weighted cross-entropy, plus penalty / 2 times the squared rows of
        the scaled features.
        """
        # In these coordinates the problem is about as steep in every direction.
        basis = self._axes / (_CURVATURE * self._variances.clamp(min=0) + penalty).sqrt()
        free, weights = torch.zeros(len(basis) + 1, labels.shape[1]), weights / len(labels)
        optimizer = torch.optim.LBFGS(
            [free.requires_grad_()],
            max_iter=_ITERATIONS,
            history_size=10,
            tolerance_change=1e-7,
            line_search_fn="strong_wolfe",
        )

        def closure() -> Tensor:
            optimizer.zero_grad()
            rows = basis @ free[:-1]
            logits = start + self.features @ rows + free[-1] / _CURVATURE**0.5
            loss = self._loss(logits, labels, weights)
            total: Tensor = loss + penalty / 2 * rows.square().sum()
            total.backward()
            return total

        optimizer.step(closure)
        rows = (basis @ free.detach()[:-1]).T / self.scale
        return rows, free.detach()[-1] / _CURVATURE**0.5 - rows @ self.mean


def _softmax_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    return -(weights * labels * logits.log_softmax(dim=1)).sum()
