"""The steps of training and evaluation, and the scores that they log."""

from collections.abc import Sequence

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lightning_debias.bias.contexts import Contexts
from lightning_debias.bias.labels import Task, as_columns
from lightning_debias.errors import InputError
from lightning_debias.metrics import summarise
from lightning_debias.metrics.accuracy import accuracy, worst_group_accuracy
from lightning_debias.network.network import softmax_log_odds
from lightning_debias.runtime.lightning_internals import callbacks_of, has_trainer, logs_after
from lightning_debias.runtime.loggers import log_scores
from lightning_debias.training.batches import Batch, part_of
from lightning_debias.training.epoch_logits import EpochLogits, HardNegatives
from lightning_debias.training.finite import NonFiniteGuard

_LOSSES_AT_ONCE = 1 << 25


class ScoredModule(LightningModule):
    """Trains and scores whatever ``forward`` and ``compute_loss`` a subclass defines."""

    classes: list[str]

    def __init__(self) -> None:
        super().__init__()
        self.context_names: list[str] = []
        self._task: Task | None = None
        self._hard_negatives = HardNegatives()
        self._eval_logits = EpochLogits()
        self._validated: tuple[int, dict[str, float]] = (-1, {})

    @property
    def task(self) -> Task:
        """Whether each class has its own sigmoid ("multilabel"), or all share a softmax."""
        return self._task or "multilabel"

    @property
    def main_score(self) -> str:
        """The logged figure by which to choose among its checkpoints."""
        if self.task == "multilabel":
            return "mAP"
        return "worst_group_accuracy" if self.context_names else "accuracy"

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return the (B, M) probabilities that logits stand for in this task."""
        return logits.softmax(dim=1) if self.task == "multiclass" else logits.sigmoid()

    @property
    def validation_scores(self) -> dict[str, float]:
        """What the current step's weights scored during ``fit``; empty if not validated."""
        step, scores = self._validated
        return scores if step == self.global_step else {}

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss. Targets may hold -1 for unknown."""
        raise NotImplementedError

    def compute_metrics(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the figures to log, from a whole split's logits and targets."""
        if self.task == "multiclass":
            scores = summarise(softmax_log_odds(logits), targets, self.classes)
            scores["accuracy"] = accuracy(logits, targets)
        else:
            scores = summarise(logits, targets, self.classes)
        return {"loss": self._whole_loss(logits, targets), **scores}

    def configure_callbacks(self) -> Sequence[Callback] | Callback:
        """Add a ``NonFiniteGuard``, unless the Trainer has one."""
        guarded = any(isinstance(c, NonFiniteGuard) for c in callbacks_of(self.trainer))
        return [] if guarded else [NonFiniteGuard()]

    def on_train_epoch_start(self) -> None:
        """Begin to count hard negatives."""
        self._hard_negatives.start(self.trainer.train_dataloader)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return the loss of a batch of (images, targets)."""
        logits, targets = self(part_of(batch, "images")), self._targets(batch)
        loss = self.compute_loss(logits, targets)
        if self.task == "multilabel":
            self._hard_negatives.update(logits, targets)
        self.log("train/loss", loss, batch_size=len(targets))
        # prog_bar=True would make the host wait for the loss at every step.
        if has_trainer(self) and (batch_idx == 0 or logs_after(self.trainer, batch_idx)):
            self.trainer.progress_bar_metrics["train/loss"] = float(loss.detach())
        return loss

    def on_train_epoch_end(self) -> None:
        """Log the curve by which Liu et al. choose the snapshot's epoch."""
        if (rate := self._hard_negatives.finish()) is not None:
            self.log("train/hard_negative_rate", rate, sync_dist=True)

    def on_validation_epoch_start(self) -> None:
        """Begin to collect logits."""
        self._eval_logits.start(self.trainer.val_dataloaders)

    def on_test_epoch_start(self) -> None:
        """Begin to collect logits."""
        self._eval_logits.start(self.trainer.test_dataloaders)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        """Collect a batch's logits."""
        self._collect(batch)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        """Collect a batch's logits."""
        self._collect(batch)

    def predict_step(
        self, batch: Batch | Tensor, batch_idx: int, dataloader_idx: int = 0
    ) -> Tensor:
        """Return the (B, M) probabilities of a batch of images, with or without targets."""
        logits: Tensor = self(batch if isinstance(batch, Tensor) else part_of(batch, "images"))
        return self.probabilities(logits.float())

    def on_validation_epoch_end(self) -> None:
        """Log the scores under ``val/``."""
        scores = self._log_scores("val")
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._validated = (self.global_step, scores)

    def on_test_epoch_end(self) -> None:
        """Log the scores under ``test/``."""
        self._log_scores("test")

    @property
    def _watched_contexts(self) -> list[str]:
        return self.context_names if self.task == "multiclass" else []

    def _targets(self, batch: Batch) -> Tensor:
        targets = part_of(batch, "targets")
        if targets.ndim == 1 and self.task == "multilabel" and len(self.classes) > 1:
            raise InputError(
                "The targets are one number an image, which a multi-label model cannot use. Give "
                "it task='multiclass', or give the targets a column for each class."
            )
        return as_columns(targets, len(self.classes)).float()

    def _collect(self, batch: Batch) -> None:
        names = self._watched_contexts
        values = as_columns(part_of(batch, "contexts"), len(names), "contexts") if names else None
        known = Contexts.of(self.classes, self._targets(batch), names, values)
        self._eval_logits.update(self(part_of(batch, "images")), known.values)

    def _whole_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return a split's loss. It may have weights on the device, so it runs there, in parts."""
        rows = max(1, _LOSSES_AT_ONCE // logits.shape[1])
        total, count = logits.new_zeros((), device=self.device), 0
        for x, y in zip(logits.split(rows), targets.split(rows), strict=True):
            known = max(int((y >= 0).count_nonzero()), 1)
            count += known
            loss = self.compute_loss(x.to(self.device), y.to(self.device))
            total = total + (loss - total) * (known / count)
        return total

    def _log_scores(self, prefix: str) -> dict[str, float]:
        scores: dict[str, Tensor] = {}
        if seen := self._eval_logits.finish():
            if type(self).compute_metrics is not ScoredModule.compute_metrics:
                seen = seen[0].to(self.device), seen[1].to(self.device)  # An override may need it.
            logits, known = seen[0], Contexts(self.classes, self._watched_contexts, seen[1])
            scores = self.compute_metrics(logits, known.targets)
            if self.task == "multiclass":
                worst = worst_group_accuracy(logits, known.targets, known.situations()[1])
                scores = scores | {"worst_group_accuracy": worst}
        bar = f"{prefix}/{self.main_score}"
        logged = {f"{prefix}/{name}": value for name, value in scores.items()}
        log_scores(self, move_data_to_device(logged, self.device), bar=bar)  # For NCCL.
        return {name: float(value) for name, value in scores.items()}
