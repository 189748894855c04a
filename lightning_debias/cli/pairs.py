"""Give a command's callbacks their pairs, and see that a run on pairs is scored on them."""

from lightning.pytorch import Callback
from lightning.pytorch.utilities import rank_zero_info

from lightning_debias.bias.pairs import Pair, PairSource, named_pairs
from lightning_debias.callbacks import BiasDiscovery, BiasMonitor
from lightning_debias.callbacks.tap.pair_callback import PairCallback


def with_monitor(
    callbacks: list[Callback], pairs: PairSource | None, saved: list[Pair]
) -> list[Callback]:
    """Return the callbacks, with a ``BiasMonitor`` if there are pairs to score.

    Args:
        callbacks: Those of the config.
        pairs: The ``--pairs`` option, which overrides the config's pairs and its discovery.
        saved: The pairs in the checkpoint, if there is one.
    """
    on_pairs = [c for c in callbacks if isinstance(c, PairCallback) and c.needs_pairs]
    if (on_pairs or pairs or saved) and not any(isinstance(c, BiasMonitor) for c in on_pairs):
        on_pairs.append(BiasMonitor())
        callbacks = [*callbacks, on_pairs[-1]]
    if pairs is None:
        return callbacks
    for callback in on_pairs:
        callback.pairs = named_pairs(pairs)
    kept = [callback for callback in callbacks if not isinstance(callback, BiasDiscovery)]
    if len(kept) < len(callbacks):
        rank_zero_info("--pairs is given, so BiasDiscovery is left out.")
    return kept
