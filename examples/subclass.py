r"""Subclass the model, and keep the whole command line.

python examples/subclass.py fit --config examples/singh_scenes.yaml \
    --config examples/methods/feature_split.yaml --model.smoothing 0.05
"""

from typing import Any

from torch import Tensor

from lightning_debias import MultiLabelClassifier
from lightning_debias.cli import main


class Smoothed(MultiLabelClassifier):
    """Smooths labels inside the loss, so that the callbacks still see the true ones.

    Args:
        smoothing: How far each known label moves towards one half.
    """

    def __init__(self, *args: Any, smoothing: float = 0.1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.smoothing = smoothing

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss on the smoothed labels."""
        soft = targets + self.smoothing * (0.5 - targets)
        return super().compute_loss(logits, soft.where(targets >= 0, -1))


if __name__ == "__main__":
    main(model_class=Smoothed)
