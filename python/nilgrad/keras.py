"""Keras 3 models on TensorFlow: `export`, and `load_weights` for the way back."""

import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf2onnx

from . import _onnx
from ._model import Model
from ._solver import Predictor
from ._values import FilePath


def _detach(graph: Any, node: Any, name: str, args: Any) -> None:
    node.type, node.domain = "Detach", _onnx.DOMAIN
    node.attr.clear()


def _relu6(graph: Any, node: Any, name: str, args: Any) -> None:
    """As 6 − relu(6 − relu(x)) would, it has the slope 0 at both bounds, where Clip has 1."""
    kind = tf2onnx.utils.map_onnx_to_numpy_type(graph.get_dtype(node.input[0]))
    six = graph.make_const(tf2onnx.utils.make_name("six"), np.array(6, kind)).output[0]
    is_full = graph.make_node("GreaterOrEqual", [node.input[0], six]).output[0]
    node.type = "Where"
    graph.replace_inputs(node, [is_full, six, graph.make_node("Relu", [node.input[0]]).output[0]])


def _translated(model: Any) -> bytes:
    if keras.backend.backend() != "tensorflow":
        raise ValueError(f"Keras runs on {keras.backend.backend()}; set KERAS_BACKEND=tensorflow")
    if not getattr(model, "inputs", None):
        raise ValueError("the model's inputs are not known; build it from keras.Input")
    if model.losses:
        warnings.warn("the file leaves out the model's regularizers and added losses", stacklevel=3)
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    paths, trained = [own.path for own in variables], len(model.trainable_variables)
    if len(set(paths)) < len(paths):
        raise ValueError(
            f"two variables have the path {max(paths, key=paths.count)!r}; give their layers names"
        )
    nested = model.input if len(model.inputs) > 1 else model.inputs[0]
    inputs = keras.tree.flatten(nested)

    @tf.function(autograph=False)  # type: ignore[untyped-decorator, misc, unused-ignore]
    def call(*tensors: Any) -> Any:
        state, given = list(tensors[: len(paths)]), keras.tree.pack_sequence_as(nested, tensors[len(paths) :])
        return keras.tree.flatten(
            model.stateless_call(state[:trained], state[trained:], given, training=False)[0]
        )

    specs = [tf.TensorSpec(own.shape, own.dtype, f"x{at}") for at, own in enumerate([*variables, *inputs])]
    for operation in call.get_concrete_function(*specs).graph.get_operations():
        if "_gradient_op_type" in operation.node_def.attr:
            raise ValueError(f"{operation.name} has a custom gradient; write it with stop_gradient")
    handlers: dict[str, Any] = {"StopGradient": (_detach, []), "Relu6": (_relu6, [])}
    proto, _ = tf2onnx.convert.from_function(call, specs, opset=18, custom_op_handlers=handlers)

    count = len(proto.graph.output)
    names = {spec.name: name for spec, name in zip(specs, [*paths, *(x.name for x in inputs)], strict=True)}
    names |= {
        port.name: "output" if count == 1 else f"output_{at}" for at, port in enumerate(proto.graph.output)
    }
    _onnx.rename(proto.graph, names)
    # What is not trained stays a variable, so that it keeps its name.
    requires_grad = {own.path: at < trained for at, own in enumerate(variables) if "float" in own.dtype}
    _onnx.store(proto, {own.path: np.asarray(own.numpy()) for own in variables}, requires_grad)
    for port in proto.graph.input:
        if (rows := port.type.tensor_type.shape.dim[0]).dim_param:
            rows.dim_param = "batch"
    data: bytes = proto.SerializeToString()

    random = np.random.default_rng(0)
    shapes = [[length or (16 if axis else 2) for axis, length in enumerate(x.shape)] for x in inputs]
    example = [(1.5 * random.random(shape)).astype(x.dtype) for x, shape in zip(inputs, shapes, strict=True)]
    given = {x.name: values for x, values in zip(inputs, example, strict=True)}
    got = Predictor(Model.from_onnx(data), len(example[0]), "cpu").predict_named(given)
    for (name, own), want in zip(got.items(), call(*(own.value for own in variables), *example), strict=True):
        _onnx.require_close(own, want.numpy(), f"the output {name!r}")
    return data


def export(model: Any, path: FilePath) -> None:
    """Writes the model as it runs with training=False. Its parameters are its variables, by path."""
    _onnx.write(_translated(model), path)


def load_weights(model: Any, trained: Model | FilePath) -> None:
    """Gives the model's variables the values of a Model that was exported from it, or of its ONNX file."""
    state = (trained if isinstance(trained, Model) else Model.load(trained)).state_dict()
    variables = {own.path: own for own in model.variables}
    if wrong := [
        name
        for name, values in state.items()
        if name not in variables or variables[name].shape != values.shape
    ]:
        raise ValueError(f"the model has no variable of the same path and shape for {', '.join(wrong)}")
    for name, values in state.items():
        variables[name].assign(values)
