"""Neural-network gradients on any GPU. `nilgrad.torch` and `nilgrad.keras` load when they are first used."""

import importlib
from types import ModuleType

from ._language import finetune, generate
from ._model import Device, Model
from ._native import __version__
from ._reports import Audit, Report
from ._solver import Gradients, Predictor, Solver, audit
from ._trainer import Trainer

__all__ = [
    "Audit",
    "Device",
    "Gradients",
    "Model",
    "Predictor",
    "Report",
    "Solver",
    "Trainer",
    "__version__",
    "audit",
    "finetune",
    "generate",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("torch", "keras"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
