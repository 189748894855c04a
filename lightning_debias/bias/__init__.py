"""Biased pairs: their names, their four groups of images, and how to find them."""

from lightning_debias.bias.contexts import Contexts
from lightning_debias.bias.discovery import BiasedPair, find_biased_pairs
from lightning_debias.bias.groups import Groups, pair_groups
from lightning_debias.bias.pair_files import read_pairs, write_pairs
from lightning_debias.bias.pairs import index_pairs, named_pairs
from lightning_debias.bias.presets import PRESETS

__all__ = [
    "PRESETS",
    "BiasedPair",
    "Contexts",
    "Groups",
    "find_biased_pairs",
    "index_pairs",
    "named_pairs",
    "pair_groups",
    "read_pairs",
    "write_pairs",
]
