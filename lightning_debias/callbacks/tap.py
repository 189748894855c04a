"""How callbacks reach a network, ours or anyone's: by layer names, batch keys and hooks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from lightning_debias.errors import InputError, suggest

BatchKey = int | str


def find_layer(module: nn.Module, name: str) -> nn.Module:
    """Return the submodule with a dotted name."""
    layers: dict[str, nn.Module] = dict(module.named_modules(remove_duplicate=False))
    if name not in layers:
        hint = suggest(name, layers) or f" Its top level has {list(dict(module.named_children()))}."
        raise InputError(f"{type(module).__name__} has no layer named {name!r}.{hint}")
    return layers[name]


def pick(batch: Any, key: BatchKey, option: str) -> Any:
    """Return ``batch[key]``, or say which keys there are and which option sets the key."""
    if isinstance(batch, Mapping):
        keys = list(batch)
    elif isinstance(batch, Sequence):
        keys = list(range(-len(batch), len(batch)))
    else:
        raise InputError(f"A batch must be a tuple or a dict, but is a {type(batch).__name__}.")
    if key not in keys:
        shown = keys[-len(batch) :]
        raise InputError(f"The batch has no entry {key!r}. Set {option}= to one of {shown}.")
    return batch[key]


def pick_targets(batch: Any, key: BatchKey, num_classes: int) -> Tensor:
    """Return a batch's (B, M) targets."""
    targets = pick(batch, key, "targets")
    if not isinstance(targets, Tensor) or targets.shape[1:] != (num_classes,):
        found = tuple(targets.shape) if isinstance(targets, Tensor) else type(targets).__name__
        raise InputError(
            f"batch[{key!r}] should be targets of shape (images, {num_classes}), but is {found}. "
            "Say where the targets are with targets=."
        )
    return targets


@contextmanager
def watch_calls(layer: nn.Module) -> Iterator[list[tuple[tuple[Any, ...], dict[str, Any]]]]:
    """Record the arguments of each call of a layer. The hook ends with the block."""
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
    with layer.register_forward_pre_hook(
        lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True
    ):
        yield calls
