"""Devices and models."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from numpy.typing import ArrayLike

from . import _native
from ._reports import Report, parsed
from ._values import Array, FilePath, named

# A name stands for the same device while that is in use, so that its users share their weights.
_OPEN: WeakValueDictionary[str, _native.Device] = WeakValueDictionary()


class Device:
    """Where the work runs: "auto", "hardware", "gpu", "cpu", or an adapter's number or a part of its name."""

    def __init__(self, name: "str | int | Device" = "auto") -> None:
        self._name: str = name._name if isinstance(name, Device) else str(name)
        self._native = _OPEN[self._name] = _OPEN.get(self._name) or _native.Device(self._name)
        self.info: Report = parsed(self._native.info())

    @staticmethod
    def adapters() -> list[Report]:
        """The machine's adapters, best first."""
        return list(parsed(_native.Device.adapters()))

    def __repr__(self) -> str:
        return f"Device({self.info.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self._name,)


class Model:
    """A network with its weights. A solver, predictor or trainer keeps those that it was made with."""

    def __init__(self, native: _native.Model) -> None:
        self._native = native

    @classmethod
    def load(cls, path: FilePath) -> "Model":
        """Reads an ONNX file."""
        return cls(_native.Model.load(path))

    @classmethod
    def from_onnx(cls, data: bytes) -> "Model":
        return cls(_native.Model.from_onnx(data))

    def to_onnx(self) -> bytes:
        return self._native.to_onnx()

    def save(self, path: FilePath) -> None:
        """Writes an ONNX file."""
        self._native.save(path)

    def state_dict(self) -> dict[str, Array]:
        """Copies of the parameters and of batch norm's statistics."""
        return self._native.state_dict()

    def set_parameters(self, parameters: Mapping[str, ArrayLike]) -> None:
        self._native = self._native.with_parameters(named(parameters))

    def load_weights(self, path: FilePath) -> None:
        """Takes the tensors of a safetensors file by name."""
        self._native = self._native.with_weights(path)

    def save_weights(self, path: FilePath) -> None:
        """Writes the state_dict as safetensors."""
        self._native.save_weights(path)

    def summary(self) -> Report:
        """Its inputs, outputs, operations and parameters."""
        summary: Report = parsed(self._native.summary()[0])
        return summary

    def __repr__(self) -> str:
        return self._native.summary()[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return Model.from_onnx, (self.to_onnx(),)


def require_model(model: object) -> _native.Model:
    if not isinstance(model, Model):
        raise TypeError(f"expected a nilgrad.Model, not {type(model).__name__}; see Model.load")
    return model._native
