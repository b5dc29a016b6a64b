"""From a captured call to an ONNX model whose parameters are the module's own."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.export.graph_signature import InputKind

from .. import _onnx
from ._capture import Capture
from ._rules import Replay, Unsupported

_LAYERS = ("Gemm", "MatMul", "Conv", "ConvTranspose", "Gather", "Normalization")


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers. One that is tied has its first name."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


@dataclass
class Effects:
    """What a call does to the buffers: those that get new values, and what is added to each counter."""

    changed: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


class Translation(nn.Module):
    """The captured graph as a function of the state and the inputs. It also gives changed buffers."""

    def __init__(self, module: nn.Module, capture: Capture, open_norms: bool) -> None:
        super().__init__()
        self.capture, self.open_norms = capture, open_norms
        tensors = {
            **dict(module.named_parameters(remove_duplicate=False)),
            **dict(module.named_buffers(remove_duplicate=False)),
        }
        first_names = {id(tensor): name for name, tensor in state_of(module).items()}
        self.parameter_names = {name for name, _ in module.named_parameters()}
        self.values = {name: tensor.detach().cpu() for name, tensor in state_of(module).items()}
        # The state's name for each of the graph's first inputs.
        self.order: list[str] = []
        for spec in capture.program.graph_signature.input_specs:
            target = str(spec.target)
            if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
                self.order.append(first_names[id(tensors[target.removeprefix("module.")])])
            elif spec.kind == InputKind.CONSTANT_TENSOR:
                constant = capture.program.constants[target]
                if constant.requires_grad:
                    raise Unsupported(
                        f"{target.removeprefix('module.')} requires a gradient, but is no parameter or input"
                    )
                self.order.append(f"constant.{target}")
                self.values[self.order[-1]] = constant.detach().cpu()
        # The tracer would undo what `forward` did to an attribute of the module itself.
        self.effects = Effects()

    def forward(self, state: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        own = {
            name: x if name in self.parameter_names else x.clone()
            for name, x in zip(self.values, state, strict=True)
        }
        versions = {name: x._version for name, x in own.items()}
        buffers = [x for name, x in own.items() if name not in self.parameter_names]
        replay = Replay(self.capture.program.graph_module, buffers, self.open_norms)
        outputs = replay.run(*(own[name] for name in self.order), *inputs)
        if any(copy._version for copy in replay.copies):
            raise Unsupported("the module changes a tensor in place through detach(), .data or no_grad")
        changed = [
            name
            for name, x in own.items()
            if x._version != versions[name] and not name.startswith("constant.")
        ]
        for name in changed:
            if name in self.parameter_names or not own[name].is_floating_point() or not self.open_norms:
                raise Unsupported(f"the module changes {name} in place as it runs")
        self.effects.changed, self.effects.counts = changed, Counter()
        for counter, count in replay.counts:
            self.effects.counts[next(name for name, x in own.items() if x is counter)] += count
        # Each is a tensor of its own, even if it is an input or stands twice.
        return [
            x * 1 if x.is_floating_point() else x.clone()
            for x in [*outputs, *(own[name] for name in changed)]
        ]

    def to_onnx(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        axes: Sequence[Mapping[int, object]],
        requires_grad: Mapping[str, bool],
        side_files: bool = False,
    ) -> tuple[onnx.ModelProto, torch.export.ExportedProgram]:
        """A changed buffer is the output `new NAME`. State not in `requires_grad` becomes constants."""
        arguments = (list(self.values.values()), self.capture.inputs)
        shapes = ([None] * len(self.values), [{axis: torch.export.Dim.AUTO for axis in own} for own in axes])
        with torch.enable_grad():
            program = torch.export.export(self, arguments, dynamic_shapes=shapes, strict=False)
        # The exporter's optimizer would rewrite steps whose derivatives have just been settled.
        try:
            result = torch.onnx.export(program, optimize=False, opset_version=_onnx.OPSET, verbose=False)
        except torch.onnx.OnnxExporterError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise Unsupported(f"PyTorch cannot translate the module: {cause}") from error
        assert result is not None and result.exported_program is not None
        model, graph = (proto := result.model_proto), proto.graph
        names = [*self.values, *inputs, *outputs, *(f"new {name}" for name in self.effects.changed)]
        ports = {port.name: name for port, name in zip([*graph.input, *graph.output], names, strict=True)}
        # The exporter's own names, such as "linear", may be among ours.
        taken = set(names)
        inner = {name: f"/{name}" for node in graph.node for name in node.output if name in taken}
        _onnx.rename(graph, inner | ports)
        for port, own in zip(graph.input[len(self.values) :], axes, strict=True):
            for axis, name in own.items():
                dim = port.type.tensor_type.shape.dim[axis]
                if isinstance(name, str) and dim.dim_param:
                    dim.dim_param = name
        _onnx.store(model, {name: _numpy(x) for name, x in self.values.items()}, requires_grad, side_files)
        _name_layers(graph)
        return model, result.exported_program

    def bytes_of(self, name: str) -> NDArray[np.uint8]:
        return np.ascontiguousarray(_numpy(self.values[name])).reshape(-1).view(np.uint8)


def _numpy(x: Tensor) -> NDArray[Any]:
    if x.dtype == torch.bfloat16:
        return (
            x.view(torch.int16).numpy().view(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
        )
    return x.numpy()


def _name_layers(graph: onnx.GraphProto) -> None:
    """Calls each layer as the module does, so that messages and audits say `fc` and not `node_linear_3`."""
    owners = {
        own.name: own.name.removesuffix(".weight")
        for own in graph.initializer
        if own.name.endswith(".weight")
    }
    uses: Counter[str] = Counter()
    for node in graph.node:
        weight = next((name for name in node.input[:2] if name in owners), None)
        if weight and node.op_type == "Transpose":
            owners[node.output[0]] = owners[weight]
        elif weight and node.op_type.endswith(_LAYERS):
            uses[owner := owners[weight]] += 1
            node.name = owner if uses[owner] == 1 else f"{owner}#{uses[owner]}"
