"""Arrays and settings in the form that the native module takes."""

import json
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[np.float32]
Data: TypeAlias = ArrayLike | Mapping[str, ArrayLike]
FilePath: TypeAlias = str | os.PathLike[str]
Named: TypeAlias = list[tuple[str, Array]]


def as_array(values: Any) -> Array:
    """With no copy where they are float32 already. A PyTorch tensor is taken too."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"expected real numbers, not {array.dtype}")
    return np.require(array, np.float32, "A")


def named(data: Data) -> Named:
    """A single array has the empty name, which stands for a model's only input or output."""
    if isinstance(data, Mapping):
        return [(name, as_array(values)) for name, values in data.items()]
    return [("", as_array(data))]


def rows_of(arrays: Named) -> int:
    return max((len(array) for _, array in arrays if array.ndim), default=1) or 1


def settings(given: Mapping[str, Any]) -> str:
    if isinstance(given.get("parameters"), str):
        given = {**given, "parameters": [given["parameters"]]}
    return json.dumps(given, default=lambda value: np.asarray(value).tolist(), allow_nan=False)
