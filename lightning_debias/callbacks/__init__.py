"""Callbacks for any Trainer."""

from lightning_debias.callbacks.base import StageCallback
from lightning_debias.callbacks.ema import EMA
from lightning_debias.callbacks.snapshot import ConfounderSnapshot

__all__ = ["EMA", "ConfounderSnapshot", "StageCallback"]
