"""One trace of a module, and the calls that it can serve."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._model import Device
from .._values import Named, as_array, rows_of, settings
from ._capture import PLAIN, Capture, Frame, shape_guard
from ._rules import Unsupported
from ._translate import Translation, state_of

_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}


def _snapshot(value: Any) -> Any:
    """Something that stays equal to a later snapshot while the attribute is unchanged."""
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, list | tuple | dict):
        return [_snapshot(own) for own in (value.items() if isinstance(value, dict) else value)]
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return value.shape, as_array(value).tobytes()
    # Any other object counts by its identity. A recurrent layer makes its weak references anew.
    return None if isinstance(value, weakref.ref) else (id(value), value)


def settings_of(module: nn.Module) -> list[Any]:
    """What a graph takes as fixed: each part's attributes and hooks, and its tensors' kinds and ties."""
    found: list[Any] = []
    numbers: dict[int, int] = {}
    for name, part in module.named_modules():
        found += [name, type(part), [*part._forward_hooks], [*part._forward_pre_hooks]]
        found += [_snapshot(value) for key, value in vars(part).items() if key not in _BOOKKEEPING]
        for x in [*part._parameters.values(), *part._buffers.values()]:
            if x is not None:
                found.append((numbers.setdefault(id(x), len(numbers)), x.shape, x.dtype, x.requires_grad))
    return found


class Graph:
    """A module in one mode, for the arguments that its guards allow."""

    def __init__(
        self,
        module: nn.Module,
        kind: Any,
        arguments: Frame,
        inputs: list[Tensor],
        axes: list[set[int]],
        earlier: "Graph | None",
    ) -> None:
        self.kind, self.shapes, self.axes = kind, [x.shape for x in inputs], axes
        self.capture = Capture(module, arguments, inputs, [sorted(own) for own in axes])
        translation, state = Translation(module, self.capture, open_norms=True), state_of(module)
        self.inputs = [f"input {number}" for number in range(len(inputs))]
        self.outputs = [f"output {number}" for number in range(len(self.capture.dtypes))]
        floats = {name: False for name, x in state.items() if x.is_floating_point()}
        proto, program = translation.to_onnx(
            self.inputs, self.outputs, [dict.fromkeys(own) for own in axes], floats, side_files=True
        )
        self.guards = [shape_guard(own, len(inputs)) for own in (self.capture.program, program)]
        weights = [(tensor.name, translation.bytes_of(tensor.name)) for tensor in proto.graph.initializer]
        self.model: _native.Model = _native.Model.from_parts(
            proto.SerializeToString(), weights, earlier.model if earlier else None
        )
        self.changed, self.counts = translation.effects.changed, translation.effects.counts
        self.stored = [own.name for own in proto.graph.initializer if self.model.has_parameter(own.name)]
        self.trained = [name for name in self.stored if state[name].requires_grad]
        # Such as a mask: a change to one needs a new graph.
        read = {name for node in proto.graph.node for name in node.input}
        self.fixed = {
            name: x.clone() for name, x in state.items() if name in read and name not in self.stored
        }
        if counters := self.counts.keys() & read:
            raise Unsupported(f"the module both counts in {min(counters)} and reads it; make it a float")
        self.is_random = any(node.op_type == "Dropout" for node in proto.graph.node)
        self.solvers: dict[bool, tuple[_native.Solver, int]] = {}

    def serves(self, kind: Any, inputs: list[Tensor], state: Mapping[str, Tensor]) -> bool:
        return (
            kind == self.kind
            and (self.shapes == [x.shape for x in inputs] or all(guard(inputs) for guard in self.guards))
            and all(torch.equal(state[name], x) for name, x in self.fixed.items())
        )

    def solver(
        self,
        device: Device,
        options: Mapping[str, Any],
        inputs: Named,
        learns: bool,
        input_gradient: bool,
        other: _native.Solver | None,
    ) -> _native.Solver:
        """One that does not learn has no sweeps or activations. A new one shares `other`'s weights."""
        rows = rows_of(inputs)
        if learns not in self.solvers or self.solvers[learns][1] < rows:
            wanted = {
                "parameters": self.trained if learns else [],
                "input_gradient": learns and input_gradient,
            }
            given = settings({"batch": rows, "mode": "train", **options, **wanted})
            if other:
                self.solvers[learns] = other.beside(self.model, given, inputs), rows
            else:
                self.solvers[learns] = _native.Solver(device._native, self.model, given, inputs), rows
        return self.solvers[learns][0]
