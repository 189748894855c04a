"""The one tap through which all methods change a training step.

It stands in for the strategy's ``training_step`` while a run lasts. Lightning's hooks mark only a
batch's edges, and this marks the step's. So layer hooks never exist when another callback copies or
saves the model, and a penalty joins the loss before Lightning applies accumulation and the scaler.

Changes are applied by kind, whatever the order of the callbacks: labels, logits, offsets, weights
and penalties.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lightning_debias.callbacks.tap.changer import StepChanger
from lightning_debias.callbacks.tap.mixing import LossTargets
from lightning_debias.callbacks.tap.step import Step
from lightning_debias.errors import InputError
from lightning_debias.network import access
from lightning_debias.network.backbone import Backbone
from lightning_debias.training.finite import loss_term

Steps = dict[StepChanger, Step]
_SOFT_CHECK_STEPS = 50


class Tap:
    """Runs the module's ``training_step`` with the methods' changes.

    Attributes:
        terms: The last step's loss and penalties, by name and detached.
    """

    def __init__(self, trainer: Trainer, methods: Sequence[StepChanger]) -> None:
        self._trainer = trainer
        self._methods = sorted(methods, key=lambda method: method.name)
        self._names = " and ".join(method.name for method in self._methods)
        self._training_step = trainer.strategy.training_step
        self._classifier = methods[0].classifier_layer(trainer)
        self._classifier_name = methods[0].classifier_name(trainer)
        self._reader = methods[0]
        self._watched = {layer for method in methods for layer in method.watched_layers()}
        self._soft = torch.tensor(False, device=trainer.strategy.root_device)
        self._reads_labels = any(method.needs_pairs for method in methods)
        self._steps = 0
        self.terms: dict[str, Tensor] = {}

    @classmethod
    def install(cls, trainer: Trainer, methods: Sequence[StepChanger]) -> None:
        """Put a tap on the run, unless it has one."""
        if not isinstance(trainer.strategy.training_step, cls):
            vars(trainer.strategy)["training_step"] = cls(trainer, methods)

    @classmethod
    def remove(cls, trainer: Trainer) -> None:
        """Take the tap off the run, if it has one."""
        if isinstance(trainer.strategy.training_step, cls):
            del vars(trainer.strategy)["training_step"]

    def __call__(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Run one training step."""
        trainer, module, reader = self._trainer, self._trainer.lightning_module, self._reader
        self._targets_key = reader.key_in(trainer, batch, "targets")
        targets, known = reader.targets_of(trainer, batch), reader.contexts_of(trainer, batch)
        known, task = replace(known, values=known.values.clone()), reader.task_of(trainer, batch)
        if self._reads_labels:
            self._check_hard(known.values)
        fired: list[bool] = []

        # Layers are hooked before any method starts too. Mistakes then show at once, and
        # torch.compile, which would not notice a later hook, traces with them.
        def hook(layer: nn.Module, args: Any, kwargs: Any, logits: Any) -> Tensor | None:
            if layer is not self._classifier or not torch.is_grad_enabled():
                return None
            fired.append(True)
            access.check_logits(logits, targets.shape, self._classifier_name)
            for step in steps.values():
                step.features, step.logits = (*args, *kwargs.values())[0], logits
            return _altered(logits, active) if active and len(fired) == 1 else None

        with ExitStack() as hooks:
            calls = {each: hooks.enter_context(access.watch_calls(each)) for each in self._watched}
            step_of = partial(Step, module, batch, self._classifier, known.targets)
            steps = {
                method: step_of(*method.columns, calls, known, task) for method in self._methods
            }
            active = {method: step for method, step in steps.items() if method.active}
            hooks.enter_context(access.add_hook(self._classifier, hook))
            for method, step in active.items():
                method.before_step(step)
            batch = self._relabelled(batch, targets, active)
            if self._steps == 0 and self._reads_labels and not _is_compiled(module):
                hooks.enter_context(self._noticing_mixup(batch))
            output = self._training_step(batch, *args, **kwargs)

        if output is None and module.automatic_optimization:
            return None  # The module skips this batch.
        access.check_ran_once(len(fired), self._classifier_name, "classifier", "a training step")
        if self._steps == 0:
            for method, step in steps.items():
                method.check_step(step)
        self._steps += 1
        for method, step in active.items():
            method.count_images(step)
        return self._penalised(output, active)

    def _penalised(self, output: Any, active: Steps) -> Any:
        self.terms = loss_term(output)
        for method, step in active.items():
            for name, term in method.penalties(step).items():
                step.module.log(f"train/{name}", term.detach(), batch_size=len(step.targets))
                self.terms[f"{method.name}'s {name}"] = term.detach()
                if isinstance(output, Mapping):
                    output = {**output, "loss": output["loss"] + term}
                else:
                    output = output + term
        return output

    def _check_hard(self, targets: Tensor) -> None:
        self._soft |= access.any_soft(targets).to(self._soft.device)
        # Reading the flag would make the host wait for a GPU.
        due = self._steps % _SOFT_CHECK_STEPS == 0 or self._trainer.is_last_batch
        if due or self._soft.device.type == "cpu":
            access.refuse_soft(self._soft, self._names)

    @contextmanager
    def _noticing_mixup(self, batch: Any) -> Iterator[None]:
        labels = access.pick(batch, self._targets_key, "targets").clone()
        with LossTargets() as given:
            yield
        if given.were_mixed(labels):
            rank_zero_warn(
                "training_step gives its loss other targets than the batch's. If that is mixup or "
                f"CutMix, turn it off: {self._names} would act on the wrong images."
            )

    def _relabelled(self, batch: Any, targets: Tensor, active: Steps) -> Any:
        changed = targets
        for method, step in active.items():
            if (new := method.relabel(step)) is not None:
                changed = torch.where(new != step.targets, new.to(targets.dtype), changed)
        return batch if changed is targets else access.with_entry(batch, self._targets_key, changed)


def _is_compiled(module: nn.Module) -> bool:
    ours = (part.compiler for part in module.modules() if isinstance(part, Backbone))
    return access.is_compiled(module) or any(ours)


def _altered(original: Tensor, active: Steps) -> Tensor:
    replaced = [method.replace_logits(step) for method, step in active.items()]
    offsets = [method.offsets(step) for method, step in active.items()]
    weights = [method.weights(step) for method, step in active.items()]
    logits = next((new for new in replaced if new is not None), original)
    logits = sum((offset for offset in offsets if offset is not None), logits)
    # The module gets a copy, so that its in-place operations and our weights miss the penalties.
    logits = logits.to(original.dtype, copy=True)
    if logits.requires_grad and (given := [weight for weight in weights if weight is not None]):
        product = reduce(torch.mul, given).detach()
        step = next(iter(active.values()))
        if step.task == "multiclass":  # An image has one term, which all its logits share.
            product = (product * step.targets.clamp(min=0)).sum(dim=1, keepdim=True)
        # The gradient of an element-wise loss at a logit is that of the logit's own term.
        logits.register_hook(lambda gradient: (gradient * product).to(gradient.dtype))
    return logits


def check_served(trainer: Trainer, methods: Sequence[StepChanger]) -> None:
    """Raise for a set-up, or a combination of methods, that the tap cannot serve."""
    module, strategy, first = trainer.lightning_module, trainer.strategy, methods[0]
    plain = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
    if not plain or isinstance(strategy, DeepSpeedStrategy):
        raise InputError(
            f"{first.name} needs whole weights on each device, so it runs on one device or under "
            f"DDP, but not under {type(strategy).__name__}."
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise InputError(f"{first.name} cannot see the batch of a training_step(dataloader_iter).")
    for method in methods:
        if method.overrides("penalties") and not module.automatic_optimization:
            raise InputError(
                f"{method.name} adds a penalty to the loss that training_step returns, which "
                "manual optimization (automatic_optimization = False) does not use."
            )
        for setting in ("classifier_layer", "targets_key", "class_names", "other_contexts"):
            if getattr(method, setting)(trainer) != getattr(first, setting)(trainer):
                raise InputError(
                    f"{first.name} and {method.name} cannot be combined unless they have the same "
                    "classifier, targets and classes, and the same contexts."
                )
    if len(rivals := [method.name for method in methods if method.overrides("replace_logits")]) > 1:
        raise InputError(f"{' and '.join(rivals)} cannot be combined: each replaces the logits.")
