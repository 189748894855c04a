"""Debias a trained model's last layer from one pass over its data."""

from lightning_debias.workflows.refitting.choice import RefitOptions
from lightning_debias.workflows.refitting.files import refit_checkpoint
from lightning_debias.workflows.refitting.in_place import refit
from lightning_debias.workflows.refitting.result import Refit

__all__ = ["Refit", "RefitOptions", "refit", "refit_checkpoint"]
