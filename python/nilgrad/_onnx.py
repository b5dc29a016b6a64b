"""Finishes a graph whose exporter got the weights as inputs, so that it could not fold or rename them."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from ._values import FilePath

OPSET = 20
DOMAIN, VERSION = "nilgrad", 3
# Of ‖file − original‖ / ‖original‖. Rounding in float32 stays far below it.
TOLERANCE = 1e-3


def _nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    bodies = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return [*graph.node, *(node for body in bodies for node in _nodes(body))]


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for node in _nodes(graph):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    for port in [*graph.input, *graph.output]:
        port.name = names.get(port.name, port.name)


def store(
    model: onnx.ModelProto, tensors: Mapping[str, NDArray[Any]], requires_grad: Mapping[str, bool]
) -> None:
    """Turns the inputs in `tensors` into parameters if they are in `requires_grad`, else into constants."""
    graph = model.graph
    # nilgrad would take an Identity of a parameter for a second one.
    sources, results, kept = {name: name for name in tensors}, {port.name for port in graph.output}, []
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in sources and node.output[0] not in results:
            sources[node.output[0]] = sources[node.input[0]]
        else:
            kept.append(node)
    graph.ClearField("node")
    graph.node.extend(kept)
    rename(graph, sources)

    read = {name for node in _nodes(graph) for name in node.input}
    stored = [onnx.numpy_helper.from_array(values, name) for name, values in tensors.items() if name in read]
    constants = [*graph.initializer, *(tensor for tensor in stored if tensor.name not in requires_grad)]
    nodes = [onnx.helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in constants] + [
        *graph.node
    ]
    inputs = [port for port in graph.input if port.name not in tensors]
    for field in ("node", "input", "initializer", "value_info", "metadata_props"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    graph.input.extend(inputs)
    graph.initializer.extend(tensor for tensor in stored if tensor.name in requires_grad)
    entry = {
        "version": 1,
        "requires_grad": {tensor.name: requires_grad[tensor.name] for tensor in graph.initializer},
    }
    onnx.helper.set_model_props(model, {"nilgrad.parameters": json.dumps(entry)})
    _define_detach(model)


def _define_detach(model: onnx.ModelProto) -> None:
    """To any other runtime it is an Identity."""
    others = [opset for opset in model.opset_import if opset.domain != DOMAIN]
    model.ClearField("opset_import")
    model.opset_import.extend(others)
    if any(node.domain == DOMAIN for node in _nodes(model.graph)):
        body = [onnx.helper.make_node("Identity", ["x"], ["y"])]
        standard = [opset for opset in others if not opset.domain]
        model.functions.append(onnx.helper.make_function(DOMAIN, "Detach", ["x"], ["y"], body, standard))
        model.opset_import.append(onnx.helper.make_opsetid(DOMAIN, VERSION))
        model.ir_version = max(model.ir_version, 8)


def require_close(got: NDArray[Any], want: NDArray[Any], what: str, tolerance: float = TOLERANCE) -> None:
    if got.shape != want.shape:
        raise ValueError(f"{what} has shape {got.shape} in the file, and not {want.shape}")
    is_finite = np.isfinite(want)
    error, size = np.linalg.norm(got[is_finite] - want[is_finite]), np.linalg.norm(want[is_finite])
    # Written so that a NaN fails.
    if not error <= tolerance * size:
        raise ValueError(f"{what} in the file is {error:.3g} from the original's, of norm {size:.3g}")


def write(data: bytes, path: FilePath) -> None:
    """A failure leaves an existing file as it was."""
    path = Path(path).resolve()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_bytes(data)
        draft.replace(path)
