"""The notes of readers, under the path that the workflows import."""

from lightning_debias.runtime.notes import announce, collecting

__all__ = ["announce", "collecting"]
