"""Heads: modules built from (in_features, num_classes) that map pooled features to logits.

A head that sets ``needs_feature_map = True`` also gets the (B, C, H, W) map, as a second argument.
"""

from lightning_debias.network.heads.ccd import CCDHead
from lightning_debias.network.heads.interventional import InterventionalHead
from lightning_debias.network.heads.linear import LinearHead
from lightning_debias.network.heads.local import LocalHead
from lightning_debias.network.heads.split_biased import SplitBiasedHead

__all__ = ["CCDHead", "InterventionalHead", "LinearHead", "LocalHead", "SplitBiasedHead"]
