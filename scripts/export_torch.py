"""Exports a PyTorch module to ONNX with the parameters of `named_parameters()`, as they are.

    from export_torch import export
    export(module, torch.randn(2, 784), "model.onnx")
    export(bert, {"input_ids": ids, "attention_mask": mask}, "bert.onnx", lengths={"length": 1})

Needs torch, onnx, onnxscript and onnxruntime. Prefer `nilgrad.torch.export`, which also keeps what detach(),
requires_grad=False and the like mean for the gradient. This script loses that with no message.
"""

import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

OPSET = 20
# Of ‖file − module‖ / ‖module‖. Rounding in float32 stays far below it.
TOLERANCE = 1e-3
LAYERS = ("Gemm", "MatMul", "Conv", "ConvTranspose", "Gather", "Normalization")


Tensors = Mapping[str, torch.Tensor]


def export(
    module: torch.nn.Module,
    example: torch.Tensor | Tensors,
    path: str | os.PathLike[str],
    lengths: Mapping[str, int] | None = None,
    training: bool = False,
) -> None:
    """Writes `module`, in eval() mode and with a dynamic batch, to one ONNX file.

    `example` is a batch of its one input, or of each input under the name of its argument. A
    result that is a dict gives the outputs their names. `lengths` leaves axes open: {"length": 1}
    names axis 1 of each input that is as long there as the first, and {"length:ids": 1} that of
    the input `ids` and those like it. `training` keeps the dropout that train() mode has, for
    nilgrad's `--mode train`; the file still runs as in eval() mode.

    The file's parameters have the names and shapes of `named_parameters()`; its buffers are
    constants. A parameter that no output needs is left out, with a warning. Raises ValueError, and
    leaves `path` as it was, unless ONNX Runtime gets the module's outputs from the file at two
    batch sizes and lengths. The training flags are restored.
    """
    inputs = {"input": example} if isinstance(example, torch.Tensor) else example
    if any(tensor.dim() == 0 or len(tensor) == 0 for tensor in inputs.values()):
        raise ValueError("the example must be a batch of at least one row")
    inputs = {name: tensor.detach() for name, tensor in inputs.items()}
    axes = _open_axes(inputs, lengths or {})
    call = _Call(module, None if isinstance(example, torch.Tensor) else list(inputs))
    flags = [(part, part.training) for part in module.modules()]
    try:
        # Batch norm has one form for both modes, and tracing it in train() would change its statistics.
        for part in call.train(training).modules():
            if hasattr(part, "running_mean"):
                part.eval()
        model = _trace(call, inputs, axes)
        call.eval()
        for node in model.graph.node:
            if node.op_type.startswith(("Random", "Bernoulli")):
                raise ValueError("the module draws random numbers other than Dropout's, as Dropout2d does")
            if node.op_type == "Dropout":
                del node.input[2:]
        _bypass_identities(model.graph)
        _sort_out_initializers(model.graph, module)
        _name_layers(model.graph)
        data = model.SerializeToString()
        _check(data, call, inputs, axes)
    finally:
        for part, flag in flags:
            part.training = flag

    path = Path(path)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_bytes(data)
        draft.replace(path)


class _Call(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """A module as the exporter needs it: tensors in, and a flat dict of tensors out."""

    def __init__(self, module: torch.nn.Module, keywords: list[str] | None) -> None:
        super().__init__()
        self.module, self.keywords = module, keywords

    def forward(self, inputs: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.keywords is None:
            result: Any = self.module(*inputs)
        else:
            result = self.module(**dict(zip(self.keywords, inputs, strict=True)))
        if isinstance(result, torch.Tensor):
            return {"output": result}
        named = result if isinstance(result, Mapping) else {f"output_{n}": x for n, x in enumerate(result)}
        return {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}


def _open_axes(inputs: Tensors, lengths: Mapping[str, int]) -> dict[str, dict[int, str]]:
    """For each input, the names of its open axes."""
    axes = {name: {0: "batch"} for name in inputs}
    for key, axis in lengths.items():
        length, _, model = key.partition(":")
        like = inputs[model] if model else next(iter(inputs.values()))
        if not 0 < axis < like.dim() or like.shape[axis] < 3:
            raise ValueError(f"the example needs an axis {axis} of at least 3 elements for {length!r}")
        for name, tensor in inputs.items():
            if tensor.shape[axis : axis + 1] == like.shape[axis : axis + 1]:
                axes[name][axis] = length
    return axes


def _rows(example: torch.Tensor, count: int) -> torch.Tensor:
    """A batch of `count` rows, going round those of `example`."""
    return example[torch.arange(count) % len(example)]


def _trace(call: _Call, inputs: Tensors, axes: dict[str, dict[int, str]]) -> onnx.ModelProto:
    # The tracer takes a length of 1 for a constant.
    batch = [_rows(tensor, max(len(tensor), 2)) for tensor in inputs.values()]
    with torch.no_grad():
        outputs = list(call([tensor.clone() for tensor in batch]))
    program = torch.onnx.export(
        call,
        (batch,),
        dynamo=True,
        # The optimizer is what folds batch norm, transposes weights and merges equal ones.
        optimize=False,
        opset_version=OPSET,
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes=(list(axes.values()),),
        verbose=False,
    )
    if program is None:
        raise ValueError("PyTorch's exporter returned no model")
    model: onnx.ModelProto = program.model_proto
    # Each node carries a stack trace, with the paths of this computer.
    for node in [*model.graph.node, *(n for f in model.functions for n in f.node)]:
        # An embedding's call stays, since only that has its padding_idx.
        kept = [(e.key, e.value) for e in node.metadata_props if "aten.embedding.default](" in e.value]
        onnx.helper.set_metadata_props(node, dict(kept))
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
        f"module.{name}": first_names[id(parameter)]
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
        warnings.warn(f"no output depends on {', '.join(unused)}", stacklevel=3)
    graph.ClearField("initializer")
    graph.initializer.extend(parameters[n] for n in first_names.values() if n in used)


def _name_layers(graph: onnx.GraphProto) -> None:
    """Calls each layer as the module does, so that messages and audits say `fc` and not `node_linear_3`."""
    owners = {t.name: t.name.removesuffix(".weight") for t in graph.initializer if t.name.endswith(".weight")}
    uses: Counter[str] = Counter()
    for node in graph.node:
        if node.op_type == "Transpose" and node.input[0] in owners:
            owners[node.output[0]] = owners[node.input[0]]
            continue
        weights = node.input[:1] if node.op_type == "Gather" else node.input[1:2]
        if node.op_type.endswith(LAYERS) and weights and (owner := owners.get(weights[0])):
            uses[owner] += 1
            node.name = owner if uses[owner] == 1 else f"{owner}#{uses[owner]}"


def _check(data: bytes, call: _Call, inputs: Tensors, axes: dict[str, dict[int, str]]) -> None:
    options = onnxruntime.SessionOptions()
    # The file is to be checked as it stands.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    for declared in session.get_inputs():
        for axis, length in axes[declared.name].items():
            if isinstance(declared.shape[axis], int):
                what = "batch size" if axis == 0 else repr(length)
                raise ValueError(f"the module works only with the example's {what}")  # noqa: TRY004

    other = {name: _rows(tensor, len(tensor) + 3) for name, tensor in inputs.items()}
    for name, tensor in inputs.items():
        for axis in axes[name].keys() - {0}:
            other[name] = other[name].narrow(axis, 0, tensor.shape[axis] - 1)
    for batch in (inputs, other):
        results = session.run(None, {x.name: batch[x.name].cpu().numpy() for x in session.get_inputs()})
        with torch.no_grad():
            outputs = call([tensor.clone() for tensor in batch.values()])
        for got, (name, output) in zip(results, outputs.items(), strict=True):
            _compare(
                got,
                output,
                f"for inputs of shape {list(next(iter(batch.values())).shape)}, the file's {name}",
            )


def _compare(got: np.ndarray, output: torch.Tensor, where: str) -> None:
    # Coarser types round more.
    tolerance = max(TOLERANCE, 16 * torch.finfo(output.dtype).eps) if output.is_floating_point() else 0
    want = output.cpu().double().numpy()
    if got.shape != want.shape:
        raise ValueError(f"{where} has shape {got.shape}, not {want.shape}")
    error, size = np.linalg.norm(got - want), np.linalg.norm(want)
    # Written so that a NaN fails.
    if not error <= tolerance * size:
        raise ValueError(f"{where} is {error:.3g} from the module's, of norm {size:.3g}")
