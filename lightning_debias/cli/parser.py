"""The argument parser of every command."""

from typing import NoReturn

from lightning.pytorch.cli import LightningArgumentParser

from lightning_debias.errors import InputError


class Parser(LightningArgumentParser):
    """Reports a mistake without the pages of usage that would bury it."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Raise the message as an ``InputError``."""
        if not self.exit_on_error:  # jsonargparse is only trying whether a value fits a type.
            super().error(message, ex)
        raise InputError(message) from ex
