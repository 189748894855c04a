"""Notice mixup that happens inside a training step, where the batch does not show it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class LossTargets(TorchFunctionMode):
    """Records the targets given to binary cross-entropy, on which most multi-label losses build."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Run any torch function unchanged."""
        if func in (F.binary_cross_entropy_with_logits, F.binary_cross_entropy) and args[1:]:
            self._seen.append(args[1].detach())
        return func(*args, **kwargs or {})

    def were_mixed(self, labels: Tensor) -> bool:
        """Whether images with one label got different targets for it. Smoothing never does that."""
        for targets in (seen.float() for seen in self._seen if seen.shape == labels.shape):
            for same in (labels == 1, labels == 0):
                highest = targets.masked_fill(~same, -torch.inf).amax(dim=0)
                if (same & (targets < highest)).any():
                    return True
        return False
