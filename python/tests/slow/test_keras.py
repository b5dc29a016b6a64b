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


ACTIVATIONS = sorted(
    name
    for name in dir(keras.activations)
    if name[0] != "_" and name not in ("get", "serialize", "deserialize", "threshold")
)
LAYERS = {
    "Conv1D": lambda: layers.Conv1D(3, 3, padding="causal"),
    "Conv1DTranspose": lambda: layers.Conv1DTranspose(3, 3, 2),
    "SeparableConv1D": lambda: layers.SeparableConv1D(3, 3),
    "DepthwiseConv1D": lambda: layers.DepthwiseConv1D(3),
    "MaxPooling1D": layers.MaxPooling1D,
    "AveragePooling1D": lambda: layers.AveragePooling1D(2, padding="same"),
    "GlobalMaxPooling1D": layers.GlobalMaxPooling1D,
    "UpSampling1D": layers.UpSampling1D,
    "LayerNormalization": layers.LayerNormalization,
    "GroupNormalization": lambda: layers.GroupNormalization(2),
    "UnitNormalization": layers.UnitNormalization,
    "PReLU": layers.PReLU,
    "EinsumDense": lambda: layers.EinsumDense("abc,cd->abd", (6, 3), bias_axes="d"),
    "LSTM": lambda: layers.LSTM(3),
    "GRU": lambda: layers.GRU(3, return_sequences=True),
    "Bidirectional": lambda: layers.Bidirectional(layers.SimpleRNN(3)),
    "MultiHeadAttention": lambda: lambda x: layers.MultiHeadAttention(2, 3)(x, x),
}


def around(layer):
    keras.utils.set_random_seed(0)
    x = keras.Input((6, 4))
    return keras.Model(x, layers.Dense(2)(layers.Flatten()(layer(layers.Dense(4)(x)))))


@pytest.mark.parametrize("name", ACTIVATIONS + list(LAYERS))
def test_each_activation_and_usual_layer_has_kerass_gradients(name, tmp_path):
    model = around(LAYERS[name]() if name in LAYERS else layers.Lambda(keras.activations.get(name)))
    nilgrad.keras.export(model, tmp_path / "m.onnx")
    x = np.random.default_rng(0).normal(size=(5, 6, 4)).astype(np.float32)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x) ** 2)
    got = nilgrad.Solver(nilgrad.Model.load(tmp_path / "m.onnx"), "mse", device="cpu").gradients(
        x, np.zeros((5, 2))
    )
    for variable, want in zip(
        model.trainable_variables, tape.gradient(loss, model.trainable_variables), strict=True
    ):
        np.testing.assert_allclose(got[variable.path], want, rtol=1e-3, atol=1e-5, err_msg=variable.path)


def test_a_step_normalises_by_the_batch_and_moves_the_statistics_as_keras_does(tmp_path):
    model = around(layers.BatchNormalization(momentum=0.5, scale=False))
    nilgrad.keras.export(model, tmp_path / "m.onnx")
    x = 3 + np.random.default_rng(0).normal(size=(512, 6, 4)).astype(np.float32)
    y = np.zeros((512, 2))
    trainer = nilgrad.Trainer(
        nilgrad.Model.load(tmp_path / "m.onnx"), "mse", 512, "cpu", optimizer="sgd", lr=0.1
    )
    trainer.step(x, y)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.train_on_batch(x, y)
    state = trainer.state_dict()
    for variable in model.weights:
        np.testing.assert_allclose(
            state[variable.path], variable, rtol=1e-3, atol=1e-5, err_msg=variable.path
        )


@pytest.mark.parametrize("layer", [layers.Dropout, layers.SpatialDropout1D])
def test_dropout_is_kept_for_training(layer, tmp_path):
    nilgrad.keras.export(around(layer(0.5)), tmp_path / "m.onnx")
    model = nilgrad.Model.load(tmp_path / "m.onnx")
    solver = nilgrad.Solver(model, "mse", device="cpu", mode="train")
    assert len({solver.gradients(np.ones((4, 6, 4)), np.zeros((4, 2))).loss for _ in range(3)}) == 3


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (lambda: layers.Dense(4, kernel_regularizer="l2"), "kernel has a regularizer"),
        (lambda: layers.Dense(4, kernel_constraint="non_neg"), "kernel has a constraint"),
        (lambda: layers.Dense(4, activity_regularizer="l1"), "has an activity regularizer"),
        (lambda: layers.GaussianNoise(0.1), "gaussian_noise.* draws random numbers"),
        (lambda: layers.LSTM(3, dropout=0.5), "lstm.* draws random numbers"),
    ],
)
def test_other_rules_of_training_are_refused_by_name(layer, cause, tmp_path):
    model = around(layer())
    with pytest.raises(ValueError, match=cause):
        nilgrad.keras.export(model, tmp_path / "m.onnx")
    nilgrad.keras.export(model, tmp_path / "m.onnx", training=False)
