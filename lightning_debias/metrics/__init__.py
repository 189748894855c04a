"""Multi-label metrics: tensor functions, and torchmetrics classes over them."""

from lightning_debias.metrics.ranking import average_precision, hard_negative_rate
from lightning_debias.metrics.summary import LogitCollector, MultiLabelMetrics, summarise
from lightning_debias.metrics.thresholded import precision_recall_f1

__all__ = [
    "LogitCollector",
    "MultiLabelMetrics",
    "average_precision",
    "hard_negative_rate",
    "precision_recall_f1",
    "summarise",
]
