"""Runs PyTorch's code on fake tensors, and writes a graph of the operators that it calls.

An operator with a rule is translated by that. Any other is taken apart by PyTorch's own decompositions, or
refused.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ._errors import Empty, NeedsValues, Unsupported, located, users_line
from ._graph import Graph
from ._nodes import Value
from ._rules import DIRECT, rule_for

aten = torch.ops.aten
# Decompositions that go deeper than this are going round in a circle.
_DEEPEST = 40
# Their further results are kept for PyTorch's own backward, and have no gradient.
_WITH_EXTRAS = [
    "nll_loss_forward",
    "nll_loss2d_forward",
    "multilabel_margin_loss_forward",
    "native_layer_norm",
    "_weight_norm_interface",
]


def mapped(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Nested arguments, with each leaf of one kind changed."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, list):
        return [mapped(part, kind, change) for part in tree]
    if isinstance(tree, tuple):
        return tuple(mapped(part, kind, change) for part in tree)
    if isinstance(tree, dict):
        return {key: mapped(part, kind, change) for key, part in tree.items()}
    if isinstance(tree, slice):
        return slice(*mapped([tree.start, tree.stop, tree.step], kind, change))
    return tree


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(tree, Tensor, found.append)
    return found


@dataclass
class Take:
    """Takes a view of a tensor."""

    op: OpOverload
    settings: tuple[Any, ...]

    def __call__(self, x: Tensor) -> Any:
        return self.op(x, *self.settings)


class LocalMode(TorchDispatchMode):
    """One that leaves PyTorch's global flags alone. Those would make the compiler stand aside in other
    threads."""

    def __enter__(self) -> "LocalMode":
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


class Tracer(LocalMode):
    """With `locates`, a refusal names the operator and the user's line. Otherwise the caller adds those."""

    def __init__(self, graph: Graph, locates: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.graph = graph
        self.shapes = ShapeEnv(specialize_zero_one=graph.is_file)
        self._locates = locates
        self._depth = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Below autograd, PyTorch hands over each operator as the user has called it, and not its parts."""
        is_learning = torch.is_grad_enabled()
        is_caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with (
                _disable_current_modes(),
                torch.inference_mode(False),
                torch.set_grad_enabled(is_learning),
                torch._C._AutoDispatchBelowADInplaceOrView(),
                FakeTensorMode(shape_env=self.shapes),
                # Open lengths need the forms of some operators that are written in Python.
                enable_python_dispatcher() if self.graph.is_file else nullcontext(),
            ):
                yield
        finally:
            torch.set_autocast_cache_enabled(is_caching)

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self._depth += 1
        try:
            if self._depth > _DEEPEST:
                raise Unsupported("PyTorch takes it apart into itself")
            with self:
                yield
        finally:
            self._depth -= 1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim" or op.overloadpacket.__name__.startswith("sym_"):
            return op(*args, **kwargs)
        if self._depth:
            return self._call(op, args, kwargs)
        name = op.overloadpacket.__name__
        self.graph.label = name
        try:
            result = self._call(op, args, kwargs)
            self._require_f32(op, args, result)
        except Unsupported as cause:
            if self._locates:
                raise located(cause, name, users_line()) from None
            # Apart from the graph, the host can do what has no floats.
            if not any(x.is_floating_point() for x in tensors_in((args, kwargs))) and tensors_in(args):
                raise NeedsValues(str(cause)) from None
            raise
        return result

    def _require_f32(self, op: OpOverload, args: Any, result: Any) -> None:
        """Constants and the host's scalars may be computed in float64, and anything may be cast from it."""
        is_cast = op.overloadpacket in (aten.to, aten._to_copy, aten.type_as, aten.copy_)
        operands = [x for x in tensors_in(args) if x.dim() and not is_cast]
        for x in tensors_in(result) + operands:
            if x.dtype == torch.float64 and (is_cast or not op.is_view):
                value = self.graph.value_of(self.graph.slot(x).line()[-1])
                if value.learns or value.varies and (x.dim() or not self._is_on_host(value)):
                    raise Unsupported("it is in float64, and the device computes in float32; use .float()")

    def _is_on_host(self, value: Value) -> bool:
        return not self.graph.is_file and not value.learns and (value.node is None or not value.varies)

    def _call(self, op: OpOverload, given: Any, keywords: Any) -> Any:
        args, kwargs = mapped((given, keywords), Tensor, self.graph.fake)
        name = op.overloadpacket.__name__
        if name in DIRECT:
            with self._inside():
                result = DIRECT[name](self.graph, op, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if op._schema.is_mutable and self._changed(op, args, kwargs):
            return keywords.get("out", given[0] if given else None)
        rule = rule_for(op)
        if rule and op.is_view:
            return self._view(op, rule, args, kwargs)
        result = self._translated(op, rule, args, kwargs) if rule else NotImplemented
        if result is NotImplemented:
            with self._inside():
                result = op.decompose(*args, **kwargs)
        if result is NotImplemented and _has_faithful_decomposition(op):
            result = self._translated(op, functools.partial(_decomposed, op), args, kwargs)
        if result is NotImplemented:
            raise Unsupported(f"there is no translation of {op}")
        return result

    def _changed(self, op: OpOverload, args: Any, kwargs: Any) -> bool:
        """Does an operator that works in place, or has `out=`, by the one that gives a new tensor."""
        functional = _functional_form(op)
        if functional is None:
            return False
        if torch.Tag.inplace_view in op.tags:
            self._reshape_in_place(op, functional, args)
            return True
        target = kwargs.pop("out", args[0] if args else None)
        # The two may differ in their defaults.
        left_out = [argument for argument in op._schema.arguments[len(args) :] if not argument.kwarg_only]
        args += tuple(kwargs.pop(argument.name, argument.default_value) for argument in left_out)
        with self._inside():
            result = functional(*args, **kwargs)
            is_castable = op is aten.copy_.default or torch.can_cast(result.dtype, target.dtype)
            if result.shape != target.shape or not is_castable:
                raise Unsupported(f"a result of {result.dtype} {list(result.shape)} does not fit its place")
            if result is not target:
                self.graph.write(target, result.to(target.dtype))
        return True

    def _reshape_in_place(self, op: OpOverload, functional: Any, args: Any) -> None:
        """The tensor becomes a view of what it was."""
        slot = self.graph.slot(args[0])
        if any(args[0] is x for _, x in self.graph.adopted.values()):
            raise Unsupported("it gives an input another shape in place")
        slot.tensor = aten.alias(args[0])
        self.graph.slots[id(slot.tensor)] = slot
        if slot.value:
            slot.value.example = slot.tensor
        with self._inside():
            view = functional(slot.tensor, *args[1:])
        op(*args)
        self.graph.slots[id(args[0])] = self.graph.slot(view)
        self.graph.kept.append(args[0])

    def _view(self, op: OpOverload, rule: Any, args: Any, kwargs: Any) -> Tensor:
        out = op(*args, **kwargs)

        def derive(parent: Tensor) -> Value:
            with self._inside():
                found = rule(self.graph, out, parent, *args[1:], **kwargs)
                return self.graph.read(found) if isinstance(found, Tensor) else found

        return self.graph.view(out, args[0], Take(op, args[1:]), derive, op is aten.detach.default)

    def _is_host_scalar(self, out: Any, operands: Any) -> bool:
        """Python's and NumPy's numbers come as tensors of float64. The host computes with those, to keep
        their digits."""
        if not isinstance(out, Tensor) or out.dim() or out.dtype != torch.float64:
            return False
        values: list[Value] = []
        mapped(operands, Value, values.append)
        return not self.graph.is_file and all(
            self._is_on_host(value) and not value.example.dim() for value in values
        )

    def _translated(self, op: OpOverload, rule: Any, args: Any, kwargs: Any) -> Any:
        """PyTorch checks the arguments and lays the results out. The rule gives their values."""
        graph = self.graph
        out = op(*args, **kwargs)
        results = tensors_in(out)
        with self._inside():
            operands = mapped((args, kwargs), Tensor, graph.read)
            if self._is_host_scalar(out, operands):
                return graph.bind(out, graph.host(out, functools.partial(_on_host, op, operands)))
            if all(x.numel() == 0 for x in results) and not any(x.requires_grad for x in tensors_in(args)):
                found: Any = [graph.constant([], x.dtype) for x in results]
            elif op.overloadpacket is not aten.cat and any(x.numel() == 0 for x in tensors_in(args)):
                raise Empty
            else:
                found = rule(graph, out, *args, **kwargs)
            if found is NotImplemented:
                return found
            values = [*found] if isinstance(found, list | tuple) else [found]
            for at, (x, value) in enumerate(
                zip(results, filter(lambda part: part is not None, values), strict=True)
            ):
                if isinstance(value, Tensor):
                    assert value.shape == x.shape or x.numel() == 0, (
                        f"{op} gives {value.shape}, not {x.shape}"
                    )
                    value = graph.cast(value, x.dtype)
                value = graph.op(
                    "Detach" if value.learns and not torch.is_grad_enabled() else "Identity", value
                )
                if torch.Tag.nondeterministic_seeded not in op.tags:
                    value.evaluate = _evaluator(op, operands, at)
                graph.bind(x, value)
        return out


@functools.cache
def _functional_form(op: OpOverload) -> OpOverload | None:
    """The operator that takes the same arguments, and gives a new tensor where this one changes one."""

    def signature(form: OpOverload) -> list[str]:
        return [str(argument.type) for argument in form._schema.arguments if argument.name != "out"]

    name = op.overloadpacket.__name__
    packet: Any = getattr(aten, "normal_functional" if name == "normal_" else name.removesuffix("_"), None)
    forms = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    fitting = (form for form in forms if not form._schema.is_mutable and signature(form) == signature(op))
    return next(fitting, None) if len(op._schema.returns) == 1 else None


def _has_faithful_decomposition(op: OpOverload) -> bool:
    """A decomposition does not say which of several results have a gradient, and it would copy in place of a
    view."""
    name = op.overloadpacket.__name__
    is_plain = len(op._schema.returns) == 1 or name in _WITH_EXTRAS
    return op in decomposition_table and is_plain and not op.is_view and not name.endswith("_backward")


def _decomposed(op: OpOverload, graph: Graph, out: Any, *args: Any, **kwargs: Any) -> Any:
    found = decomposition_table[op](*args, **kwargs)
    return (found[0], *(x.detach() for x in found[1:])) if isinstance(found, tuple) else found


def _on_host(op: OpOverload, operands: Any, known: dict[Any, Any]) -> Any:
    operands = mapped(
        operands, Value, lambda value: known[value] if value in known else Graph.evaluated(value)
    )
    args, kwargs = mapped(operands, torch.SymFloat, lambda x: float(x.node.expr.xreplace(known)))
    return op(*args, **kwargs)


def _evaluator(op: OpOverload, operands: Any, at: int) -> Callable[[], Tensor]:
    def evaluate() -> Tensor:
        args, kwargs = mapped(operands, Value, Graph.evaluated)
        args, kwargs = mapped(mapped((args, kwargs), torch.SymInt, int), torch.SymFloat, float)
        return tensors_in(op(*args, **kwargs))[at]

    return evaluate
