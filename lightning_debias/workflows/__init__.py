"""Whole jobs, as Python functions."""

from lightning_debias.workflows.prediction import predict

__all__ = ["predict"]
