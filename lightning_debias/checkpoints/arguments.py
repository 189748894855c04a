"""The arguments with which a model, of any subclass, can be built again."""

import inspect
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lightning_debias.checkpoints.specs import plain


def constructor_arguments(module: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arguments of the ``__init__`` that calls this, and of the outermost subclass's.

    Lightning's ``save_hyperparameters`` merges the two, which breaks a subclass that fixes or
    alters an argument on its way to ``super().__init__``.
    """
    levels: list[dict[str, Any]] = []
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back) and frame.f_code.co_name == "__init__":
        names, varargs, keywords, values = inspect.getargvalues(frame)
        if not names or values[names[0]] is not module:
            break
        named = {name: values[name] for name in names[1:]} | (values[keywords] if keywords else {})
        if varargs and levels:  # *args go to the parent's first parameters that are still open.
            open_names = [name for name in levels[-1] if name not in named]
            named = dict(zip(open_names, values[varargs], strict=False)) | named
        levels.append(named)
    return levels[0], levels[-1]


def storable_arguments(
    received: dict[str, Any], outermost: dict[str, Any], described: dict[str, Any]
) -> dict[str, Any]:
    """Return the outermost arguments as plain values.

    Args:
        received: What the base class received.
        outermost: What the subclass received.
        described: What to store in place of an argument that reached the base class unchanged.
    """
    stored = {}
    for name, value in outermost.items():
        try:
            stored[name] = plain(
                described[name] if name in described and value is received[name] else value
            )
        except TypeError as error:
            rank_zero_warn(f"The argument {name!r} is left out of checkpoints: {error}.")
    return stored
