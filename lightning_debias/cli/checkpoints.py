"""The checkpoints that a run keeps unless its config says otherwise."""

import math
import shutil
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_debias.checkpoints.checkpoint import Checkpoint
from lightning_debias.files.writing import replacing


def default_checkpoints(validates: bool) -> list[ModelCheckpoint]:
    """Return the callbacks for best.ckpt and last.ckpt."""
    # Two, because a monitored callback's last.ckpt only moves when its best one does.
    last = ModelCheckpoint(filename="last", save_on_train_epoch_end=True)
    return [BestCheckpoint(), last] if validates else [last]


class BestCheckpoint(ModelCheckpoint):
    """Keeps the highest ``val/mAP``. A resumed run, in its new folder, inherits the best so far."""

    def __init__(self) -> None:
        super().__init__(filename="best", monitor="val/mAP", mode="max")
        self.earlier: Path | None = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Note the earlier run's best, which Lightning would forget when the folder changes."""
        if state_dict["dirpath"] == self.dirpath:
            super().load_state_dict(state_dict)
        elif (score := state_dict["best_model_score"]) is not None and math.isfinite(score):
            self.earlier = Path(state_dict["best_model_path"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Copy it here, leaving the earlier run's folder as it is."""
        super().on_train_start(trainer, pl_module)
        if self.earlier is None or not self.earlier.is_file():
            return
        score = torch.tensor(Checkpoint.read(self.earlier).record.scores["mAP"])
        name = self.format_checkpoint_name({})  # Lightning compares this very string.
        path = Path(name)
        if trainer.is_global_zero and not (path.exists() and path.samefile(self.earlier)):
            with replacing(path) as draft:
                shutil.copyfile(self.earlier, draft)
        self.best_model_path = self.kth_best_model_path = name
        self.best_model_score = self.kth_value = score
        self.best_k_models = {name: score}
