"""What a Keras model does only in training: kept where a file can hold it, and refused by name otherwise.

Batch norm and dropout leave a mark in TensorFlow's graph, which becomes ONNX's node for both modes.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
import onnx
import tensorflow as tf
from onnx import helper

# TensorFlow's optimizer leaves this operation alone, and it carries a text.
MARK = "CheckNumerics"
_ADVICE = "remove that, or pass training=False for a file that is not trained"


def _refusal(cause: str) -> ValueError:
    return ValueError(f"{cause}, which a file cannot hold; {_ADVICE}")


def refuse_penalties(model: Any) -> None:
    for variable in model.trainable_variables:
        for rule in ("regularizer", "constraint"):
            if getattr(variable, rule) is not None:
                raise _refusal(f"{variable.path} has a {rule}")
    for layer in model._flatten_layers():
        if layer.activity_regularizer is not None:
            raise _refusal(f"{layer.name} has an activity regularizer")


def refuse_effects(variables: list[Any], before: list[Any], after: list[Any], losses: list[Any]) -> None:
    """For a call that is being traced."""
    for operation in tf.compat.v1.get_default_graph().get_operations():
        if "Random" in operation.type:
            raise _refusal(f"{operation.name} draws random numbers that are not those of a Dropout layer")
    for variable, old, new in zip(variables, before, after, strict=True):
        # A call passes each variable through an Identity or two.
        while new is not old and new.op.type == "Identity":
            new = new.op.inputs[0]
        if new is not old:
            raise _refusal(f"training changes {variable.path} with no gradient")
    if losses:
        raise _refusal("a layer calls add_loss")


def _marked(x: Any, **note: Any) -> Any:
    return tf.debugging.check_numerics(x, json.dumps(note))


@contextmanager
def marking() -> Iterator[None]:
    usual_norm = keras.layers.BatchNormalization.call

    def norm(layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        if not (training and layer.trainable):
            return usual_norm(layer, inputs, training, mask)
        if mask is not None or getattr(layer, "renorm", False):
            raise _refusal(f"the batch norm {layer.name} has a mask or renorm")
        parts = [layer.gamma, layer.beta, layer.moving_mean, layer.moving_variance]
        rank = len(inputs.shape)
        order = [0, layer.axis % rank, *(axis for axis in range(1, rank) if axis != layer.axis % rank)]
        note = {
            "operands": [None if part is None else part.path for part in parts],
            "channels": layer.moving_mean.shape[0],
            "settings": {"epsilon": float(layer.epsilon), "momentum": float(layer.momentum)},
        }
        return tf.transpose(_marked(tf.transpose(inputs, order), **note), np.argsort(order))

    def dropout(layer: Any, inputs: Any, training: Any = False) -> Any:
        if not (training and layer.rate > 0):
            return inputs
        if layer.noise_shape is None:
            return _marked(inputs, rate=layer.rate)
        shared = tuple(slice(1) if length == 1 else slice(None) for length in layer.noise_shape)
        return inputs * _marked(tf.ones_like(inputs[shared]), rate=layer.rate)

    with ExitStack() as patches:
        patches.enter_context(patch.object(keras.layers.BatchNormalization, "call", norm))
        for name in ("Dropout", "SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D"):
            patches.enter_context(patch.object(getattr(keras.layers, name), "call", dropout))
        yield


@contextmanager
def unpenalised(model: Any) -> Iterator[None]:
    """TensorFlow's optimizer fails on the unused branch that an activity regularizer leaves in a graph."""
    with ExitStack() as patches:
        for layer in model._flatten_layers():
            patches.enter_context(patch.object(layer, "activity_regularizer", None))
        yield


def replace_marks(graph: onnx.GraphProto) -> None:
    nodes = []

    def constant(name: str, values: Any) -> str:
        tensor = onnx.numpy_helper.from_array(np.asarray(values, np.float32))
        nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        return name

    for node in graph.node:
        if node.op_type != MARK:
            nodes.append(node)
            continue
        note = json.loads(helper.get_node_attr_value(node, "message"))
        if "rate" in note:
            operands = [constant(f"{node.name}/rate", note["rate"])]
        else:
            operands = [
                path or constant(f"{node.name}/{at}", np.full(note["channels"], at == 0))
                for at, path in enumerate(note["operands"])
            ]
        op_type = "Dropout" if "rate" in note else "BatchNormalization"
        nodes.append(
            helper.make_node(
                op_type, [node.input[0], *operands], node.output, node.name, **note.get("settings", {})
            )
        )
    graph.ClearField("node")
    graph.node.extend(nodes)
