"""A module whose forward pass and sweeps run in nilgrad, inside PyTorch's autograd."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from .. import _native
from .._model import Device
from .._values import as_array
from ._autograd import Pass, Sweeps
from ._capture import PLAIN, Frame, refuse_parts
from ._graph import Graph, settings_of
from ._rules import NothingToDo, Unsupported
from ._threads import rest_threads
from ._translate import state_of

# The most graphs that one module keeps. They share one copy of the weights.
_MOST_GRAPHS = 8


class Wrapped(nn.Module):
    """See `wrap`."""

    _module: nn.Module
    _device: Device
    _options: Mapping[str, Any]
    _graphs: list[Graph]
    # The last one in use.
    _solver: _native.Solver | None

    def __init__(self, module: nn.Module, device: str | int | Device, options: Mapping[str, Any]) -> None:
        super().__init__()
        for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
            vars(self)[name] = vars(module)[name]
        vars(self).update(_module=module, _device=Device(device), _options=options, _graphs=[], _solver=None)
        del vars(self)["training"]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_module" not in vars(self):
            raise AttributeError(name)
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._module, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._module[key]  # type: ignore[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return Wrapped, (self._module, self._device, self._options)

    def train(self, mode: bool = True) -> "Wrapped":
        self._module.train(mode)
        return self

    def _make_way(self) -> None:
        if self._device.info.backend == "cpu":
            rest_threads()

    def _graph(self, arguments: Frame, inputs: list[Tensor], state: Mapping[str, Tensor]) -> Graph:
        refuse_parts(self._module)
        if not inputs:
            raise NothingToDo("the call has no tensor among its arguments")
        for _, leaf in arguments.others:
            if not isinstance(leaf, PLAIN):
                raise Unsupported(
                    f"an argument is a {type(leaf).__name__}; give tensors, numbers, text, lists or dicts"
                )
        kind = (arguments, [(x.dim(), x.dtype, x.requires_grad) for x in inputs], settings_of(self._module))
        graph = next((graph for graph in self._graphs if graph.serves(kind, inputs, state)), None)
        if graph is None:
            # The batch is left open, and so is any other length once it has been seen to change.
            axes = [{0} if x.dim() else set() for x in inputs]
            for other in (other for other in self._graphs if other.kind[:2] == kind[:2]):
                for own, x, shape, known in zip(axes, inputs, other.shapes, other.axes, strict=True):
                    own |= known | {axis for axis, length in enumerate(shape) if x.shape[axis] != length}
            earlier = next(iter(self._graphs), None)
            # The trace is no part of the caller's pass, whose tensors a checkpoint counts.
            with torch.inference_mode(False), saved_tensors_hooks(Tensor.detach, lambda x: x):
                with suppress(RuntimeError, ValueError):
                    graph = Graph(self._module, kind, arguments, inputs, axes, earlier)
                graph = graph or Graph(
                    self._module, kind, arguments, inputs, [set() for _ in inputs], earlier
                )
            # Tracing may leave equal attributes as new objects.
            graph.kind = (*kind[:2], settings_of(self._module))
        self._graphs = [graph, *(other for other in self._graphs if other is not graph)][:_MOST_GRAPHS]
        return graph

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        (arguments, inputs), state = Frame.split((args, kwargs)), state_of(self._module)
        graph = self._graph(arguments, inputs, state)
        named = [(name, as_array(x)) for name, x in zip(graph.inputs, inputs, strict=True)]
        learns = torch.is_grad_enabled() and any(graph.capture.differentiable)
        input_gradient = any(x.requires_grad for x in inputs)
        solver = self._solver = graph.solver(
            self._device, self._options, named, learns, input_gradient, self._solver
        )
        # So that manual_seed and checkpointing get the same masks again.
        step = int(torch.randint(2**62, ())) if graph.is_random else 0
        self._make_way()
        solver.set_parameters([(name, as_array(state[name])) for name in graph.stored])
        results, tape = solver.forward(named, step)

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
            given = [
                *zip(graph.inputs, inputs, strict=True),
                *((name, state[name]) for name in graph.trained),
            ]
            sources = {name: x for name, x in given if x.requires_grad}
            source_kinds, output_kinds = (
                {name: (x.device, x.dtype) for name, x in pairs}
                for pairs in (sources.items(), zip(graph.outputs, outputs, strict=True))
            )
            shapes = {name: values.shape for name, values in results.items()}
            run = Pass(solver, self._make_way, tape, source_kinds, output_kinds, shapes)
            tied = Sweeps.apply((run, outputs, graph.capture.differentiable), *sources.values())
            outputs = tied[len(sources) :]
        count = graph.capture.returned
        for at, values in zip(graph.capture.overwritten, outputs[count:], strict=True):
            inputs[at].copy_(values)
        return graph.capture.results.filled(outputs[:count])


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
        wrapped._graph(*Frame.split((args, kwargs)), state_of(module))
    return wrapped
