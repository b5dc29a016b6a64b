"""Exports a PyTorch module to ONNX with the parameters of `named_parameters()`, as they are.

    from export_torch import export
    export(module, torch.randn(2, 784), "model.onnx")

Needs torch, onnx, onnxscript and onnxruntime.
"""

import os
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

OPSET = 20
# Of ‖file − module‖ / ‖module‖. Rounding in float32 stays far below it.
TOLERANCE = 1e-3
LAYERS = ("Gemm", "MatMul", "Conv", "ConvTranspose", "Normalization")


def export(module: torch.nn.Module, example: torch.Tensor, path: str | os.PathLike[str]) -> None:
    """Writes `module`, in eval() mode and with a dynamic batch, to one ONNX file.

    `example` is a batch of its one input. The file's parameters have the names and shapes of
    `named_parameters()`; its buffers are constants. A parameter that the output doesn't need is
    left out, with a warning. Raises ValueError, and leaves `path` as it was, unless ONNX Runtime
    gets the module's output from the file at two batch sizes. The training flags are restored.
    """
    if example.dim() == 0 or len(example) == 0:
        raise ValueError("the example must be a batch of at least one row")
    example = example.detach()
    flags = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        model = _trace(module, example)
        _bypass_identities(model.graph)
        _sort_out_initializers(model.graph, module)
        _name_layers(model.graph)
        data = model.SerializeToString()
        _check(data, module, example)
    finally:
        for part, training in flags:
            part.training = training

    path = Path(path)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_bytes(data)
        draft.replace(path)


def _rows(example: torch.Tensor, count: int) -> torch.Tensor:
    """A batch of `count` rows, going round those of `example`."""
    return example[torch.arange(count) % len(example)]


def _trace(module: torch.nn.Module, example: torch.Tensor) -> onnx.ModelProto:
    program = torch.onnx.export(
        module,
        # The tracer takes a length of 1 for a constant.
        (_rows(example, max(len(example), 2)),),
        dynamo=True,
        # The optimizer is what folds batch norm, transposes weights and merges equal ones.
        optimize=False,
        opset_version=OPSET,
        input_names=["input"],
        output_names=["output"],
        dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
        verbose=False,
    )
    if program is None:
        raise ValueError("PyTorch's exporter returned no model")
    model: onnx.ModelProto = program.model_proto
    # Each node carries a stack trace, with the paths of this computer.
    for node in [*model.graph.node, *(n for f in model.functions for n in f.node)]:
        del node.metadata_props[:]
    return model


def _rename_inputs(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename_inputs(attribute.g, names)


def _bypass_identities(graph: onnx.GraphProto) -> None:
    """Removes each Identity of an initializer, which nilgrad would take for another parameter."""
    sources = {tensor.name: tensor.name for tensor in graph.initializer}
    kept = []
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in sources:
            sources[node.output[0]] = sources[node.input[0]]
        else:
            kept.append(node)
    graph.ClearField("node")
    graph.node.extend(kept)
    _rename_inputs(graph, sources)


def _sort_out_initializers(graph: onnx.GraphProto, module: torch.nn.Module) -> None:
    """Leaves one initializer for each parameter, in the module's order. The rest become Constants."""
    first_names = {id(parameter): name for name, parameter in module.named_parameters()}
    names = {
        name: first_names[id(parameter)]
        for name, parameter in module.named_parameters(remove_duplicate=False)
    }
    _rename_inputs(graph, names)

    parameters: dict[str, onnx.TensorProto] = {}
    constants = []
    for tensor in graph.initializer:
        if tensor.name in names:
            tensor.name = names[tensor.name]
            parameters[tensor.name] = tensor
        else:
            name = tensor.name
            constants.append(onnx.helper.make_node("Constant", [], [name], value=tensor))
    nodes = [*constants, *graph.node]
    graph.ClearField("node")
    graph.node.extend(nodes)

    read = {name for node in nodes for name in node.input}
    used = {name for name in parameters if name in read}
    if unused := [name for name in first_names.values() if name not in used]:
        warnings.warn(f"the output does not depend on {', '.join(unused)}", stacklevel=3)
    graph.ClearField("initializer")
    graph.initializer.extend(parameters[n] for n in first_names.values() if n in used)


def _name_layers(graph: onnx.GraphProto) -> None:
    """Calls each layer as the module does, so that messages and audits say `fc` and not `node_linear_3`."""
    owners = {t.name: t.name.removesuffix(".weight") for t in graph.initializer if t.name.endswith(".weight")}
    uses: Counter[str] = Counter()
    for node in graph.node:
        if node.op_type == "Transpose" and node.input[0] in owners:
            owners[node.output[0]] = owners[node.input[0]]
        elif node.op_type.endswith(LAYERS) and len(node.input) > 1 and (owner := owners.get(node.input[1])):
            uses[owner] += 1
            node.name = owner if uses[owner] == 1 else f"{owner}#{uses[owner]}"


def _check(data: bytes, module: torch.nn.Module, example: torch.Tensor) -> None:
    options = onnxruntime.SessionOptions()
    # The file is to be checked as it stands.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    if len(session.get_inputs()) != 1 or len(session.get_outputs()) != 1:
        raise ValueError("nilgrad needs a module with one input and one output")
    if isinstance(session.get_inputs()[0].shape[0], int):
        raise ValueError("the module works only with the example's batch size")  # noqa: TRY004

    # Coarser types round more.
    tolerance = max(TOLERANCE, 16 * torch.finfo(example.dtype).eps)
    for batch in (example, _rows(example, len(example) + 3)):
        (got,) = session.run(None, {"input": batch.cpu().numpy()})
        with torch.no_grad():
            want = module(batch.clone()).cpu().double().numpy()
        where = f"at a batch of {len(batch)}, the file's output"
        if got.shape != want.shape:
            raise ValueError(f"{where} has shape {got.shape}, not {want.shape}")
        error, size = np.linalg.norm(got - want), np.linalg.norm(want)
        # Written so that a NaN fails.
        if not error <= tolerance * size:
            raise ValueError(f"{where} is {error:.3g} from the module's, of norm {size:.3g}")
