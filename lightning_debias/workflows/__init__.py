"""Whole jobs, as functions."""

from lightning_debias.workflows.auditing import Audit, audit, audit_files
from lightning_debias.workflows.comparing import Comparison, compare
from lightning_debias.workflows.debiasing import debias
from lightning_debias.workflows.exporting import export
from lightning_debias.workflows.inspection import inspect
from lightning_debias.workflows.prediction import predict
from lightning_debias.workflows.refitting import Refit, refit, refit_checkpoint
from lightning_debias.workflows.thresholds import set_thresholds
from lightning_debias.workflows.voc_submission import write_voc_submission

__all__ = [
    "Audit",
    "Comparison",
    "Refit",
    "audit",
    "audit_files",
    "compare",
    "debias",
    "export",
    "inspect",
    "predict",
    "refit",
    "refit_checkpoint",
    "set_thresholds",
    "write_voc_submission",
]
