"""`nilgrad.keras` against `GradientTape`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import nilgrad


def network():
    keras.utils.set_random_seed(0)
    x = keras.Input((8, 8, 3), name="image")
    h = layers.Conv2D(6, 3, strides=2, padding="same")(x)
    h = layers.BatchNormalization(moving_mean_initializer="random_normal")(h)
    h = layers.DepthwiseConv2D(3, padding="same", activation="relu6", trainable=False)(layers.ReLU(6.0)(h))
    h = layers.Flatten()(layers.MaxPooling2D()(h + keras.ops.stop_gradient(h * h)))
    return keras.Model(x, layers.Dense(3)(layers.Dropout(0.5)(layers.Dense(8, activation="tanh")(h))))


def test_gradients_are_the_tapes_and_trained_weights_load_back(device, tmp_path):
    original, random = network(), np.random.default_rng(0)
    x, y = random.normal(size=(5, 8, 8, 3)).astype("f"), random.normal(size=(5, 3)).astype("f")
    nilgrad.keras.export(original, tmp_path / "m.onnx")
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((original(x) - y) ** 2)
    model, variables = nilgrad.Model.load(tmp_path / "m.onnx"), original.trainable_variables
    got = nilgrad.Solver(model, "mse", device=device).gradients(x, y)
    assert got.keys() == {own.path for own in variables}
    for own, want in zip(variables, tape.gradient(loss, variables), strict=True):
        error = np.linalg.norm(got[own.path] - want) / np.linalg.norm(want)
        print(own.path, error)
        assert error <= 1e-4, own.path

    trainer = nilgrad.Trainer(model, "mse", device=device, lr=0.01)
    trainer.fit(x, y, epochs=10)
    nilgrad.keras.load_weights(original, trainer.model())
    assert float(tf.reduce_mean((original(x) - y) ** 2)) == pytest.approx(
        trainer.evaluate(x, y).loss, rel=1e-4
    )
    assert trainer.evaluate(x, y).loss < float(loss) / 2


def test_a_custom_gradient_is_refused(tmp_path):
    reverse = tf.custom_gradient(lambda x: (x, lambda g: -g))
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2), layers.Lambda(reverse, output_shape=(2,))])
    with pytest.raises(ValueError, match="custom gradient"):
        nilgrad.keras.export(model, tmp_path / "m.onnx")
