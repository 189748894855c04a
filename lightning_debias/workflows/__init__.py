"""Whole jobs, as functions."""

from lightning_debias.workflows.inspection import inspect
from lightning_debias.workflows.prediction import predict
from lightning_debias.workflows.voc_submission import write_voc_submission

__all__ = ["inspect", "predict", "write_voc_submission"]
