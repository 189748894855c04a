"""The labels of the whole training set, for methods that count them."""

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_debias.bias.labels import as_columns
from lightning_debias.callbacks.tap.pair_callback import PairCallback, our_data
from lightning_debias.callbacks.tap.passes import training_batches
from lightning_debias.errors import InputError
from lightning_debias.network.access import any_soft, refuse_soft
from lightning_debias.runtime.distributed import join_ranks


def labels_at_hand(callback: PairCallback, trainer: Trainer) -> Tensor | None:
    """Return the (N, M + K) labels that an argument or our DataModule gives, or None."""
    given, data = callback.shared(trainer, "train_targets"), our_data(trainer)
    if given is None:
        return data.table("train").all_contexts.values if data else None
    classes, others = len(callback.class_names(trainer)), len(callback.other_contexts(trainer))
    labels = as_columns(torch.as_tensor(given).cpu(), classes)
    if labels.shape[1:] != (classes + others,):
        raise InputError(
            f"train_targets must be (images, {classes + others}), not {tuple(labels.shape)}."
            + " The contexts' columns follow those of the classes." * bool(others)
        )
    refuse_soft(any_soft(labels), callback.name)
    return labels


def read_training_labels(callback: PairCallback, trainer: Trainer) -> Tensor:
    """Return the (N, M + K) labels from one pass over the run's loader, shared among the ranks."""
    loader = trainer.train_dataloader
    # A stream may shuffle by a state of its own, which a pass would advance.
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        raise InputError(
            f"{callback.name} counts the training labels, and can pass only over one DataLoader "
            "whose dataset has indices. Give it the (images, classes) labels as train_targets=."
        )
    rank_zero_info(
        f"{callback.name} is counting the labels in one pass over the training data. "
        "Give it train_targets= to skip this."
    )
    parts = []
    with isolate_rng():
        for batch in training_batches(trainer):
            targets = callback.contexts_of(trainer, batch).values
            refuse_soft(any_soft(targets), callback.name)
            parts.append(targets.to("cpu", torch.int8))
    return join_ranks(parts)
