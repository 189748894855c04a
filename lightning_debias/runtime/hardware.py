"""Whether the installed torch can drive a GPU."""

import re

import torch
from lightning.pytorch.utilities import suggested_max_num_workers

from lightning_debias.errors import InputError, check_at_least

_REMEDY = (
    "Install a build that suits it; for a V100 or a Titan V, Xp or X that is:\n"
    "  pip install --force-reinstall 'torch<2.15' torchvision "
    "--index-url https://download.pytorch.org/whl/cu126\n"
    "To use the CPU instead, set CUDA_VISIBLE_DEVICES to an empty string."
)


def choose_device(name: str | None = None) -> torch.device:
    """Return the named device, or else the first GPU if there is one, once it is checked."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.device_count() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"{name!r} is not a device. Give one such as cpu or cuda:0.") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no {device}: torch sees {torch.cuda.device_count()} GPUs.")
    check_device(device)
    return device


def default_workers(given: int | None) -> int:
    """Return the loader's processes outside a Trainer: as given, or else some if there is a GPU."""
    if given is not None:
        check_at_least("num_workers", given, 0)
        return given
    return min(8, suggested_max_num_workers(1)) if torch.cuda.device_count() else 0


def check_device(device: torch.device) -> None:
    """Raise if ``device`` is a GPU for which this torch build has no driver or no kernels."""
    if device.type != "cuda" or torch.version.hip:
        return
    build = f"torch {torch.__version__} (CUDA {torch.version.cuda})"
    if not torch.cuda.is_available():
        raise InputError(f"{build} cannot start the GPU: its driver is old or missing. {_REMEDY}")
    major, minor = torch.cuda.get_device_capability(device)
    targets = torch.cuda.get_arch_list()
    if targets and not any(_runs_on(target, major, minor) for target in targets):
        raise InputError(
            f"{build} has no kernels for the {torch.cuda.get_device_name(device)} "
            f"(sm_{major}{minor}); it was built for {', '.join(targets)}. {_REMEDY}"
        )


def _runs_on(target: str, major: int, minor: int) -> bool:
    built = divmod(int(re.sub(r"\D", "", target)), 10)
    # Machine code (sm_) runs on later cards of its own generation; PTX (compute_) on any later one.
    return built <= (major, minor) and (built[0] == major or target.startswith("compute_"))
