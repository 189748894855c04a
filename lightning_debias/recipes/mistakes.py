"""Tell a user's mistake from what may be a bug."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_debias.errors import InputError, message_of
from lightning_debias.files.writing import disk_is_full, write_failure


@contextmanager
def as_input_error() -> Iterator[None]:
    """Raise any mistake of the user's as an ``InputError`` that holds only its message."""
    try:
        yield
    except Exception as error:
        if (message := _user_message(error)) is None:
            raise
        raise InputError(message) from error


def _user_message(error: BaseException) -> str | None:
    """Return the message of a user's mistake, or None for what may be a bug."""
    if isinstance(error, InputError):
        return message_of(error)
    place = getattr(error, "filename", None) or "the run's files"
    if write_failure(error, place) == disk_is_full(place):
        return disk_is_full(place)
    if isinstance(error, MisconfigurationException) or (
        isinstance(error, OSError) and error.filename
    ):
        return str(error)
    if isinstance(error, RuntimeError) and "in loading state_dict" in str(error):
        details = textwrap.shorten(str(error), 400)
        return f"The checkpoint's weights do not fit the model of this run. {details}"
    return None
