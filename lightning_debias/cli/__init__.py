"""The ``lightning`` command."""

from lightning_debias.cli.dispatch import main

__all__ = ["main"]
