"""PyTorch modules on nilgrad: `wrap`, the back end of `torch.compile`, and `export`."""

from ._backend import backend
from ._errors import Unsupported
from ._export import export, state_dict, to_model
from ._wrap import wrap

__all__ = ["Unsupported", "backend", "export", "state_dict", "to_model", "wrap"]
