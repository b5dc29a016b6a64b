"""Refusals, and the line of the user's source that they point to."""

import traceback
from collections.abc import Iterable
from pathlib import Path

import torch

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


class Unsupported(ValueError):
    """The module does something for which nilgrad cannot give PyTorch's result."""


class NeedsValues(Unsupported):
    """A branch or a shape depends on a tensor's values, so that no one graph can hold the call."""


class Empty(NeedsValues):
    """The device takes no tensor without elements."""

    def __init__(self, message: str = "a tensor is empty") -> None:
        super().__init__(message)


def users_line(frames: Iterable[str] | None = None) -> str:
    """The innermost of a traceback's frames that is neither PyTorch's nor nilgrad's. By default, of the
    present one."""
    found = traceback.format_stack() if frames is None else frames
    users = [frame for frame in found if not any(folder in frame for folder in _LIBRARIES)]
    return "\n" + users[-1].rstrip() if users else ""


def located(cause: Unsupported, name: str, line: str) -> Unsupported:
    """The same refusal, as one of the call `name`."""
    return type(cause)(f"nilgrad cannot run {name}: {cause}{line}")
