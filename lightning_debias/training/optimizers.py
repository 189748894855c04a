"""Build the optimiser: which parameters decay, and at which rate each part learns."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_debias.checkpoints.specs import import_class
from lightning_debias.errors import InputError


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
