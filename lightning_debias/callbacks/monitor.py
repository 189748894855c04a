"""Scores in and out of context, for any Trainer."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from lightning_debias.bias.pairs import PairSource, index_classes, index_pairs
from lightning_debias.callbacks.access import Call, logits_of, watch_calls
from lightning_debias.callbacks.pair_callback import PairCallback
from lightning_debias.errors import InputError
from lightning_debias.metrics import PairScores, pair_similarity, score_pairs
from lightning_debias.metrics.context import ByContext
from lightning_debias.models.epoch_logits import EpochLogits
from lightning_debias.models.heads import SplitBiasedHead
from lightning_debias.report.tables import print_pair_scores


class BiasMonitor(PairCallback):
    """Logs each pair's scores in and out of context, and prints them as a table at the end.

    Args:
        pairs: (biased, context) names, a CSV file or a preset.
        non_biased: The classes of non_biased_mAP, by default all. Biased ones are left out.
        dataloader_idx: Which to watch, of several validation or test loaders.
        verbose: Whether to print the table.
        **kwargs: As for ``PairCallback``.

    Attributes:
        scores: The figures of the last validation or test.
    """

    def __init__(
        self,
        pairs: PairSource | None = None,
        *,
        non_biased: Sequence[str] | None = None,
        dataloader_idx: int = 0,
        verbose: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(pairs, **kwargs)
        self.non_biased = non_biased
        self.dataloader_idx = dataloader_idx
        self.verbose = verbose
        self.scores: PairScores | None = None
        self._logits = EpochLogits()
        self._hook = ExitStack()
        self._calls: list[Call] = []
        self._weight: Tensor | None = None
        self._title = ""
        self._logs_map: dict[str, bool] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Forget the last run's scores."""
        self.scores, self._logs_map = None, {}

    def check_settings(self, trainer: Trainer) -> None:
        """Check the names in ``non_biased`` too."""
        super().check_settings(trainer)
        index_classes(self.non_biased or [], self.class_names(trainer), "non_biased")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check the settings before the first step."""
        self.check_settings(trainer)
        self.record_pairs(trainer)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Begin to collect logits."""
        self.check_settings(trainer)
        self._layer, self._layer_name = (
            self.classifier_layer(trainer),
            self.classifier_name(trainer),
        )
        loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        loaders = list(loaders.values()) if isinstance(loaders, dict) else loaders
        loaders = loaders if isinstance(loaders, list | tuple) else [loaders]
        if not 0 <= self.dataloader_idx < len(loaders):
            raise InputError(f"dataloader_idx is {self.dataloader_idx}, of {len(loaders)} loaders.")
        self._logits.start(loaders[self.dataloader_idx])

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Watch the classifier for one batch."""
        self._calls = self._hook.enter_context(watch_calls(self._layer, copy_output=True))

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Keep its logits."""
        self._hook.close()
        calls, self._calls = self._calls, []
        if dataloader_idx != self.dataloader_idx:
            return
        targets = self.targets_of(trainer, batch)
        columns = [logits_of(calls, targets, self._layer_name, "an evaluation step")]
        if isinstance(self._layer, SplitBiasedHead):
            with trainer.precision_plugin.forward_context():
                columns += self._layer.group_logits(*calls[0].args, **calls[0].kwargs)
        self._logits.update(torch.cat(columns, dim=1), targets)
        if batch_idx == 0:  # By the epoch's end, weight averaging may have swapped them back.
            linear = self._layer if isinstance(self._layer, nn.Linear) else None
            self._weight = linear.weight.detach().clone() if linear else None

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Score and log. Until discovery has found the pairs, their means are NaN."""
        if (seen := self._logits.finish()) is None:
            return
        pairs, classes = self.current_pairs(trainer) or [], self.class_names(trainer)
        logits, *by_group = seen[0].split(len(classes), dim=1)
        group_logits = ByContext(*by_group) if by_group else None
        scores = score_pairs(logits, seen[1], pairs, classes, self.non_biased, group_logits)
        if trainer.sanity_checking:
            return
        figures, prefix = scores.flat(), "test" if trainer.testing else "val"
        if self._weight is not None:
            similarity = pair_similarity(self._weight, index_pairs(pairs, classes))
            figures["pair_similarity"] = similarity.mean()
        if not self._may_log_map(trainer, prefix):
            del figures["mAP"]
        # Every rank has the same values; sync_dist only tells Lightning so.
        pl_module.log_dict({f"{prefix}/{k}": v for k, v in figures.items()}, sync_dist=True)
        self.scores, self._title = scores, "Test" if trainer.testing else "Validation"
        if trainer.state.fn == "fit":
            self._title += f", epoch {trainer.current_epoch}"

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Print the table."""
        if self.verbose and trainer.is_global_zero:
            self.print_table()
        if self.scores is None and stage != "predict":
            rank_zero_warn(f"{self.name} saw no validation or test batch, so it has no scores.")

    def print_table(self) -> None:
        """Print the last scores, pair by pair."""
        if self.scores is not None and self.scores.pairs:
            print_pair_scores(self.scores, self._title)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Leave no hook behind."""
        self._hook.close()

    def _may_log_map(self, trainer: Trainer, prefix: str) -> bool:
        """Whether ``mAP`` is ours to log. Lightning would average it with one of the module's."""
        if prefix not in self._logs_map:
            hook = "on_test_epoch_end" if trainer.testing else "on_validation_epoch_end"
            later = is_overridden(hook, trainer.lightning_module)
            self._logs_map[prefix] = not later and f"{prefix}/mAP" not in trainer.callback_metrics
        return self._logs_map[prefix]
