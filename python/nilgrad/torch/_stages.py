"""Cuts a trace into stages, each of which is one node of autograd's graph.

A tensor that the caller gets back may have a hook or be asked for its gradient. So wherever the graph goes on
from one, a new stage begins, which takes that tensor as an input.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from .._values import Array, Named, as_array
from ._nodes import Value, needed, onnx_type, to_model


def _port(name: str, value: Value) -> Any:
    return helper.make_tensor_value_info(name, onnx_type(value.example.dtype, False), value.example.shape)


class Stage:
    def __init__(self, results: list[Value], is_given: Callable[[Value], bool]) -> None:
        self.results = results
        self.is_checkpointed = False
        self.nodes, given = needed(results, is_given)
        # In the order of their first use, so that the batch comes first.
        read = (value for node in self.nodes for value in node.inputs if value and value in given)
        self.given = list(dict.fromkeys(read))
        self.weights = [value for value in self.given if value.node is None and not value.varies]
        self.inputs = [value for value in self.given if value.node is not None or value.varies]
        self.sources = [value for value in self.given if value.learns]
        self.is_random = any(node.op_type == "Dropout" for node in self.nodes)
        # For each result, a bit for each source that its gradient reaches.
        reach = {value: 1 << at for at, value in enumerate(self.sources)}
        for node in self.nodes:
            bits = 0
            for value in filter(None, node.inputs):
                bits |= reach.get(value, 0)
            reach |= {value: bits for value in node.outputs if value.learns}
        self.reach = [reach.get(value, 0) for value in results]
        varying = set(self.inputs)
        for node in self.nodes:
            varying.update(node.outputs if not varying.isdisjoint(node.inputs) else [])
        # nilgrad needs an input with an axis for the batch, and each output must depend on some input.
        self._steady = set(results) - varying
        self._extras = [("row", [1])] * (not any(value.example.dim() for value in self.inputs))
        self._extras += [("true", [])] * bool(self._steady)
        examples = [value.example for node in self.nodes for value in node.outputs if value.varies]
        # Roughly, what its activations take.
        self.bytes = sum(4 * x.numel() for x in examples if x is not None and not x._is_view())

    def names(self, weights: Mapping[Value, str]) -> dict[Value, str]:
        inputs = {value: f"input {at}" for at, value in enumerate(self.inputs)}
        return inputs | {value: weights[value] for value in self.weights}

    def arrays(self, known: Mapping[Value, Tensor]) -> Named:
        arrays = [(f"input {at}", as_array(known[value])) for at, value in enumerate(self.inputs)]
        return arrays + [(name, np.ones(shape, np.float32)) for name, shape in self._extras]

    def to_onnx(self, names: Mapping[Value, str]) -> bytes:
        inputs = [_port(names[value], value) for value in self.inputs]
        inputs += [
            helper.make_tensor_value_info(name, TensorProto.BOOL, shape) for name, shape in self._extras
        ]
        outputs = [
            (value, _port("steady " * (value in self._steady) + f"output {at}", value))
            for at, value in enumerate(self.results)
        ]
        model = to_model(self.nodes, names, inputs, outputs)
        for port in model.graph.output:
            if port.name.startswith("steady "):
                name = port.name.removeprefix("steady ")
                model.graph.node.append(helper.make_node("Where", ["true", port.name, port.name], [name]))
                port.name = name
        for value in self.weights:
            model.graph.initializer.add(
                name=names[value], dims=value.example.shape, data_type=TensorProto.FLOAT
            )
        trained = {names[value]: value.learns and any(self.reach) for value in self.weights}
        helper.set_model_props(
            model, {"nilgrad.parameters": json.dumps({"version": 1, "requires_grad": trained})}
        )
        data: bytes = model.SerializeToString()
        return data

    def tensors(self, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
        """The results, by name."""
        outputs = {}
        for at, value in enumerate(self.results):
            array = arrays[f"output {at}"].reshape(value.example.shape)
            outputs[f"output {at}"] = torch.from_numpy(array).to(value.example.device, value.example.dtype)
        return outputs


def cut(results: Sequence[Value], views: Mapping[Value, Value]) -> list[Stage]:
    """The stages that compute `results`. The host takes each of `views` from the value that it maps to."""
    returned = {value for value in [*results, *views] if value.learns}
    numbers: dict[Value, int] = {}

    def number_of(value: Value) -> int:
        return number_of(views[value]) if value in views else numbers.get(value, -1)

    count = 0
    for node in needed([*results, *views.values()], lambda _: False)[0]:
        if any(value.learns for value in node.outputs):
            count += any(number_of(value) == count for value in node.inputs if value and value in returned)
        numbers |= dict.fromkeys(node.outputs, count)

    wanted: list[dict[Value, None]] = [{} for _ in range(count + 1)]

    def want(value: Value) -> None:
        if value in views:
            want(views[value])
        elif value.node is not None:
            wanted[numbers[value]][value] = None

    for value in results:
        want(value)
    stages = []
    for number in reversed(range(count + 1)):

        def is_given(value: Value, number: int = number) -> bool:
            """What follows from weights and constants alone is computed again, unless it is returned."""
            return (
                (value.varies or value in returned)
                and number_of(value) < number
                and value.example is not None
            )

        if wanted[number]:
            stages.append(Stage(list(wanted[number]), is_given))
            for value in stages[-1].inputs:
                want(value)
    return stages[::-1]
