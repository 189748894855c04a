"""Import paths of earlier releases, which programs, checkpoints and configs may still name."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "lightning_debias."

# Each old module, and those that now hold its names. The modules in a folder follow the folder.
_MOVED: dict[str, tuple[str, ...]] = {
    "callbacks.access": ("network.access",),
    "callbacks.base": ("training.stage_callback",),
    "callbacks.checkpoint_io": ("checkpoints.tensor_files",),
    "callbacks.discovery": ("callbacks.observers.discovery",),
    "callbacks.ema": ("training.ema",),
    "callbacks.method": ("callbacks.tap.method",),
    "callbacks.monitor": ("callbacks.observers.monitor",),
    "callbacks.pair_callback": ("callbacks.tap.pair_callback",),
    "callbacks.step": ("callbacks.tap.step",),
    "data.transforms": ("data.photos.transforms",),
    "models": ("training",),
    "models.backbone": ("network.backbone",),
    "models.heads": ("network.heads",),
    "models.maps": ("network.maps",),
    "preprocessing": ("data.photos.preprocessing",),
}


class _Aliases(MetaPathFinder, Loader):
    """Imports an old path as a module with the names that its successors have."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        homes = _homes(name.removeprefix(_PACKAGE)) if name.startswith(_PACKAGE) else ()
        return ModuleSpec(name, self, loader_state=homes, is_package=True) if homes else None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        for home in names["__spec__"].loader_state:
            for name, value in vars(importlib.import_module(_PACKAGE + home)).items():
                # A submodule is imported under its old name when it is asked for.
                if name == "__all__" or not (name[0] == "_" or isinstance(value, ModuleType)):
                    names[name] = value


def _homes(old: str) -> tuple[str, ...]:
    folder, _, name = old.rpartition(".")
    return _MOVED.get(old) or tuple(f"{home}.{name}" for home in _MOVED.get(folder, ()))


def install() -> None:
    """Make the old paths importable."""
    sys.meta_path.append(_Aliases())
