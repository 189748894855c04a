"""A finished run's logits on the comparison's photos."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_debias.checkpoints.checkpoint import read_checkpoint, read_tensors, write_checkpoint
from lightning_debias.data import MultiLabelDataModule
from lightning_debias.errors import InputError
from lightning_debias.metrics.context import ByContext
from lightning_debias.network.access import add_hook
from lightning_debias.network.heads import SplitBiasedHead
from lightning_debias.runtime.hardware import choose_device
from lightning_debias.training.classifier import MultiLabelClassifier
from lightning_debias.training.loading import load_model
from lightning_debias.workflows.comparing.setting import Setting, digest
from lightning_debias.workflows.refitting.features import Features, read_features
from lightning_debias.workflows.refitting.rewinding import Start, origin_of, rewound_starts
from lightning_debias.workflows.saved_data import data_of, logits_of


class Scores(NamedTuple):
    """(N, M) logits: the model's, and those by which each group is ranked.

    Only split biased ranks the groups by logits of their own.
    """

    logits: Tensor
    exclusive: Tensor
    cooccur: Tensor

    @classmethod
    def of(cls, logits: Tensor) -> "Scores":
        """Return the scores of a model with one logit for a class."""
        return cls(logits, logits, logits)

    @property
    def by_group(self) -> ByContext:
        """The last two."""
        return ByContext(self.exclusive, self.cooccur)

    def select(self, rows: Tensor | slice) -> "Scores":
        """Return some of the photos."""
        return Scores(*(own[rows] for own in self))


def scores_of(checkpoint: Path, setting: Setting) -> tuple[Scores, Tensor | None]:
    """Return a run's scores on ``setting.table``, and its head's rows if that is linear.

    They are kept beside the checkpoint.
    """
    file = checkpoint.with_name(f"scores-{digest(setting.table)}.pt")
    if not file.is_file():
        model, data = _open(checkpoint, setting)
        halves: list[Tensor] = []

        def watch(head: nn.Module, args: Any, *_: Any) -> None:
            if isinstance(head, SplitBiasedHead):
                halves.append(torch.stack(head.group_logits(*args)).cpu())

        with add_hook(model.head, watch):
            logits = logits_of(model, data.table_dataloader(setting.table))
        scores = Scores(logits, *torch.cat(halves, dim=1)) if halves else Scores.of(logits)
        weight = model.head.weight.detach().cpu() if isinstance(model.head, nn.Linear) else None
        write_checkpoint({"scores": list(scores), "weight": weight}, file)
    saved = read_tensors(file)
    return Scores(*saved["scores"]), saved["weight"]


def starts_of(checkpoint: Path, setting: Setting, rewind: bool | str) -> list[Start]:
    """Return a run's features, on its training photos and ``setting.table``, then any rewound."""
    model, data = _open(checkpoint, setting)
    if not isinstance(head := model.head, nn.Linear) or head.bias is None:
        raise InputError(f"refit needs a linear head with a bias, not a {type(head).__name__}.")
    origin = origin_of(model, "head", rewind)

    def read() -> tuple[Features, Features]:
        loaders = (data.table_dataloader(own) for own in (data.table("train"), setting.table))
        seen, held = (read_features(model, "head", head, loader) for loader in loaders)
        return seen, held

    given = Start(*read())
    return [given, *([] if origin is None else rewound_starts(model, origin, given, read))]


def _open(checkpoint: Path, setting: Setting) -> tuple[MultiLabelClassifier, MultiLabelDataModule]:
    data = data_of(read_checkpoint(checkpoint), setting.access, skewed=True)
    return load_model(checkpoint).to(choose_device(setting.device)), data
