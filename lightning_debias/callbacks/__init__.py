"""Callbacks for any Trainer."""

from lightning_debias.callbacks.box_supervision import BoxSupervision
from lightning_debias.callbacks.cam import CAMRegularizer
from lightning_debias.callbacks.context_offset import ContextOffset
from lightning_debias.callbacks.decorrelation import AttributeDecorrelation
from lightning_debias.callbacks.feature_split import FeatureSplit
from lightning_debias.callbacks.group_dro import GroupDRO
from lightning_debias.callbacks.observers.discovery import BiasDiscovery
from lightning_debias.callbacks.observers.monitor import BiasMonitor
from lightning_debias.callbacks.removal import RemoveCooccurImages, RemoveCooccurLabels
from lightning_debias.callbacks.snapshot import ConfounderSnapshot
from lightning_debias.callbacks.split_biased import SplitBiased
from lightning_debias.callbacks.tap.method import DebiasMethod
from lightning_debias.callbacks.tap.step import Step
from lightning_debias.callbacks.weighting import ClassBalancing, NegativePenalty, WeightedLoss
from lightning_debias.checkpoints.tensor_files import AtomicCheckpointIO
from lightning_debias.training.ema import EMA
from lightning_debias.training.finite import NonFiniteGuard
from lightning_debias.training.stage_callback import StageCallback

__all__ = [
    "EMA",
    "AtomicCheckpointIO",
    "AttributeDecorrelation",
    "BiasDiscovery",
    "BiasMonitor",
    "BoxSupervision",
    "CAMRegularizer",
    "ClassBalancing",
    "ConfounderSnapshot",
    "ContextOffset",
    "DebiasMethod",
    "FeatureSplit",
    "GroupDRO",
    "NegativePenalty",
    "NonFiniteGuard",
    "RemoveCooccurImages",
    "RemoveCooccurLabels",
    "SplitBiased",
    "StageCallback",
    "Step",
    "WeightedLoss",
]
