"""Singh et al.'s two baselines that take co-occurrence out of the training data."""

from functools import partial

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_debias.bias.contexts import Contexts
from lightning_debias.callbacks.tap.method import DebiasMethod
from lightning_debias.callbacks.tap.pair_callback import check_withholding, our_data
from lightning_debias.callbacks.tap.step import Step
from lightning_debias.errors import InputError


class RemoveCooccurLabels(DebiasMethod):
    """Clears the context's label on training images that have its biased class."""

    needs_context_class = True
    acts_on = "cooccur"

    def relabel(self, step: Step) -> Tensor:
        """Return the (B, M) targets. An unknown label stays unknown."""
        return step.targets.masked_fill(step.mark(step.groups.cooccur, step.context), 0)


class RemoveCooccurImages(DebiasMethod):
    """Trains only on images in which no pair co-occurs. It needs ``MultiLabelDataModule``.

    An epoch keeps its number of steps, so some of the remaining images are drawn twice.
    """

    serves_softmax = True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Tell the DataModule which images to withhold."""
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        if (data := our_data(trainer)) is None:
            raise InputError(
                f"{self.name} needs MultiLabelDataModule: a callback cannot take images out of "
                "another loader. Leave pair_groups(labels, pairs).cooccur.any(dim=1) out of your "
                "dataset instead."
            )
        labels = data.table("train").all_contexts
        data.withholding[self.name] = partial(self._withheld, trainer, labels)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check that the loader will withhold them."""
        check_withholding(trainer, self.name)
        super().on_train_start(trainer, pl_module)

    def _withheld(self, trainer: Trainer, labels: Contexts, epoch: int) -> Tensor | None:
        if epoch < self.first_epoch(trainer, trainer.lightning_module):
            return None
        if (pairs := self.current_pairs(trainer)) is None:
            raise InputError(
                f"{self.name} needs its pairs before the loader's workers begin this run's first "
                "epoch. Give it the pairs, or set num_workers to 0."
            )
        return labels.groups(pairs).cooccur.any(dim=1)
