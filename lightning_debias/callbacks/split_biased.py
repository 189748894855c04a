"""Singh et al.'s baseline that makes each biased class two: exclusive and co-occurring."""

from collections import Counter
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_debias.bias.pairs import PairSource
from lightning_debias.callbacks.tap.method import DebiasMethod
from lightning_debias.callbacks.tap.step import Step
from lightning_debias.errors import InputError, some
from lightning_debias.network.heads import SplitBiasedHead
from lightning_debias.training.classifier import MultiLabelClassifier
from lightning_debias.training.losses import CERTAINLY_ABSENT


class SplitBiased(DebiasMethod):
    """Trains a ``SplitBiasedHead``, while the module still sees one logit for each class.

    An image belongs to at most one of a split class's two halves. The module's loss gets that
    half's logit, and the other half's loss, whose target is always 0, is added as a penalty.

    Args:
        pairs: (biased, context) names, a CSV file or a preset. A class may have only one context.
        loss: The module's loss, as a function of (logits, targets). By default
            MultiLabelClassifier's own, or else the mean binary cross-entropy.
        **kwargs: As for ``DebiasMethod``.
    """

    splits_classes = True

    def __init__(
        self,
        pairs: PairSource | None = None,
        *,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(pairs, **kwargs)
        self.loss = loss

    def prepare(self, trainer: Trainer) -> None:
        """Check the head and the pairs."""
        if not isinstance(layer := self.classifier_layer(trainer), SplitBiasedHead):
            raise InputError(
                f"{self.name} needs a SplitBiasedHead as the classifier, for its extra weights, "
                f"but {self.classifier_name(trainer)!r} is a {type(layer).__name__}."
            )
        if self.loss is None and not isinstance(trainer.lightning_module, MultiLabelClassifier):
            rank_zero_warn(
                f"{self.name} takes your loss to be the mean binary cross-entropy. If it is "
                "another, pass it as loss=."
            )
        contexts = Counter(biased for biased, _ in self.current_pairs(trainer) or [])
        if several := [name for name, count in contexts.items() if count > 1]:
            raise InputError(
                f"{self.name} allows one context a class, but {some(several)} has more."
            )

    def begin(self, trainer: Trainer) -> None:
        """Split the biased classes."""
        cast(SplitBiasedHead, self.classifier_layer(trainer)).split(self.columns[0])

    def replace_logits(self, step: Step) -> Tensor:
        """Return the logits of the image's own halves; merged, where its context is unknown."""
        chosen, _, settled = _halves(step)
        return torch.where(settled, chosen, step.logits)

    def penalties(self, step: Step) -> dict[str, Tensor]:
        """Return the loss of the other halves."""
        with step.module.trainer.precision_plugin.forward_context():
            _, other, settled = _halves(step)
        loss: Callable[[Tensor, Tensor], Tensor] = F.binary_cross_entropy_with_logits
        targets = torch.zeros_like(step.targets)
        if self.loss is not None or isinstance(step.module, MultiLabelClassifier):
            loss = self.loss or cast(MultiLabelClassifier, step.module).compute_loss
            targets = step.targets.clamp(max=0)  # Its mean is then over the same known entries.
        return {"split_biased": loss(other.float().where(settled, CERTAINLY_ABSENT), targets)}


def _halves(step: Step) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (B, M) logits of an image's own half and the other, and where that is known."""
    exclusive, cooccur = cast(SplitBiasedHead, step.classifier).group_logits(step.features)
    groups = step.groups
    cooccurs = step.mark(groups.cooccur, step.biased)
    known = groups.cooccur | groups.exclusive | (step.targets[:, step.biased] == 0)
    chosen, other = cooccur.where(cooccurs, exclusive), exclusive.where(cooccurs, cooccur)
    return chosen, other, step.mark(known, step.biased)
