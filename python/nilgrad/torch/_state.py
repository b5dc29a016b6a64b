"""A module's tensors and attributes, around a call that must leave no mark."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers. One that is tied has its first name."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def as_arguments(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple holds positional arguments, and a mapping keyword ones. Anything else is the only one."""
    if isinstance(example, Mapping):
        return (), dict(example)
    return (example if isinstance(example, tuple) else (example,)), {}


@contextmanager
def attributes_kept(module: nn.Module) -> Iterator[None]:
    """Gives each part its attributes back, with the contents of those that are lists or dicts."""
    holders: list[Any] = [vars(part) for part in module.modules()]
    holders += [value for holder in holders for value in holder.values() if isinstance(value, list | dict)]
    contents = [list(holder) if isinstance(holder, list) else copy.copy(holder) for holder in holders]
    try:
        yield
    finally:
        for holder, old in zip(holders, contents, strict=True):
            if isinstance(holder, list):
                holder[:] = old
            elif list(holder) != list(old) or any(holder[key] is not old[key] for key in old):
                holder.clear()
                holder.update(old)
