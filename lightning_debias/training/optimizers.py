"""Build the optimiser: which parameters decay, at which rates, and in which kernels."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from lightning_debias.checkpoints.specs import import_class
from lightning_debias.errors import InputError
from lightning_debias.runtime.lightning_internals import callbacks_of


def optimizer_class(name: str, args: dict[str, Any]) -> type[Optimizer]:
    """Return a class of ``torch.optim`` by name, or any optimiser by import path.

    It is tried once with ``args``, so that a mistake shows before the data is read.
    """
    if misplaced := sorted(args.keys() & {"lr", "weight_decay"}):
        raise InputError(f"Give {misplaced[0]} to the model itself, not in optimizer_args.")
    cls = import_class(name if "." in name else f"torch.optim.{name}", Optimizer)
    try:
        cls([nn.Parameter(torch.zeros(1, 1))], **{"lr": 1e-3, **args})
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} does not accept optimizer_args={args}: {error}") from error
    return cls


def build_optimizer(
    cls: type[Optimizer], groups: list[dict[str, Any]], args: dict[str, Any], trainer: Trainer
) -> Optimizer:
    """Return the optimiser, fused where that is safe. It resumes from any device's checkpoint.

    A fused step takes few launches, and skips an overflow in fp16 without the host's waiting.
    """
    is_open = not args.keys() & {"fused", "foreach", "differentiable"} and not args.get("dampening")
    on_gpu = trainer.strategy.root_device.type == "cuda"
    if on_gpu and cls in (Adam, AdamW, SGD) and is_open and not _needs_unscaling(trainer):
        args = args | {"fused": True}
    optimizer = cls(groups, **args)
    optimizer.register_load_state_dict_pre_hook(_keep_kernels)
    optimizer.register_load_state_dict_post_hook(_match_layouts)
    if cls is SGD and args.get("fused") and args.get("momentum") and not args.get("dampening"):
        optimizer.register_step_pre_hook(_start_momentum)
    return optimizer


def _needs_unscaling(trainer: Trainer) -> bool:
    """Whether anything clips or reads gradients, which a fused optimiser would leave scaled."""
    module, hook = trainer.lightning_module, "on_before_optimizer_step"
    return getattr(trainer.precision_plugin, "scaler", None) is not None and (
        bool(trainer.gradient_clip_val)
        or not module.automatic_optimization
        or is_overridden("configure_gradient_clipping", module, LightningModule)
        or is_overridden(hook, module, LightningModule)
        or any(is_overridden(hook, callback, Callback) for callback in callbacks_of(trainer))
    )


def _keep_kernels(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Let this run choose the kernels. torch then puts the step counts where those need them."""
    own = {key: value for key, value in optimizer.defaults.items() if key in ("fused", "foreach")}
    saved["param_groups"] = [group | own for group in saved["param_groups"]]


def _match_layouts(optimizer: Optimizer) -> None:
    """Lay each moment out like its weight: a fused kernel walks both in the order of memory."""
    for weight, state in optimizer.state.items():
        for name, value in state.items() if getattr(weight, "ndim", 0) == 4 else ():
            if isinstance(value, Tensor) and value.shape == weight.shape:
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


def _start_momentum(optimizer: Optimizer, *_: Any) -> None:
    """Start at zero. Fused SGD leaves its buffers unset if the scaler skips its first step."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None and not optimizer.state[weight]:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


def parameter_groups(
    model: nn.Module, network: Any, lr: float, head_lr_factor: float, weight_decay: float
) -> list[dict[str, Any]]:
    """Group a model's trainable parameters.

    Whatever is outside the timm ``network`` counts as head. Biases, norms and what timm exempts
    (position embeddings, class tokens) get no decay.
    """
    names = {parameter: name for name, parameter in network.named_parameters()}
    exempt = network.no_weight_decay() if hasattr(network, "no_weight_decay") else ()
    groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            decays = parameter.ndim > 1 and names.get(parameter) not in exempt
            groups.setdefault((parameter not in names, decays), []).append(parameter)
    return [
        {
            "name": ("head" if in_head else "backbone") + ("" if decays else "_no_decay"),
            "params": parameters,
            "lr": lr * head_lr_factor if in_head else lr,
            "weight_decay": weight_decay if decays else 0.0,
        }
        for (in_head, decays), parameters in groups.items()
    ]
