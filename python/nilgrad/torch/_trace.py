"""One call of a function of tensors, as stages for the device and what the host does around them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from ._errors import Empty, NeedsValues
from ._graph import Graph, Slot
from ._nodes import Value
from ._stages import Stage, cut
from ._tracer import Tracer, mapped


def is_weight(x: Tensor) -> bool:
    """Weights stay on the device. All other tensors are sent at each call."""
    return isinstance(x, nn.Parameter) and x.is_floating_point() and x.numel() > 0


class Trace:
    """`tensors` and `floats` are those among the `arguments`, of which the floats marked in `opens` may
    change.

    A lone operator's shapes and checks may depend on its operands, and the trace then serves only their
    values.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Any,
        tensors: Sequence[Tensor],
        floats: Sequence[float],
        opens: Sequence[bool],
        is_lone: bool,
    ) -> None:
        self.floats = list(floats)
        self._is_lone = is_lone
        self.arguments: list[Value] = []
        self._fixed: dict[int, Tensor] = {}
        self._symbols: dict[int, sympy.Symbol] = {}
        # The new value of each argument that is changed in place, by its number.
        self._changed: dict[int, Value] = {}
        # The views that the host takes, so that they share memory as in PyTorch.
        self._views: dict[Value, tuple[Value, Slot]] = {}
        self._constants: dict[Value, Tensor] = {}
        graph = Graph(is_lone=is_lone)
        tracer = Tracer(graph, locates=False)
        with tracer.running():
            for at, x in enumerate(tensors):
                self.arguments.append(Value(learns=x.requires_grad, varies=not is_weight(x)))
                if is_lone:
                    self.arguments[-1].evaluate = functools.partial(self._fix, at, x)
                graph.adopt(x, self.arguments[-1])
            numbers = iter(
                [self._opened(tracer, at) if is_open else floats[at] for at, is_open in enumerate(opens)]
            )
            args, kwargs = mapped(mapped(arguments, Tensor, graph.fake), float, lambda _: next(numbers))
            with tracer:
                self._leaves, self._spec = pytree.tree_flatten(function(*args, **kwargs))
                self.leaves_grad_on = torch.is_grad_enabled()
                results = self._read_results(graph, [graph.slot(x) for x in tensors])
        for value in self.arguments:
            value.evaluate = None
        # The trace must not keep the tensors of its first call alive.
        graph.adopted.clear()
        self._assertions = graph.assertions
        self._guards = [guard.expr for guard in tracer.shapes.guards]
        self._guards += [sympy.Eq(*pair) for pair in tracer.shapes.replacements.items()]
        self._from_host = graph.from_host
        # The device gives its results row by row, and the caller's views may need the layout that PyTorch
        # chooses.
        returned = [
            *(leaf for leaf in self._leaves if isinstance(leaf, Value)),
            *(root for root, _ in self._views.values()),
        ]
        examples = {value: value.example for value in returned if not value.example.is_contiguous()}
        self._layouts = {
            value: x.stride()
            for value, x in examples.items()
            if torch.ops.aten.is_non_overlapping_and_dense(x)
        }
        self.stages = cut(results, {view: parent for view, (parent, _) in self._views.items()})
        for stage in self.stages:
            stage.is_checkpointed = graph.is_checkpointed

    def _fix(self, at: int, x: Tensor) -> Tensor:
        self._fixed[at] = x.detach().clone()
        return self._fixed[at]

    def _opened(self, tracer: Tracer, at: int) -> Any:
        source = ConstantSource(f"float{at}")
        self._symbols[at] = tracer.shapes.create_unspecified_symbol(
            self.floats[at], source, DimDynamic.DYNAMIC
        )
        return tracer.shapes.create_symfloatnode(self._symbols[at], hint=self.floats[at], source=source)

    def _read_results(self, graph: Graph, given: list[Slot]) -> list[Value]:
        """Puts values in the place of the tensors among the leaves. Returns all that the stages must
        compute."""
        self._changed = {at: graph.value_of(slot) for at, slot in enumerate(given) if slot.changes}
        slots = {at: graph.slot(x) for at, x in enumerate(self._leaves) if isinstance(x, Tensor)}
        roots = [slot.line()[-1] for slot in set(slots.values())]
        results = [*self._changed.values(), *graph.assertions]
        for at, slot in slots.items():
            line = slot.line()
            for view in reversed(line[:-1] if line[-1] in given or roots.count(line[-1]) > 1 else []):
                assert view.parent
                if view.is_written:
                    view.value = None
                self._views[graph.value_of(view)] = (graph.value_of(view.parent), view)
            value = self._leaves[at] = graph.value_of(slot)
            if not self._keep_on_host(graph, value):
                results.append(value)
        self._leaves = [leaf.node.expr if isinstance(leaf, torch.SymFloat) else leaf for leaf in self._leaves]
        return results

    def _keep_on_host(self, graph: Graph, value: Value) -> bool:
        """The device would round a constant of float64, and cannot give an empty tensor."""
        example = value.example
        if value.node is None or value in self._views or example.numel() and example.dtype != torch.float64:
            return False
        if value.learns:
            raise Empty
        with _disable_current_modes():
            empty = torch.empty(0, dtype=example.dtype)
            self._constants[value] = graph.evaluated(value) if example.numel() else empty.view(example.shape)
        return True

    def serves(self, tensors: Sequence[Tensor], floats: Sequence[float]) -> bool:
        return (
            all(at in self._symbols or repr(x) == repr(self.floats[at]) for at, x in enumerate(floats))
            and all(guard.xreplace(self._numbers(floats)) == sympy.true for guard in self._guards)
            and all(torch.equal(tensors[at], x) for at, x in self._fixed.items())
        )

    def _numbers(self, floats: Sequence[float]) -> dict[Any, Any]:
        return {symbol: sympy.Float(floats[at]) for at, symbol in self._symbols.items()}

    def run(
        self,
        tensors: Sequence[Tensor],
        floats: Sequence[float],
        run_stage: Callable[[Stage, Mapping[Value, Tensor]], Sequence[Tensor]],
    ) -> Any:
        for at in [] if self._is_lone else self._changed:
            memory = tensors[at].untyped_storage().data_ptr()
            if sum(x.untyped_storage().data_ptr() == memory for x in tensors) > 1 and tensors[at].numel():
                raise NeedsValues("a tensor that is changed in place shares its memory with another")
        known = self._numbers(floats)
        known.update(zip(self.arguments, tensors, strict=True))
        for value, compute in self._from_host.items():
            known[value] = compute(known)
        known |= {value: x.clone() for value, x in self._constants.items()}
        with torch.enable_grad():
            for stage in self.stages:
                for value in stage.inputs:
                    self._tensor(value, known)
                for value, x in zip(stage.results, run_stage(stage, known), strict=True):
                    strides = self._layouts.get(value)
                    known[value] = x.new_empty_strided(x.shape, strides).copy_(x) if strides else x
            for value, message in self._assertions.items():
                if not known[value]:
                    raise RuntimeError(message)
            for at, value in self._changed.items():
                x = tensors[at]
                # A leaf can have changed only where autograd did not look.
                (x.data if x.is_leaf and x.requires_grad else x).copy_(self._tensor(value, known))
                known[value] = x
            leaves = [self._tensor(leaf, known) if isinstance(leaf, Value) else leaf for leaf in self._leaves]
        leaves = [float(leaf.xreplace(known)) if isinstance(leaf, sympy.Expr) else leaf for leaf in leaves]
        return pytree.tree_unflatten(leaves, self._spec)

    def _tensor(self, value: Value, known: dict[Value, Tensor]) -> Tensor:
        if value not in known:
            parent, view = self._views[value]
            whole = self._tensor(parent, known)
            known[value] = view.take(whole).detach() if view.is_detached else view.take(whole)
        return known[value]
