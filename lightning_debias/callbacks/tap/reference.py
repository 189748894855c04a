"""The frozen network from which the CAM regulariser takes CAM_pre."""

import copy
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_debias.errors import InputError
from lightning_debias.files.tensors import read_tensors
from lightning_debias.network.access import check_ran_once, layers_by_name, watch_calls


class Reference(nn.Module):
    """A copy of a network, with its feature-map layer and classifier, that never trains."""

    def __init__(self, network: nn.Module, layer: nn.Module, classifier: nn.Linear) -> None:
        super().__init__()
        try:
            self.network, copied_layer, self.classifier = copy.deepcopy(
                (network, layer, classifier)
            )
        except Exception as error:  # An attribute may refuse to be copied in any way.
            raise InputError(
                f"CAM_pre needs a copy of {type(network).__name__}, which failed ({error}). "
                "Name only the part that maps images to logits, with network=."
            ) from error
        # A compiled module's own forward would still run the original.
        vars(self.network).pop("forward", None)
        self._parts = (self.network, copied_layer)  # In a tuple, so that nothing is saved twice.
        self._may_cast = True
        self.requires_grad_(False).eval()
        self.zero_grad()

    @torch.no_grad()
    def forward(self, images: Tensor) -> Any:
        """Return what the feature-map layer gives for the images."""
        output, device = _output(*self._parts, images), images.device.type
        if self._may_cast and torch.is_autocast_enabled(device):
            self._may_cast = False
            with suppress(
                RuntimeError, AssertionError, TypeError
            ):  # A part of the network may insist on fp32.
                cast = self._cast(torch.get_autocast_dtype(device))
                torch.testing.assert_close(_output(*cast, images), output, atol=0, rtol=0)
                self._parts = cast
        return output

    def _cast(self, dtype: torch.dtype) -> tuple[nn.Module, nn.Module]:
        """Return the parts with their weights as autocast would cast them again in each step."""
        shared: dict[int, Any] = {id(t): t for t in chain(self.parameters(), self.buffers())}
        for layer in self.modules():
            for weight in layer.parameters() if type(layer) in (nn.Conv2d, nn.Linear) else ():
                shared[id(weight)] = nn.Parameter(weight.to(dtype), requires_grad=False)
        return copy.deepcopy(self._parts, shared)

    def load(
        self, path: Path, module: nn.Module, network: nn.Module, classifier: nn.Module
    ) -> None:
        """Take the weights from a checkpoint or a state dict of ``module``."""
        saved = read_tensors(path)
        state = {k.replace("._orig_mod", ""): v for k, v in saved.get("state_dict", saved).items()}
        names = {layer: name for name, layer in layers_by_name(module).items()}
        for copied, original in ((self.network, network), (self.classifier, classifier)):
            prefix = f"{names[original]}." if names[original] else ""
            try:
                keys = {
                    key: (prefix + key).replace("._orig_mod", "") for key in copied.state_dict()
                }
                copied.load_state_dict({key: state[name] for key, name in keys.items()})
            except (KeyError, RuntimeError) as error:
                raise InputError(
                    f"The reference {path} is not a checkpoint of this model: {error}"
                ) from error


def _output(network: nn.Module, layer: nn.Module, images: Tensor) -> Any:
    with watch_calls(layer) as calls:
        network(images)
    check_ran_once(len(calls), type(layer).__name__, "feature_map", "network(images)")
    return calls[0].output
