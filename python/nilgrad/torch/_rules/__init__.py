"""The operators that nilgrad translates itself. Each rule takes all of its operator's arguments.

Most are here because ONNX has a node for them. The rest are here because PyTorch's decomposition has another
gradient than the operator, overflows, or is missing.
"""

# Importing these fills the table.
from . import (  # noqa: F401
    elementwise,
    indexing,
    layers,
    movement,
    random,
    ranking,
    recurrent,
    reductions,
    special,
    windows,
)
from .table import DIRECT, rule_for

__all__ = ["DIRECT", "rule_for"]
