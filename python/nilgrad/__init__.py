"""Neural-network gradients on any GPU. `nilgrad.torch` and `nilgrad.keras` load when they are first used."""

import importlib
from types import ModuleType

from ._language import audit_chats, finetune, generate
from ._model import Device, Model
from ._native import __version__
from ._reports import Audit, Report, RowAudit
from ._solver import Gradients, Predictor, Solver, audit, audit_rows
from ._trainer import Trainer

__all__ = [
    "Audit",
    "Device",
    "Gradients",
    "Model",
    "Predictor",
    "Report",
    "RowAudit",
    "Solver",
    "Trainer",
    "__version__",
    "audit",
    "audit_chats",
    "audit_rows",
    "finetune",
    "generate",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("torch", "keras"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
