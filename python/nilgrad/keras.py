"""Keras 3 models on TensorFlow: `export`, and `load_weights` for the way back."""

from typing import Any
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf
import tf2onnx

from . import _keras_training, _onnx
from ._model import Model
from ._solver import Predictor
from ._values import FilePath


def _constant(graph: Any, number: float, like: str) -> Any:
    kind = tf2onnx.utils.map_onnx_to_numpy_type(graph.get_dtype(like))
    return graph.make_const(tf2onnx.utils.make_name("constant"), np.array(number, kind)).output[0]


def _detach(graph: Any, node: Any, name: str, args: Any) -> None:
    node.type, node.domain = "Detach", _onnx.DOMAIN
    node.attr.clear()


def _relu6(graph: Any, node: Any, name: str, args: Any) -> None:
    """As 6 − relu(6 − relu(x)) would, it has the slope 0 at both bounds, where Clip has 1."""
    six = _constant(graph, 6, node.input[0])
    is_full = graph.make_node("GreaterOrEqual", [node.input[0], six]).output[0]
    node.type = "Where"
    graph.replace_inputs(node, [is_full, six, graph.make_node("Relu", [node.input[0]]).output[0]])


def _expm1(graph: Any, node: Any, name: str, args: Any) -> None:
    """Keras takes it of negative numbers, where Elu keeps all digits. Above 0 it adds what Elu lacks."""
    x = node.input[0]
    above = graph.make_node("Relu", [x]).output[0]
    rest = graph.make_node("Sub", [graph.make_node("Exp", [above]).output[0], above]).output[0]
    rest = graph.make_node("Sub", [rest, _constant(graph, 1, x)]).output[0]
    node.type = "Add"
    graph.replace_inputs(node, [graph.make_node("Elu", [x]).output[0], rest])


def _erfc(graph: Any, node: Any, name: str, args: Any) -> None:
    x = node.input[0]
    node.type = "Sub"
    graph.replace_inputs(node, [_constant(graph, 1, x), graph.make_node("Erf", [x]).output[0]])


def _swish(x: Any) -> Any:
    return x * tf.sigmoid(x)


def _keep(graph: Any, node: Any, name: str, args: Any) -> None:
    node.domain = _onnx.DOMAIN


_HANDLERS = {
    "StopGradient": _detach,
    "Relu6": _relu6,
    "Expm1": _expm1,
    "Erfc": _erfc,
    _keras_training.MARK: _keep,
}


def _translated(model: Any, training: bool) -> bytes:
    if keras.backend.backend() != "tensorflow":
        raise ValueError(f"Keras runs on {keras.backend.backend()}; set KERAS_BACKEND=tensorflow")
    if not getattr(model, "inputs", None):
        raise ValueError("the model's inputs are not known; build it from keras.Input")
    if training:
        _keras_training.refuse_penalties(model)
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    paths = [variable.path for variable in variables]
    trained = len(model.trainable_variables)
    if len(set(paths)) < len(paths):
        raise ValueError(
            f"two variables have the path {max(paths, key=paths.count)!r}; give their layers names"
        )
    nested = model.input if len(model.inputs) > 1 else model.inputs[0]
    inputs = keras.tree.flatten(nested)

    def call(*tensors: Any, training: bool = training) -> Any:
        state = list(tensors[: len(paths)])
        given = keras.tree.pack_sequence_as(nested, tensors[len(paths) :])
        mode = _keras_training.marking() if training else _keras_training.unpenalised(model)
        # TensorFlow's own swish has a gradient that is written by hand, to save memory.
        with mode, patch("tensorflow.nn.silu", _swish):
            found = model.stateless_call(
                state[:trained], state[trained:], given, training=training, return_losses=True
            )
        if training:
            _keras_training.refuse_effects(variables[trained:], state[trained:], *found[1:])
        return keras.tree.flatten(found[0])

    traced = tf.function(lambda *tensors: call(*tensors), autograph=False)
    specs = [tf.TensorSpec(x.shape, x.dtype, f"x{at}") for at, x in enumerate([*variables, *inputs])]
    for operation in traced.get_concrete_function(*specs).graph.get_operations():
        if "_gradient_op_type" in operation.node_def.attr:
            raise ValueError(f"{operation.name} has a custom gradient; write it with stop_gradient")
    handlers: dict[str, Any] = {name: (handler, []) for name, handler in _HANDLERS.items()}
    proto, _ = tf2onnx.convert.from_function(traced, specs, opset=18, custom_op_handlers=handlers)

    count = len(proto.graph.output)
    names = {spec.name: name for spec, name in zip(specs, [*paths, *(x.name for x in inputs)], strict=True)}
    names |= {
        port.name: "output" if count == 1 else f"output_{at}" for at, port in enumerate(proto.graph.output)
    }
    _onnx.rename(proto.graph, names)
    _keras_training.replace_marks(proto.graph)
    # What is not trained stays a variable, so that it keeps its name.
    requires_grad = {x.path: at < trained for at, x in enumerate(variables) if "float" in x.dtype}
    _onnx.store(proto, {x.path: np.asarray(x.numpy()) for x in variables}, requires_grad)
    for port in proto.graph.input:
        if (rows := port.type.tensor_type.shape.dim[0]).dim_param:
            rows.dim_param = "batch"
    data: bytes = proto.SerializeToString()

    random = np.random.default_rng(0)
    shapes = [[length or (16 if axis else 2) for axis, length in enumerate(x.shape)] for x in inputs]
    example = [(1.5 * random.random(shape)).astype(x.dtype) for x, shape in zip(inputs, shapes, strict=True)]
    given = {x.name: values for x, values in zip(inputs, example, strict=True)}
    got = Predictor(Model.from_onnx(data), len(example[0]), "cpu").predict_named(given)
    wanted = call(*(x.value for x in variables), *example, training=False)
    for (name, values), want in zip(got.items(), wanted, strict=True):
        _onnx.require_close(values, want.numpy(), f"the output {name!r}")
    return data


def export(model: Any, path: FilePath, training: bool = True) -> None:
    """Writes the model, with its variables as the parameters, by path.

    The file predicts as Keras does, and keeps batch norm and dropout for training. Any other rule of
    training, such as a regularizer or a constraint, is an error. With `training=False`, it is the model as it
    predicts and no more.
    """
    _onnx.write(_translated(model, training), path)


def load_weights(model: Any, trained: Model | FilePath) -> None:
    """Gives the model's variables the values of a Model that was exported from it, or of its ONNX file."""
    state = (trained if isinstance(trained, Model) else Model.load(trained)).state_dict()
    variables = {variable.path: variable for variable in model.variables}
    if wrong := [
        name
        for name, values in state.items()
        if name not in variables or variables[name].shape != values.shape
    ]:
        raise ValueError(f"the model has no variable of the same path and shape for {', '.join(wrong)}")
    for name, values in state.items():
        variables[name].assign(values)
