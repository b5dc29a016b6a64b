"""What the rules write to: ONNX nodes, and the value that each fake tensor has among them.

A tensor that is changed in place gets a new value. A view takes its value from its parent when it is read,
and hands a new one back to it.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import sympy
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import _disable_current_modes, _pop_mode_temporarily

from ._errors import NeedsValues, Unsupported
from ._nodes import Node, Value, onnx_type

# The ONNX operators for the functions by which PyTorch computes with lengths: whole numbers, and floats.
_OF_INTEGERS = {"Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "Pow": "Pow", "PowByNatural": "Pow"}
_OF_INTEGERS |= {"Mod": "Mod", "PythonMod": "Mod", "CleanDiv": "Div"}
_OF_FLOATS = {"Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "Pow": "Pow", "FloatPow": "Pow"}
_OF_FLOATS |= {
    "FloatTrueDiv": "Div",
    "IntTrueDiv": "Div",
    "ToFloat": "Identity",
    "OpaqueUnaryFn_sqrt": "Sqrt",
}


OnHost = Callable[[dict[Any, Any]], Tensor]


@dataclass(eq=False)
class Slot:
    """A tensor's place in the graph."""

    tensor: Tensor
    value: Value | None
    # For a view: what it is a view of, how PyTorch takes it, and how its value follows.
    parent: "Slot | None" = None
    take: Any = None
    derive: Any = None
    is_detached: bool = False
    # How often a root has been changed. For a view, the count that its value is from.
    changes: int = 0
    # Whether its value has been written, and does not follow from its parent's.
    is_written: bool = False

    def line(self) -> list["Slot"]:
        """Itself, and then each parent up to the root."""
        return [self, *(self.parent.line() if self.parent else [])]


def real_tensor(x: Tensor) -> Any:
    """Its values as NumPy has them, also where that lacks the type."""
    with _disable_current_modes():
        x = x.detach().cpu()
        if x.dtype == torch.bfloat16:
            return (
                x.view(torch.int16)
                .numpy()
                .view(onnx.helper.tensor_dtype_to_np_dtype(onnx_type(x.dtype, True)))
            )
        return x.numpy()


class Graph:
    """With `is_file` it is for an export, which keeps floats of 16 bits and can take nothing from the host.

    With `is_lone` it is for one operator, whose operands are on the host anyway.
    """

    def __init__(self, is_file: bool = False, is_lone: bool = False) -> None:
        self.is_file = is_file
        self.is_lone = is_lone
        self.label = "input"
        # Whether the module asks for some of its activations to be formed again.
        self.is_checkpointed = False
        # For each open length: an input that has it, and the axis.
        self.lengths: dict[sympy.Expr, tuple[Value, int]] = {}
        # Inputs that the host computes at each call, from the values of the open floats and of other inputs.
        self.from_host: dict[Value, OnHost] = {}
        # The real tensors that have been met, each with the fake that stands for it.
        self.adopted: dict[int, tuple[Tensor, Tensor]] = {}
        # What must be true, with the message if it is not.
        self.assertions: dict[Value, str] = {}
        self.slots: dict[int, Slot] = {}
        # Tensors that no slot holds, whose numbers no others may get.
        self.kept: list[Tensor] = []
        self._count = 0
        self._constants: dict[Any, Value] = {}

    def ops(self, op_type: str, count: int, *inputs: Value | Tensor | None, **attributes: Any) -> list[Value]:
        read = [self.read(x) if isinstance(x, Tensor) else x for x in inputs]
        self._count += 1
        node = Node(self._count, self.label, op_type, read, attributes)
        learns = any(value.learns for value in read if value)
        varies = op_type == "Dropout" or any(value.varies for value in read if value)
        node.outputs = [Value(node, learns and node.has_gradient(at), varies) for at in range(count)]
        return node.outputs

    def op(self, op_type: str, *inputs: Value | Tensor | None, **attributes: Any) -> Value:
        return self.ops(op_type, 1, *inputs, **attributes)[0]

    def type_of(self, dtype: torch.dtype) -> int:
        return onnx_type(dtype, self.is_file)

    def constant(self, numbers: Any, dtype: torch.dtype = torch.int64) -> Value:
        array = np.asarray(numbers).astype(onnx.helper.tensor_dtype_to_np_dtype(self.type_of(dtype)))
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.op("Constant", value=onnx.numpy_helper.from_array(array))
        return self._constants[key]

    def cast(self, x: Any, dtype: torch.dtype) -> Value:
        """A tensor or a number, in this type."""
        if isinstance(x, Tensor):
            kind = self.type_of(dtype)
            return self.read(x) if self.type_of(x.dtype) == kind else self.op("Cast", x, to=kind)
        if isinstance(x, torch.SymInt):
            return self.op("Cast", self.op("Squeeze", self.sizes([x])), to=self.type_of(dtype))
        if isinstance(x, torch.SymFloat) and not self.is_file:
            formula = x.node.expr
            example = torch.empty((), dtype=dtype)
            return self.host(example, lambda known: torch.tensor(float(formula.xreplace(known)), dtype=dtype))
        if isinstance(x, torch.SymFloat):
            return self.op(
                "Cast", self._float(x.node.expr) or self.constant(float(x), dtype), to=self.type_of(dtype)
            )
        return self.constant(x, dtype)

    def sizes(self, lengths: Sequence[Any]) -> Value:
        if not any(isinstance(length, torch.SymInt) for length in lengths):
            return self.constant(list(lengths))
        parts = [
            isinstance(x, torch.SymInt) and self._length(x.node.expr) or self.constant([int(x)])
            for x in lengths
        ]
        return self.op("Concat", *parts, axis=0)

    def _length(self, formula: sympy.Expr) -> Value | None:
        """None if ONNX cannot compute it, so that it must be fixed."""
        if formula.is_Integer:
            return self.constant([int(formula)])
        if formula in self.lengths:
            source, axis = self.lengths[formula]
            return self.op("Shape", source, start=axis, end=axis + 1)
        name = type(formula).__name__
        parts = [self._length(part) for part in formula.args]
        if name == "FloorDiv" and all(parts):
            # ONNX's division rounds towards 0.
            rest = self.constant([0]) if formula.args[0].is_nonnegative else self.op("Mod", *parts)
            return self.op("Div", self.op("Sub", parts[0], rest), parts[1])
        return self._joined(_OF_INTEGERS.get(name), parts)

    def _float(self, formula: sympy.Expr) -> Value | None:
        if formula.is_Number:
            return self.constant(float(formula), torch.float64)
        if formula.is_integer:
            length = self._length(formula)
            return length and self.op("Cast", self.op("Squeeze", length), to=self.type_of(torch.float64))
        return self._joined(
            _OF_FLOATS.get(type(formula).__name__), [self._float(part) for part in formula.args]
        )

    def _joined(self, op_type: str | None, parts: list[Value | None]) -> Value | None:
        if op_type is None or not all(parts):
            return None
        return (
            self.op(op_type, *parts)
            if len(parts) == 1
            else functools.reduce(functools.partial(self.op, op_type), parts)
        )

    def host(self, example: Tensor, compute: OnHost) -> Value:
        value = Value(varies=True, example=example)
        self.from_host[value] = compute
        return value

    def bind(self, tensor: Tensor, value: Value) -> Tensor:
        """Makes a fake tensor stand for a value."""
        value.example = tensor
        self.slots[id(tensor)] = Slot(tensor, value)
        return tensor.requires_grad_(value.learns)

    def view(
        self, tensor: Tensor, parent: Tensor, take: Any, derive: Callable[[Tensor], Value], detach: bool
    ) -> Tensor:
        slot = Slot(tensor, None, self.slot(parent), take, derive, detach or not torch.is_grad_enabled())
        self.slots[id(tensor)] = slot
        return tensor.requires_grad_(parent.requires_grad and not slot.is_detached)

    def fake(self, x: Tensor) -> Tensor:
        """A real tensor that the graph has not been given is a constant."""
        if isinstance(x, FakeTensor):
            return x
        if id(x) not in self.adopted:
            if x.requires_grad:
                raise Unsupported("a tensor requires a gradient, but is no parameter or input")
            value = self.op("Identity", self.constant(real_tensor(x), x.dtype))
            value.evaluate = lambda: x
            self.adopt(x, value)
        return self.adopted[id(x)][1]

    def adopt(self, x: Tensor, value: Value) -> Tensor:
        if x.layout != torch.strided or x.is_nested or x.is_complex() or x.is_meta:
            raise Unsupported("a tensor is sparse, nested, complex or has no values")
        fake = self.bind(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device), value)
        self.adopted[id(x)] = (x, fake)
        return fake

    def slot(self, x: Tensor) -> Slot:
        # Autograd is off in a trace, so only a torch.autograd.Function leaves a node.
        if isinstance(x.grad_fn, BackwardCFunction) and isinstance(x, FakeTensor):
            name = type(x.grad_fn).__name__.removesuffix("Backward")
            raise Unsupported(own_backward(name))
        return self.slots[id(self.fake(x))]

    def read(self, x: Tensor) -> Value:
        return self.value_of(self.slot(x))

    def value_of(self, slot: Slot) -> Value:
        changes = slot.line()[-1].changes
        if slot.parent and (slot.value is None or slot.changes != changes):
            with torch.enable_grad():
                value = slot.derive(slot.parent.tensor)
            slot.value = self.op("Detach" if slot.is_detached and value.learns else "Identity", value)
            slot.value.example = slot.tensor
            slot.changes = changes
            slot.is_written = False
            source = self.value_of(slot.parent)
            slot.value.evaluate = lambda: slot.take(self.evaluated(source))
        assert slot.value
        return slot.value

    def write(self, x: Tensor, new: Tensor) -> None:
        """Changes `x` in place. `new` has its shape and type."""
        line = self.slot(x).line()
        root = line[-1]
        is_detached = any(slot.is_detached for slot in line)
        is_hidden = (is_detached or not torch.is_grad_enabled()) and self.value_of(root).learns
        # Autograd would let the change reach the tensors that earlier operators have kept for their backward.
        if is_hidden and is_detached and not any(root.tensor is fake for _, fake in self.adopted.values()):
            raise Unsupported("it changes a computed tensor in place through detach(), .data or no_grad")
        values = []
        for slot in line:
            if is_hidden and slot is root:
                new = _with_gradient_of(root.tensor, new)
            source = self.read(new)
            values.append(self.op("Identity", source))
            values[-1].example = slot.tensor
            values[-1].evaluate = functools.partial(self.evaluated, source)
            if slot.parent:
                new = _written_back(slot, slot.parent.tensor, new.detach() if slot.is_detached else new)
        changes = root.changes + 1
        for slot, value in zip(line, values, strict=True):
            slot.value = value
            slot.is_written = True
            slot.changes = changes

    def known_numbers(self, x: Tensor) -> Any:
        """Its values in NumPy, if they follow from constants and from arguments that may be fixed."""
        value = self.read(x)
        with _disable_current_modes():
            return real_tensor(self.evaluated(value))

    @staticmethod
    def unseen(op: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs an operator on fake tensors, and writes no node."""
        with _pop_mode_temporarily():
            return op(*args, **kwargs)

    @staticmethod
    def evaluated(value: Value) -> Any:
        if value.evaluate is None:
            raise NeedsValues("a branch or a shape depends on a tensor's values")
        found = value.evaluate()
        value.evaluate = lambda: found
        return found


def own_backward(name: str) -> str:
    return (
        f"{name} is a torch.autograd.Function with a backward of its own; write it with detach(), "
        "as in x + (f(x) - x).detach(), or call it outside the module"
    )


def _with_gradient_of(old: Tensor, new: Tensor) -> Tensor:
    """For a change that autograd does not see, so that the gradient goes on to the old value."""
    with torch.enable_grad():
        return new.detach() + torch.where(old.isfinite(), old - old.detach(), 0)


def _written_back(view: Slot, whole: Tensor, part: Tensor) -> Tensor:
    """`whole`, with `part` in the place of one of its views."""
    name = view.take.op.overloadpacket.__name__
    settings = view.take.settings
    if name in ("view", "squeeze", "unsqueeze", "alias", "detach"):
        return part.reshape(whole.shape)
    if name in ("t", "transpose"):
        return view.take(part)  # type: ignore[no-any-return]
    if name == "permute":
        order = [axis % whole.dim() for axis in settings[0]]
        return part.permute([order.index(axis) for axis in range(whole.dim())])
    if name in ("slice", "select"):
        return getattr(torch.ops.aten, f"{name}_scatter")(whole, part, *settings)  # type: ignore[no-any-return]
    places = view.take(torch.arange(whole.numel()).view(whole.shape))
    return whole.flatten().index_put((places.flatten(),), part.flatten()).view(whole.shape)
