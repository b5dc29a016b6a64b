"""Traces a module into an ONNX model whose parameters are the module's own."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest.mock import patch

import onnx
import sympy
import torch
from torch import Tensor, nn
from torch._dynamo.source import ConstantSource
from torch._export.utils import _compiling_state_context
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree

from .. import _onnx
from ._errors import Unsupported, users_line
from ._graph import Graph, real_tensor
from ._nodes import Value, needed, to_model
from ._state import state_of
from ._tracer import Tracer

_LAYERS = ("Gemm", "MatMul", "Conv", "ConvTranspose", "Gather", "Normalization")
# A file is tried at lengths up to so many times the example's.
_LONGEST_TRIAL = 32


def names_of(tree: Any, stem: str) -> list[str]:
    """For each tensor: its keys, or the stem with its place."""
    paths = [path for path, leaf in pytree.tree_flatten_with_path(tree)[0] if isinstance(leaf, Tensor)]
    words = [
        [str(getattr(key, "key", getattr(key, "name", getattr(key, "idx", "")))) for key in path]
        for path in paths
    ]
    named = ["_".join(keys if keys and not keys[0].isdigit() else [stem, *keys]) for keys in words]
    return [stem] if named == [f"{stem}_0"] else named


class _Watch(torch.overrides.TorchFunctionMode):
    """Refuses what no operator would show."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == Tensor.data.__set__:  # type: ignore[attr-defined, unused-ignore]
            raise Unsupported(f"the module assigns to a tensor's .data{users_line()}")
        if function in (Tensor.register_hook, Tensor.retain_grad, Tensor.backward, torch.autograd.grad):
            raise Unsupported(f"the module calls {function.__name__}, which a file cannot hold{users_line()}")
        return function(*args, **(kwargs or {}))


def _as_hinted(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """With no hint, a transformer would read its mask's values to see if it can skip the mask."""
    return bool(is_causal)


def _inputs(
    tracer: Tracer, examples: Sequence[Tensor], axes: Sequence[Mapping[int, str]]
) -> tuple[list[Tensor], dict[str, tuple[sympy.Symbol, int]]]:
    """Fake tensors in which the open axes of one name have one symbol. Any of floats may be asked for its
    gradient."""
    lengths: dict[str, Any] = {}
    symbols = {}
    fakes = []
    for x, names in zip(examples, axes, strict=True):
        value = Value(learns=x.is_floating_point(), varies=True)
        for axis, name in names.items():
            if name not in lengths:
                symbol = tracer.shapes.create_symbol(x.shape[axis], ConstantSource(name), DimDynamic.DYNAMIC)
                lengths[name] = tracer.shapes.create_symintnode(symbol, hint=x.shape[axis])
                symbols[name] = (symbol, x.shape[axis])
                tracer.graph.lengths[symbol] = (value, axis)
        shape = [lengths[names[axis]] if axis in names else length for axis, length in enumerate(x.shape)]
        fakes.append(tracer.graph.bind(torch.empty(shape, dtype=x.dtype, device=x.device), value))
    return fakes, symbols


def _port(graph: Graph, name: str, x: Tensor, open_names: Mapping[Any, str]) -> onnx.ValueInfoProto:
    formulas = [length.node.expr if isinstance(length, torch.SymInt) else length for length in x.shape]
    dims = [
        open_names.get(length, str(length)) if getattr(length, "free_symbols", 0) else int(length)
        for length in formulas
    ]
    return onnx.helper.make_tensor_value_info(name, graph.type_of(x.dtype), dims)


def to_onnx(
    module: nn.Module,
    call: Callable[[list[Tensor]], Any],
    examples: Mapping[str, Tensor],
    axes: Sequence[Mapping[int, str]],
) -> tuple[onnx.ModelProto, list[tuple[str, int]]]:
    """`call` runs the module on tensors like the `examples`. Their `axes` stay open if the module allows it.

    It also gives the lengths, each with its axis's name, at which the module may act otherwise than the
    trace.
    """
    graph = Graph(is_file=True)
    tracer = Tracer(graph, locates=True)
    state = state_of(module)
    names: dict[Value, str] = {}
    with torch.enable_grad(), tracer.running():
        for name, x in state.items():
            is_parameter = isinstance(x, nn.Parameter) and x.is_floating_point()
            value = Value(learns=is_parameter, evaluate=None if is_parameter else x.detach)
            names[value] = name
            graph.adopt(x, value)
        fakes, symbols = _inputs(tracer, list(examples.values()), axes)
        names.update(zip(map(graph.read, fakes), examples, strict=True))
        # Libraries leave out their shortcuts that depend on values once they see that they are being traced.
        with (
            _compiling_state_context(),
            patch("torch.nn.modules.transformer._detect_is_causal_mask", _as_hinted),
            tracer,
        ):
            with _Watch():
                result = call(fakes)
            tensors = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
            results = [graph.read(x) for x in tensors]
    if not results:
        raise Unsupported(
            f"the module returns {type(result).__name__}, with no tensor that can be found in it"
        )
    now = state_of(module)
    for name, x in state.items():
        if graph.slot(x).changes or now.get(name) is not x:
            raise Unsupported(f"the module changes {name} in place as it runs")

    pairs: list[tuple[Any, str]] = [
        (fake.shape[axis], name)
        for fake, named in zip(fakes, axes, strict=True)
        for axis, name in named.items()
    ]
    open_names = {
        length.node.expr: name for length, name in reversed(pairs) if isinstance(length, torch.SymInt)
    }
    inputs = [_port(graph, name, x, open_names) for name, x in zip(examples, fakes, strict=True)]
    outputs = [
        _port(graph, name, x, open_names) for name, x in zip(names_of(result, "output"), tensors, strict=True)
    ]
    nodes, _ = needed(results, lambda _: False)
    model = to_model(nodes, names, inputs, list(zip(results, outputs, strict=True)))
    requires_grad = {name: x.requires_grad for name, x in module.named_parameters() if x.is_floating_point()}
    _onnx.store(model, {name: real_tensor(x) for name, x in state.items()}, requires_grad)
    _name_layers(model.graph)
    return model, _doubts(tracer.shapes, symbols)


def _doubts(shapes: ShapeEnv, symbols: Mapping[str, tuple[sympy.Symbol, int]]) -> list[tuple[str, int]]:
    """The length 1, which a trace rules out, and for each thing that it has assumed, the nearest length that
    belies it."""
    traced = {symbol: sympy.Integer(length) for symbol, length in symbols.values()}
    assumed = [guard.expr for guard in shapes.guards]
    found = []
    for name, (symbol, _) in symbols.items():
        found.append((name, 1))
        for guard in (guard for guard in assumed if symbol in guard.free_symbols):
            marks = [*traced.values(), 2 * traced[symbol], *guard.atoms(sympy.Integer)]
            near = {abs(int(mark)) + step for mark in marks for step in range(-3, 4)}
            lengths = sorted(length for length in near if 2 <= length <= _LONGEST_TRIAL * traced[symbol])
            belying = [
                n for n in lengths if guard.xreplace({**traced, symbol: sympy.Integer(n)}) == sympy.false
            ]
            found += [(name, length) for length in belying[:1] + belying[-1:]]
    return list(dict.fromkeys(found))


def _name_layers(graph: onnx.GraphProto) -> None:
    """Calls each layer as the module does, so that messages and audits say `fc` and not `linear_3`."""
    owners = {x.name: x.name.removesuffix(".weight") for x in graph.initializer if x.name.endswith(".weight")}
    uses: Counter[str] = Counter()
    for node in graph.node:
        weight = next((name for name in node.input[:2] if name in owners), None)
        if weight and node.op_type == "Transpose":
            owners[node.output[0]] = owners[weight]
        elif weight and node.op_type.endswith(_LAYERS):
            uses[owner := owners[weight]] += 1
            node.name = owner if uses[owner] == 1 else f"{owner}#{uses[owner]}"
