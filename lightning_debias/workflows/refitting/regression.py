"""Ridge logistic regression of many classes on one set of features, in several settings."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_debias.bias.labels import Task
from lightning_debias.workflows.patch_training import Rows
from lightning_debias.workflows.refitting.features import Features

_ITERATIONS, _CURVATURE = 60, 0.02
_SAMPLE = 20_000  # Images, by which streamed features are centred and scaled.


class Objective(NamedTuple):
    """A weighted cross-entropy of N images and K classes, in each of S settings.

    Attributes:
        labels: (N, K): 1, 0, or -1 to leave an entry out.
        settings: Each is (strength, boost, penalty). It adds strength * ``offsets`` to the logits,
            weights the entries by 1 + boost * ``emphasis``, and has that ridge penalty.
        start: Added to the logits in every setting. It and the next two broadcast to (N, K).
        offsets: See ``settings``.
        emphasis: Likewise.
        task: Whether the classes share a softmax.
    """

    labels: Tensor
    settings: Sequence[tuple[float, float, float]]
    start: Tensor | float = 0
    offsets: Tensor | float = 0
    emphasis: Tensor | float = 0
    task: Task = "multilabel"

    def penalties(self, device: torch.device) -> Tensor:
        """Return the settings' (S, 1) penalties."""
        return torch.tensor(self.settings, dtype=torch.float32, device=device)[:, 2:]

    def loss_on(self, rows: Tensor | slice, device: torch.device) -> Callable[[Tensor], Tensor]:
        """Return the function that sums it over some images' (B, S * K) logits."""
        labels, start, offsets, emphasis = (
            torch.as_tensor(part).expand_as(self.labels)[rows, None].to(device).float()
            for part in (self.labels, self.start, self.offsets, self.emphasis)
        )
        strengths, boosts, _ = labels.new_tensor(self.settings).T[..., None]
        shifts, weights = start + strengths * offsets, (1 + boosts * emphasis) * (labels >= 0)

        def loss(logits: Tensor) -> Tensor:
            logits = logits.view_as(shifts) + shifts
            if self.task == "multiclass":
                return -torch.sum(weights * labels * logits.log_softmax(dim=2))
            truth = labels.expand_as(logits)
            return F.binary_cross_entropy_with_logits(logits, truth, weights, reduction="sum")

        return loss


class Regression:
    """Fits rows to some images' features, centred and scaled to a mean variance of 1.

    It works in fp32 on their device. They stay there if they fit, and else are read for each step.
    """

    @torch.inference_mode(False)
    def __init__(self, images: Features) -> None:
        self._images, self.device, count = images, images.device, len(images.values)
        width, is_resident = images.read(slice(1)).shape[1], _has_room(images)
        if not is_resident:
            order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
            images = images.select(order[:_SAMPLE].sort().values)
        values = torch.empty(len(images.values), width, device=self.device)
        for rows, block in images.blocks():
            values[rows] = block
        self._mean = values.mean(dim=0)
        self._scale = values.var(dim=0, correction=0).mean().sqrt().clamp(min=1e-12)
        values.sub_(self._mean).div_(self._scale)
        self._resident = values if is_resident else None
        covariance = (values.T @ values / len(values)).cpu()  # MPS has no eigh.
        self._variances, self._axes = (x.to(self.device) for x in torch.linalg.eigh(covariance))

    def solve(self, objective: Objective) -> list[Rows]:
        """Return each setting's rows for the features as they were given, on the CPU.

        They minimise the mean loss, plus penalty / 2 times the squared rows of the scaled features.
        """
        if self._resident is None:  # One reading then serves all the settings.
            return self._solve(objective)
        return [self._solve(objective._replace(settings=[one]))[0] for one in objective.settings]

    def project(self, weight: Tensor) -> Tensor:
        """Return the (N, K) product of the features and (K, D) weights, on the device."""
        weight = weight.to(self.device).T
        products = torch.cat([values @ weight for _, values in self._blocks()])
        return products.mul_(self._scale).add_(self._mean @ weight)

    def _blocks(self) -> Iterable[tuple[slice, Tensor]]:
        if self._resident is not None:
            return [(slice(None), self._resident)]
        return ((rows, (x - self._mean).div_(self._scale)) for rows, x in self._images.blocks())

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _solve(self, objective: Objective) -> list[Rows]:
        (count, classes), penalties = objective.labels.shape, objective.penalties(self.device)
        penalties = penalties.repeat_interleave(classes, dim=0)
        # In these coordinates the problem is about as steep in every direction.
        stretch = (_CURVATURE * self._variances.clamp(min=0) + penalties).rsqrt()
        free = F.pad(torch.zeros_like(stretch), (0, 1)).requires_grad_()
        optimizer = torch.optim.LBFGS(
            [free],
            max_iter=_ITERATIONS,
            history_size=10,
            tolerance_change=1e-7 * len(objective.settings),
            line_search_fn="strong_wolfe",
        )
        whole = None if self._resident is None else objective.loss_on(slice(None), self.device)

        def current() -> tuple[Tensor, Tensor]:
            return F.linear(free[:, :-1] * stretch, self._axes), free[:, -1] / _CURVATURE**0.5

        def closure() -> Tensor:
            optimizer.zero_grad()
            layer = current()
            # Each block's gradient stops at these, so that its graph is freed before the next.
            weight, bias = (part.detach().requires_grad_() for part in layer)
            losses = [(penalties * weight.square()).sum() / 2]
            losses[0].backward()
            for rows, values in self._blocks():
                loss = whole or objective.loss_on(rows, self.device)
                part = loss(F.linear(values, weight, bias)) / count
                part.backward()
                losses.append(part.detach())
            torch.autograd.backward(layer, (weight.grad, bias.grad))
            return torch.stack(losses).sum().detach()

        optimizer.step(closure)
        weight, bias = (part.detach() for part in current())
        weight = weight / self._scale
        parts = (weight, bias - weight @ self._mean)
        return list(map(Rows, *(part.cpu().split(classes) for part in parts)))


def _has_room(images: Features) -> bool:
    """Whether the device can hold all the features, and a step's tables of images by classes."""
    if images.device.type != "cuda":
        return images.file is None
    needed = len(images.values) * (images.read(slice(1)).nbytes + 10 * images.logits[0].nbytes)
    return needed < 0.8 * torch.cuda.mem_get_info(images.device)[0]
