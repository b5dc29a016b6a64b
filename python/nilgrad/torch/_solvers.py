"""The solvers of one device for the stages that have run. They share one copy of the weights."""

import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import _native
from .._model import Device
from .._values import as_array, rows_of, settings
from ._autograd import Pass
from ._errors import Empty, NeedsValues
from ._nodes import Value
from ._stages import Stage
from ._threads import rest_threads

# What the solvers may keep that the last two calls have not used: nodes, and on a GPU the bytes of
# activations.
_SPARE_NODES = 1 << 16
_SPARE_BYTES = 2 << 30
# What any solver takes, counted in nodes.
_NODES_OF_A_SOLVER = 256
# The CPU path keeps activations up to this size, since fresh memory takes time.
_SMALL = 1 << 25
# The native part reads a weight in place if its name ends so.
_BORROWED = " (borrowed)"
# The types by which the native part tells the bits of floats that NumPy may lack.
_BITS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}


def _stays_half(weight: Tensor) -> bool:
    return weight.dtype in _BITS and weight.dim() > 1 and not weight.requires_grad


def _stored(weight: Tensor) -> Any:
    """A frozen matrix of 16 bits goes to the device as it is, and all else in float32."""
    if _stays_half(weight):
        return weight.detach().cpu().contiguous().view(_BITS[weight.dtype]).numpy()
    return as_array(weight)


@dataclass
class _Compiled:
    stage: Stage
    solver: _native.Solver
    names: dict[Value, str]
    last_call: int = -2
    has_activations: bool = False
    last_pass: "weakref.ref[Pass] | None" = None

    def awaits_backward(self) -> bool:
        run = self.last_pass() if self.last_pass else None
        return run is not None and not run.has_gone_back


class Solvers:
    """`options` are a Solver's."""

    def __init__(self, device: str | int | Device, options: Mapping[str, Any]) -> None:
        self.device = Device(device)
        self.options = options
        # Counts the calls of a module, each of which may run several stages.
        self.calls = 0
        self._compiled: OrderedDict[tuple[Stage, tuple[str, ...]], _Compiled] = OrderedDict()
        # The lengths at which each function of some weights first ran. Its nodes' count stands for it.
        self._first_lengths: dict[tuple[int, tuple[str, ...]], list[tuple[int, ...]]] = {}
        self._names = WeakIdKeyDictionary()
        self._numbers = itertools.count()
        self._lost_weights: list[str] = []
        self._lock = threading.Lock()
        self._is_cpu = self.device.info.backend == "cpu"

    def run(self, stage: Stage, known: Mapping[Value, Tensor]) -> Sequence[Tensor]:
        try:
            return self._run(stage, known)
        except ValueError as error:
            # Apart from the graph, the host can compute with integers that are too large for the device.
            if "whole numbers" in str(error) or "integers are exact" in str(error):
                raise NeedsValues(str(error)) from None
            raise

    def _run(self, stage: Stage, known: Mapping[Value, Tensor]) -> Sequence[Tensor]:
        compiled = self._ready(stage, known)
        names = compiled.names
        # So that manual_seed and checkpointing get the same masks again.
        step = int(torch.randint(2**62, (), device="cpu")) if stage.is_random else 0
        self._make_way()
        compiled.solver.set_parameters([(names[value], _stored(known[value])) for value in stage.weights])
        arrays, tape = compiled.solver.forward(stage.arrays(known), step)
        outputs = stage.tensors(arrays)
        if not any(stage.reach):
            return list(outputs.values())
        sources = {names[value]: known[value] for value in stage.sources}
        borrowed = [known[value] for value in stage.weights if names[value].endswith(_BORROWED)]
        run = Pass(compiled.solver, self._make_way, tape, sources, outputs, stage.reach, borrowed)
        compiled.last_pass = weakref.ref(run)
        return run.tied(list(sources.values()), list(outputs.values()))

    def _make_way(self) -> None:
        if self._is_cpu:
            rest_threads()

    def _name(self, weight: Tensor) -> str:
        if weight not in self._names:
            self._names[weight] = f"weight {next(self._numbers)}"
            weakref.finalize(weight, self._lost_weights.append, self._names[weight])
        is_half = _stays_half(weight)
        is_readable = weight.is_cpu and (is_half or weight.dtype == torch.float32) and weight.is_contiguous()
        is_borrowed = self._is_cpu and is_readable and not weight.requires_grad
        return f"{self._names[weight]}{f' in {weight.dtype}' * is_half}{_BORROWED * is_borrowed}"

    def _ready(self, stage: Stage, known: Mapping[Value, Tensor]) -> _Compiled:
        with self._lock:
            # The device lets go of a weight only together with all the others.
            if self._lost_weights:
                self._lost_weights.clear()
                self._compiled.clear()
                self._first_lengths.clear()
            weights = {value: self._name(known[value]) for value in stage.weights}
            key = (stage, tuple(weights.values()))
            compiled = self._compiled.get(key)
            if self._is_cpu and stage.bytes > _SMALL and not (compiled and compiled.has_activations):
                self._release_activations()
            compiled = self._compiled[key] = compiled or self._compile(stage, weights, known)
            self._compiled.move_to_end(key)
            compiled.last_call = self.calls
            compiled.has_activations = True
            return compiled

    def _compile(
        self, stage: Stage, weights: Mapping[Value, str], known: Mapping[Value, Tensor]
    ) -> _Compiled:
        if any(value.example.numel() == 0 for value in [*stage.given, *stage.results]):
            raise Empty
        other = next(reversed(self._compiled.values())).solver if self._compiled else None
        self._drop_spares()
        names = stage.names(weights)
        inputs = stage.arrays(known)
        rows = rows_of([next(named for named in inputs if named[1].ndim)])
        wanted = {"input_gradient": any(stage.reach) and any(value.learns for value in stage.inputs)}
        lengths = [array.shape[1:] for _, array in inputs]
        first_lengths = self._first_lengths.setdefault((len(stage.nodes), tuple(weights.values())), lengths)
        usual = {
            "batch": rows,
            "mode": "train",
            "checkpointing": stage.is_checkpointed,
            "specialize": lengths == first_lengths,
        }
        options = settings({**usual, **self.options, **wanted})
        arrays = [(name, _stored(known[value])) for value, name in weights.items()]
        solver = _native.Solver.for_graph(
            self.device._native, stage.to_onnx(names), arrays, options, inputs, other
        )
        return _Compiled(stage, solver, names)

    def _release_activations(self) -> None:
        for compiled in self._compiled.values():
            if (
                compiled.has_activations
                and compiled.last_call < self.calls
                and not compiled.awaits_backward()
            ):
                compiled.solver.release_memory()
                compiled.has_activations = False

    def _drop_spares(self) -> None:
        nodes = 0
        held = 0
        for key, compiled in reversed(list(self._compiled.items())):
            if compiled.last_call < self.calls - 1:
                nodes += _NODES_OF_A_SOLVER + len(compiled.stage.nodes)
                held += compiled.stage.bytes * compiled.has_activations
                if nodes > _SPARE_NODES or held > _SPARE_BYTES:
                    del self._compiled[key]
