"""Run the contest on one device, or on several through Lightning."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from lightning.fabric import Fabric
from torch.multiprocessing.spawn import ProcessRaisedException

from lightning_debias.errors import InputError
from lightning_debias.files.tensors import read_tensors, write_tensors
from lightning_debias.workflows.debiasing.candidates import Contest, Outcome


def run_contest(contest: Contest, device: torch.device, devices: int) -> Outcome:
    """Return the outcome, which is the same on any number of devices but for rounding."""
    if devices == 1:
        return contest.run(device)
    with tempfile.TemporaryDirectory(dir=contest.store.folder) as folder:
        fabric = Fabric(accelerator=device.type, devices=devices, strategy="ddp_spawn")
        try:
            fabric.launch(_on_a_rank, contest.run, Path(folder, "outcome.pt"))  # type: ignore[arg-type]
        except ProcessRaisedException as error:
            _, is_mistake, message = str(error).rpartition(f"{InputError.__name__}: ")
            raise InputError(message.strip()) if is_mistake else error from None
        return Outcome.of(read_tensors(Path(folder, "outcome.pt")))


def _on_a_rank(fabric: Fabric, run: Callable[[torch.device], Outcome], file: Path) -> None:
    outcome = run(fabric.device)
    if fabric.is_global_zero:
        write_tensors(outcome.as_plain(), file)
