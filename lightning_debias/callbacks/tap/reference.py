"""The frozen network from which the CAM regulariser takes CAM_pre."""

import copy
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
        self._layer = [copied_layer]  # In a list, so that its weights are not saved twice.
        self.requires_grad_(False).eval()
        self.zero_grad()

    @torch.no_grad()
    def forward(self, images: Tensor) -> Any:
        """Return what the feature-map layer gives for the images."""
        with watch_calls(self._layer[0]) as calls:
            self.network(images)
        check_ran_once(len(calls), type(self._layer[0]).__name__, "feature_map", "network(images)")
        return calls[0].output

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
