"""Multi-label metrics: tensor functions, and torchmetrics classes over them."""

from lightning_debias.metrics.accuracy import group_accuracy, worst_group_accuracy
from lightning_debias.metrics.context import (
    context_average_precision,
    context_top_k_recall,
    false_alarm_rate,
)
from lightning_debias.metrics.leaning import Leaning, rates_at_equal_recall
from lightning_debias.metrics.pair_scores import PairScores, score_pairs
from lightning_debias.metrics.ranking import average_precision, hard_negative_rate
from lightning_debias.metrics.similarity import pair_similarity, split_similarity
from lightning_debias.metrics.summary import LogitCollector, MultiLabelMetrics, summarise
from lightning_debias.metrics.thresholded import precision_recall_f1

__all__ = [
    "Leaning",
    "LogitCollector",
    "MultiLabelMetrics",
    "PairScores",
    "average_precision",
    "context_average_precision",
    "context_top_k_recall",
    "false_alarm_rate",
    "group_accuracy",
    "hard_negative_rate",
    "pair_similarity",
    "precision_recall_f1",
    "rates_at_equal_recall",
    "score_pairs",
    "split_similarity",
    "summarise",
    "worst_group_accuracy",
]
