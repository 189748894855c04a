"""What the tap asks of a method: the five kinds of change to a training step."""

from torch import Tensor, nn

from lightning_debias.callbacks.tap.pair_callback import PairCallback
from lightning_debias.callbacks.tap.step import Step


class StepChanger(PairCallback):
    """The hooks that the tap calls. ``DebiasMethod`` adds when they start, and what they need.

    Attributes:
        active: Whether the method has started, and has something to work on.
        columns: The (P,) columns of its pairs' classes, and those of their contexts.
    """

    active: bool
    columns: tuple[Tensor, Tensor]

    def before_step(self, step: Step) -> None:
        """Act before any of the step's work is queued on the device."""

    def relabel(self, step: Step) -> Tensor | None:
        """Return the (B, M) targets to give the module in place of the batch's."""

    def replace_logits(self, step: Step) -> Tensor | None:
        """Return the (B, M) logits to give the module. Only one method in a Trainer may."""

    def offsets(self, step: Step) -> Tensor | None:
        """Return (B, M) values to add to the logits."""

    def weights(self, step: Step) -> Tensor | None:
        """Return (B, M) weights for the entries of the module's element-wise loss."""

    def penalties(self, step: Step) -> dict[str, Tensor]:
        """Return terms to add to the loss. Each is logged as ``train/<name>``."""
        return {}

    def watched_layers(self) -> list[nn.Module]:
        """Return the layers whose calls should be in ``step.calls``."""
        return []

    def check_step(self, step: Step) -> None:
        """Check the run's first step, even if the method starts later."""

    def count_images(self, step: Step) -> None:
        """Note a step in which the method was active."""

    def overrides(self, hook: str) -> bool:
        """Whether this method makes one of the five kinds of change."""
        return getattr(type(self), hook) is not getattr(StepChanger, hook)
