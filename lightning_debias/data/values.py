"""Settings as built-in values, which a checkpoint can hold."""

from collections.abc import Mapping
from typing import Any


def builtin(value: Any) -> Any:
    """Return a value with Python's numbers, strings and lists in place of NumPy's and torch's."""
    if hasattr(value, "tolist"):
        return builtin(value.tolist())
    if isinstance(value, Mapping):
        return {builtin(key): builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(builtin, value))
    return value
