"""A graph of ONNX nodes while it is being written."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper

from .._onnx import DOMAIN, OPSET, VERSION, rename
from ._errors import Unsupported

TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.int64: TensorProto.INT64,
    torch.int32: TensorProto.INT32,
    torch.int16: TensorProto.INT16,
    torch.int8: TensorProto.INT8,
    torch.uint8: TensorProto.UINT8,
    torch.bool: TensorProto.BOOL,
}
HALVES = (torch.float16, torch.bfloat16)
_FLOATS = {kind for dtype, kind in TYPES.items() if dtype.is_floating_point}
_WITHOUT_GRADIENT = {
    *("Detach", "Shape", "ArgMax", "ArgMin", "IsNaN", "IsInf"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}


@dataclass(eq=False)
class Value:
    """A node's result, or else something that the graph is given."""

    node: "Node | None" = None
    # Whether a gradient flows from it to something that requires one.
    learns: bool = False
    # Whether it depends on more than weights and constants.
    varies: bool = False
    # A fake tensor with its shape and type, if a tensor has had this value.
    example: Any = None
    # Computes it in PyTorch, or raises NeedsValues.
    evaluate: Callable[[], Any] | None = None


@dataclass(eq=False)
class Node:
    number: int
    # The operator that the user has called.
    label: str
    op_type: str
    inputs: list[Value | None]
    attributes: dict[str, Any]
    outputs: list[Value] = field(default_factory=list)

    def has_gradient(self, output: int) -> bool:
        if self.op_type == "Cast":
            return self.attributes["to"] in _FLOATS
        return self.op_type not in _WITHOUT_GRADIENT and (self.op_type, output) != ("TopK", 1)


def onnx_type(dtype: torch.dtype, keeps_halves: bool) -> int:
    if dtype not in TYPES:
        raise Unsupported(f"there is no {dtype} on the device")
    return int(TYPES[dtype if keeps_halves or dtype not in HALVES else torch.float32])


def needed(results: Iterable[Value], is_given: Callable[[Value], bool]) -> tuple[list[Node], set[Value]]:
    """The nodes that compute these results, in their order, and the given values that they read."""
    nodes: set[Node] = set()
    given: set[Value] = set()
    waiting = list(results)
    while waiting:
        value = waiting.pop()
        if value.node is None or is_given(value):
            given.add(value)
        elif value.node not in nodes:
            nodes.add(value.node)
            waiting += filter(None, value.node.inputs)
    return sorted(nodes, key=lambda node: node.number), given


def _node_proto(node: Node, inputs: list[str], outputs: list[str]) -> onnx.NodeProto:
    attributes = dict(node.attributes)
    counts_from_start = attributes.pop("from_start", False)
    domain = DOMAIN if node.op_type == "Detach" else None
    proto = helper.make_node(node.op_type, inputs, outputs, outputs[0][1:], domain=domain, **attributes)
    if counts_from_start:
        proto.metadata_props.add(key="nilgrad.indices", value="from 0")
    return proto


def to_model(
    nodes: Sequence[Node],
    given: Mapping[Value, str],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[tuple[Value, onnx.ValueInfoProto]],
) -> onnx.ModelProto:
    names: dict[Value | None, str] = {None: ""}
    names.update(given.items())
    protos = []
    for node in nodes:
        read = [names[value] for value in node.inputs]
        # nilgrad would take an Identity of a parameter for a second one.
        if node.op_type == "Identity":
            names[node.outputs[0]] = read[0]
            continue
        written = [f"/{node.label}_{node.number}" + "'" * at for at in range(len(node.outputs))]
        names.update(zip(node.outputs, written, strict=True))
        protos.append(_node_proto(node, read, written))
    made = {proto.output[0] for proto in protos}
    renamed = {}
    for value, port in outputs:
        name = names[value]
        kind = port.type.tensor_type.elem_type
        if name in made and name not in renamed:
            renamed[name] = port.name
        elif kind in _FLOATS:
            # Each output is a tensor of its own, even if it is a weight or stands twice.
            one = helper.make_tensor("", kind, [], [1.0])
            protos.append(helper.make_node("Constant", [], [f"/one for {port.name}"], value=one))
            protos.append(helper.make_node("Mul", [name, protos[-1].output[0]], [port.name]))
        else:
            protos.append(helper.make_node("Identity", [name], [port.name]))
    graph = helper.make_graph(protos, "module", inputs, [port for _, port in outputs])
    rename(graph, renamed)
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, VERSION)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, producer_name="pytorch")
