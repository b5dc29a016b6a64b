"""Keeps PyTorch's threads off the cores while the CPU path runs."""

import ctypes

import torch

_SOFT_PAUSE = 1
# Looked up through PyTorch's own library, so that it is that of its OpenMP. Not every build has it.
_pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


def rest_threads() -> None:
    """After each parallel operation, OpenMP's threads would spin for milliseconds."""
    if _pause:
        _pause(_SOFT_PAUSE)
