"""A module whose forward pass and sweeps run in nilgrad, inside PyTorch's autograd."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _native
from .._model import Device
from .._values import Named, as_array, rows_of, settings
from ._capture import PLAIN, Capture, Frame, refuse_hooks, shape_guard
from ._rules import Unsupported
from ._threads import rest_threads
from ._translate import Translation, state_of

# The most graphs that one module keeps. Each has a copy of the weights on the device.
_MOST_GRAPHS = 8


def _settings_of(module: nn.Module) -> list[Any]:
    """What a graph takes as fixed: each part's mode and plain attributes, and the kinds of its tensors."""
    found: list[Any] = []
    for part in module.modules():
        found += [type(part), len(part._forward_hooks), len(part._forward_pre_hooks)]
        for value in vars(part).values():
            if isinstance(value, PLAIN):
                found.append(value)
            elif isinstance(value, Tensor):
                found.append((id(value), value._version))
        tensors = [*part._parameters.values(), *part._buffers.values()]
        found += [(x.shape, x.dtype, x.requires_grad) for x in tensors if x is not None]
    return found


class _Graph:
    """A module in one mode, for the arguments that its guards allow."""

    def __init__(
        self, module: nn.Module, kind: Any, arguments: Frame, inputs: list[Tensor], axes: list[set[int]]
    ) -> None:
        self.kind, self.shapes, self.axes = kind, [x.shape for x in inputs], axes
        self.capture = Capture(module, arguments, inputs, [sorted(own) for own in axes])
        translation, state = Translation(module, self.capture, open_norms=True), state_of(module)
        self.inputs = [f"input {number}" for number in range(len(inputs))]
        self.outputs = [f"output {number}" for number in range(len(self.capture.dtypes))]
        floats = {name: False for name, x in state.items() if x.is_floating_point()}
        proto, program = translation.to_onnx(
            self.inputs, self.outputs, [dict.fromkeys(own) for own in axes], floats
        )
        self.guards = [shape_guard(own, len(inputs)) for own in (self.capture.program, program)]
        self.model = _native.Model.from_onnx(proto.SerializeToString())
        self.changed, self.counts = translation.effects.changed, translation.effects.counts
        self.stored = [own.name for own in proto.graph.initializer if self.model.has_parameter(own.name)]
        self.trained = [name for name in self.stored if state[name].requires_grad]
        # Such as a mask: a change to one needs a new graph.
        read = {name for node in proto.graph.node for name in node.input}
        self.fixed = {
            name: x.clone() for name, x in state.items() if name in read and name not in self.stored
        }
        self.solvers: dict[bool, tuple[_native.Solver, int]] = {}

    def serves(self, kind: Any, inputs: list[Tensor], state: Mapping[str, Tensor]) -> bool:
        return (
            kind == self.kind
            and (self.shapes == [x.shape for x in inputs] or all(guard(inputs) for guard in self.guards))
            and all(torch.equal(state[name], x) for name, x in self.fixed.items())
        )

    def solver(
        self, device: Device, options: Mapping[str, Any], inputs: Named, learns: bool, input_gradient: bool
    ) -> _native.Solver:
        """One that does not learn has no sweeps, and keeps no activations."""
        rows = rows_of(inputs)
        if learns not in self.solvers or self.solvers[learns][1] < rows:
            own = {"batch": rows, "mode": "train", "seed": int(torch.randint(2**62, ()))} | dict(options)
            own |= {"parameters": self.trained if learns else [], "input_gradient": learns and input_gradient}
            self.solvers[learns] = _native.Solver(device._native, self.model, settings(own), inputs), rows
        return self.solvers[learns][0]


class _Sweeps(torch.autograd.Function):
    """Ties outputs that the device has formed to the inputs and parameters that they came from."""

    @staticmethod
    def forward(ctx: Any, run: Any, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.solver, ctx.make_way, ctx.tape, ctx.names, graph, outputs, ctx.shapes = run
        ctx.outputs, ctx.kinds = graph.outputs, [(x.device, x.dtype) for x in sources]
        ctx.mark_non_differentiable(
            *(y for y, own in zip(outputs, graph.capture.differentiable, strict=True) if not own)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Unsupported("create_graph=True needs second derivatives, which nilgrad does not have")
        named = {name: np.zeros(shape, np.float32) for name, shape in ctx.shapes.items()}
        named |= {
            name: as_array(seed) for name, seed in zip(ctx.outputs, seeds, strict=True) if seed is not None
        }
        ctx.make_way()
        gradients = ctx.solver.backward(ctx.tape, list(named.items()))
        wanted = zip(ctx.names, ctx.kinds, ctx.needs_input_grad[1:], strict=True)
        return None, *(
            torch.from_numpy(gradients[name]).to(*kind) if needed else None for name, kind, needed in wanted
        )


class Wrapped(nn.Module):
    """See `wrap`."""

    _module: nn.Module

    def __init__(self, module: nn.Module, device: str | int | Device, options: Mapping[str, Any]) -> None:
        super().__init__()
        for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules", "training"):
            self.__dict__[name] = module.__dict__[name]
        self.__dict__["_module"] = module
        self._device, self._options = Device(device), options
        self._graphs: list[_Graph] = []

    def __getattr__(self, name: str) -> Any:
        if "_module" not in self.__dict__:
            raise AttributeError(name)
        return getattr(self._module, name)

    def train(self, mode: bool = True) -> "Wrapped":
        self._module.train(mode)
        self.training = mode
        return self

    def _make_way(self) -> None:
        if self._device.info.backend == "cpu":
            rest_threads()

    def _graph(self, arguments: Frame, inputs: list[Tensor], state: Mapping[str, Tensor]) -> _Graph:
        refuse_hooks(self._module)
        if not inputs:
            raise Unsupported("the call has no tensor among its arguments")
        for _, leaf in arguments.others:
            if not isinstance(leaf, PLAIN):
                raise Unsupported(
                    f"an argument is a {type(leaf).__name__}; give tensors, numbers, text, lists or dicts"
                )
        kind = (arguments, [(x.dim(), x.dtype, x.requires_grad) for x in inputs], _settings_of(self._module))
        graph = next((graph for graph in self._graphs if graph.serves(kind, inputs, state)), None)
        if graph is None:
            # The batch is left open, and so is any other length once it has been seen to change.
            axes = [{0} if x.dim() else set() for x in inputs]
            for other in (other for other in self._graphs if other.kind[:2] == kind[:2]):
                for own, x, shape, known in zip(axes, inputs, other.shapes, other.axes, strict=True):
                    own |= known | {axis for axis, length in enumerate(shape) if x.shape[axis] != length}
            try:
                graph = _Graph(self._module, kind, arguments, inputs, axes)
            except Unsupported:
                raise
            except (RuntimeError, ValueError):
                graph = _Graph(self._module, kind, arguments, inputs, [set() for _ in inputs])
        self._graphs = [graph, *(other for other in self._graphs if other is not graph)][:_MOST_GRAPHS]
        return graph

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        (arguments, inputs), state = Frame.split((args, dict(sorted(kwargs.items())))), state_of(self._module)
        graph = self._graph(arguments, inputs, state)
        named = [(name, as_array(x)) for name, x in zip(graph.inputs, inputs, strict=True)]
        learns = torch.is_grad_enabled() and any(graph.capture.differentiable)
        solver = graph.solver(
            self._device, self._options, named, learns, any(x.requires_grad for x in inputs)
        )
        self._make_way()
        solver.set_parameters([(name, as_array(state[name])) for name in graph.stored])
        results, tape = solver.forward(named)

        with torch.no_grad():
            for name in graph.changed:
                state[name].copy_(torch.from_numpy(results[f"new {name}"]))
            for name, count in graph.counts.items():
                state[name].add_(count)
        kinds = zip(graph.outputs, graph.capture.dtypes, strict=True)
        outputs: Sequence[Tensor] = [
            torch.from_numpy(results[name]).to(inputs[0].device, dtype) for name, dtype in kinds
        ]
        if learns:
            shapes = {name: values.shape for name, values in results.items()}
            run = (solver, self._make_way, tape, [*graph.inputs, *graph.trained], graph, outputs, shapes)
            outputs = _Sweeps.apply(run, *inputs, *(state[name] for name in graph.trained))
        return graph.capture.results.filled(outputs)


def as_arguments(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple holds positional arguments, and a mapping keyword ones. Anything else is the only one."""
    if isinstance(example, Mapping):
        return (), dict(example)
    return (example if isinstance(example, tuple) else (example,)), {}


def wrap(
    module: nn.Module, example: Any = None, device: str | int | Device = "auto", **options: Any
) -> nn.Module:
    """A module with the same parameters and buffers, whose forward pass and gradients nilgrad computes.

    With an `example` of its arguments, it is traced at once, and else at its first call. `options` are
    a Solver's, such as memory_limit, precision or terms.
    """
    wrapped = Wrapped(module, device, options)
    if example is not None:
        args, kwargs = as_arguments(example)
        wrapped._graph(*Frame.split((args, dict(sorted(kwargs.items())))), state_of(module))
    return wrapped
