"""The plain head."""

from torch import nn

from lightning_debias.network.heads.start import Bias, Classifier


class LinearHead(nn.Linear, Classifier):
    """One linear layer on the pooled features.

    Args:
        in_features: Width of the features.
        num_classes: Number of classes.
        bias: Whether each class has a bias term. It starts at zero, or with "prior" at the
            class's log odds in the training labels.
        init_scale: Scales the random starting weights.
    """

    def __init__(
        self, in_features: int, num_classes: int, bias: Bias = True, init_scale: float = 1.0
    ) -> None:
        super().__init__(in_features, num_classes, bias=bool(bias))
        self._start(bias, init_scale)
