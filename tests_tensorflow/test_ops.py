"""The TensorFlow ops against Keras's layers, plain TensorFlow loops and finite differences."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import anyorder
from anyorder.tensorflow import gru, lstm, sru

ROWS, STEPS, UNITS = 3, 4, 5
WIDTHS = {"sru k=3": UNITS, "sru k=4": 2, "lstm": 2, "gru": 2}
MASK = np.array([[1, 1, 0, 0], [1, 0, 1, 1], [0, 0, 0, 0]], bool)


def arguments(kind, dtype=tf.float64, rows=ROWS, steps=STEPS):
    """The input, the weights and the initial states."""
    n, d = WIDTHS[kind], UNITS
    shapes = {
        "sru k=3": [(n, 3 * d), (2 * d,), (2 * d,), (rows, d)],
        "sru k=4": [(n, 4 * d), (2 * d,), (2 * d,), (rows, d)],
        "lstm": [(n, 4 * d), (d, 4 * d), (4 * d,), (rows, d), (rows, d)],
        "gru": [(n, 3 * d), (d, 3 * d), (2, 3 * d), (rows, d)],
    }[kind]
    random = np.random.default_rng(0)
    return [tf.cast(random.uniform(-1, 1, shape), dtype) for shape in [(rows, steps, n), *shapes]]


def fused(kind, x, first, second, bias, *state, **options):
    """The output and then the final states."""
    if kind == "lstm":
        return tf.nest.flatten(lstm(x, first, second, bias, state, **options))
    return list((gru if kind == "gru" else sru)(x, first, second, bias, *state, **options))


def looped(kind, x, first, second, bias, *state):
    outputs = []
    for x_t in tf.unstack(x, axis=1):
        if kind == "lstm":
            i, f, g, o = tf.split(x_t @ first + state[0] @ second + bias, 4, -1)
            c = tf.sigmoid(f) * state[1] + tf.sigmoid(i) * tf.tanh(g)
            h = tf.sigmoid(o) * tf.tanh(c)
            state = (h, c)
        elif kind == "gru":
            a, b = tf.split(x_t @ first + bias[0], 3, -1), tf.split(state[0] @ second + bias[1], 3, -1)
            z, r = tf.sigmoid(a[0] + b[0]), tf.sigmoid(a[1] + b[1])
            h = z * state[0] + (1 - z) * tf.tanh(a[2] + r * b[2])
            state = (h,)
        else:
            u = tf.unstack(tf.reshape(x_t @ first, (len(x_t), UNITS, -1)), axis=-1)
            f = tf.sigmoid(u[1] + second[:UNITS] * state[0] + bias[:UNITS])
            r = tf.sigmoid(u[2] + second[UNITS:] * state[0] + bias[UNITS:])
            state = (f * state[0] + (1 - f) * u[0],)
            h = r * state[0] + (1 - r) * (x_t if len(u) == 3 else u[3])
        outputs.append(h)
    return [tf.stack(outputs, axis=1), *state]


def derivative(function, order):
    """Each order is the gradient, in every argument, of a scalar made from the order below."""
    if order == 0:
        return function
    below = derivative(function, order - 1)

    def gradients(*tensors):
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            value = tf.add_n([tf.reduce_mean(tf.sin(result)) for result in below(*tensors)])
        return tape.gradient(value, list(tensors))

    return gradients


def assert_all_close(actual, expected, tolerance=1e-10):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize("kind", ["sru k=3", "sru k=4"])
def test_sru_passes_compute_gradient_in_every_argument(kind):
    def both_results(*tensors):
        return tf.concat([tf.reshape(result, [-1]) for result in fused(kind, *tensors)], 0)

    analytic, numeric = tf.test.compute_gradient(both_results, arguments(kind, rows=2, steps=3), delta=1e-5)
    assert len(analytic) == 5
    assert_all_close(analytic, numeric, 1e-7)


@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize(
    ("kind", "order"), [("sru k=3", 3), ("sru k=4", 2), ("lstm", 1), ("lstm", 2), ("gru", 2)]
)
def test_nested_tapes_equal_the_loop(kind, order, mode):
    ours = derivative(lambda *tensors: fused(kind, *tensors), order)
    report = anyorder.explain(
        tf.function(ours, autograph=False) if mode == "function" else ours, *arguments(kind)
    )
    assert {(launch.backend, launch.order) for launch in report.launches} == {
        ("cpu", below) for below in range(order + 1)
    }
    assert_all_close(report.result, derivative(lambda *t: looped(kind, *t), order)(*arguments(kind)))


def test_tapes_outside_a_function_with_free_batch_and_time():
    tensors = arguments("gru")
    signature = [tf.TensorSpec([None, None, 2], tf.float64)]
    signature += [tf.TensorSpec.from_tensor(weight) for weight in tensors[1:4]]
    signature += [tf.TensorSpec([None, UNITS], tf.float64)]
    function = tf.function(lambda *t: fused("gru", *t), input_signature=signature)
    output, _ = function.get_concrete_function().structured_outputs
    assert output.shape.as_list() == [None, None, UNITS]
    for sizes in ({}, {"rows": 2, "steps": 7}):
        expected = derivative(lambda *t: looped("gru", *t), 2)(*arguments("gru", **sizes))
        assert_all_close(derivative(function, 2)(*arguments("gru", **sizes)), expected)


def test_a_penalty_step_on_float32_variables():
    x, *weights, _ = arguments("sru k=3", tf.float32)
    weights = [tf.Variable(weight) for weight in weights]

    def penalty_gradients(layer):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                score = tf.reduce_sum(layer()[0][:, -1])
            penalty = tf.reduce_mean(
                (tf.norm(tf.reshape(inner.gradient(score, x), (ROWS, -1)), axis=1) - 1) ** 2
            )
        return outer.gradient(penalty, weights)

    with anyorder.backend("cpu"):
        ours = tf.function(lambda: penalty_gradients(lambda: sru(x, *weights)))()
    expected = penalty_gradients(lambda: looped("sru k=3", x, *weights, tf.zeros((ROWS, UNITS))))
    assert_all_close(ours, expected, 2e-5)


def test_a_cotangent_of_zeros_can_still_be_differentiated_by():
    def tangent(function, x, *others):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                state = function("sru k=3", x, *others)[1]
            cotangent = tf.zeros_like(state)
            outer.watch(cotangent)
            slope = inner.gradient(state, x, cotangent)
        return [outer.gradient(slope, cotangent)]

    tensors = arguments("sru k=3")
    assert_all_close(tf.function(partial(tangent, fused))(*tensors), tangent(looped, *tensors))


def test_a_sparse_gradient_from_gather():
    x, *others = arguments("sru k=3")

    def ours(x, *others):
        return [tf.gather(fused("sru k=3", tf.transpose(x, (1, 0, 2)), *others, time_major=True)[0], [1])]

    def theirs(*tensors):
        return [looped("sru k=3", *tensors)[0][:, 1]]

    assert_all_close(derivative(ours, 1)(x, *others), derivative(theirs, 1)(x, *others))


def test_keras_fits_a_model_as_it_does_with_its_own_layer():
    class FusedGRU(keras.layers.GRU):
        def call(self, sequences, initial_state=None):
            return gru(sequences, *self.weights, initial_state)[1]

    x, fitted = arguments("gru", tf.float32)[0].numpy(), []
    for layer_class in (FusedGRU, keras.layers.GRU):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((None, 2)), layer_class(UNITS)])
        model.compile(keras.optimizers.SGD(0.5), "mse")
        model.fit(x, np.ones((ROWS, UNITS)), epochs=2, verbose=0)
        fitted.append(model.get_weights())
    assert_all_close(*fitted, 1e-5)


def test_forward_mode_and_its_gradient_equal_the_loop():
    def tangents(function, *tensors):
        with tf.autodiff.ForwardAccumulator(tensors[0], tf.ones_like(tensors[0])) as forward:
            results = function("sru k=3", *tensors)
        return forward.jvp(results)

    ours, theirs = (derivative(partial(tangents, function), 1) for function in (fused, looped))
    assert_all_close(ours(*arguments("sru k=3")), theirs(*arguments("sru k=3")))


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize(("op", "layer_class"), [(lstm, keras.layers.LSTM), (gru, keras.layers.GRU)])
@pytest.mark.parametrize("options", [{}, {"use_bias": False, "go_backwards": True}], ids=["plain", "other"])
def test_keras_weights_give_keras_results(op, layer_class, options):
    x, reverse = arguments("gru", tf.float32)[0], "go_backwards" in options
    layer = layer_class(
        UNITS,
        return_sequences=True,
        return_state=True,
        zero_output_for_mask=True,
        bias_initializer="random_normal",
        **options,
    )
    with tf.GradientTape(persistent=True) as tape:
        output, *state = layer(x, mask=tf.constant(MASK))
        expected = [output[:, ::-1] if reverse else output, *state]
        padded = tf.where(MASK[..., None], x, np.nan)
        ours = tf.nest.flatten(op(padded, *layer.weights, mask=MASK, reverse=reverse))
    assert_all_close(ours, expected, 1e-5)
    assert_all_close(tape.gradient(ours, layer.weights), tape.gradient(expected, layer.weights), 1e-5)


@pytest.mark.parametrize("width", [UNITS, 2])
def test_sru_takes_the_weights_of_the_pytorch_layer(width):
    cell = anyorder.nn.SRUCell(width, UNITS, rescale=False, use_tanh=True, highway_bias=-1)
    x = torch.randn(STEPS, ROWS, width)
    weights = [weight.detach().numpy() for weight in (cell.weight, cell.weight_c, cell.bias)]
    expected = [result.detach().numpy() for result in cell(x)]
    assert_all_close(sru(x.numpy(), *weights, use_tanh=True, time_major=True), expected, 1e-6)


@pytest.mark.parametrize("kind", ["sru k=3", "sru k=4"])
def test_sru_needs_only_the_input_and_the_weight(kind):
    x, weight, *others = arguments(kind)
    assert_all_close(sru(x, weight), looped(kind, x, weight, *map(tf.zeros_like, others)))


def test_half_precision_is_computed_in_float32():
    tensors = arguments("sru k=3", tf.float16)
    expected = looped("sru k=3", *[tf.cast(tensor, tf.float64) for tensor in tensors])
    results = fused("sru k=3", *tensors)
    assert {result.dtype for result in results} == {tf.float16}
    assert_all_close(results, expected, 2**-10)


def test_no_steps_pass_the_state_on():
    tensors = arguments("gru", steps=0)
    output, state = fused("gru", *tensors)
    assert output.shape == (ROWS, 0, UNITS)
    assert_all_close([state], tensors[-1:])


@pytest.mark.parametrize(
    ("kind", "position", "value", "message"),
    [
        ("gru", 0, np.zeros((4, 2)), r"x: expected 3 axes.*\(4, 2\)"),
        ("gru", 0, np.zeros((3, 4, 2), int), "x: expected a floating-point dtype, got int64"),
        ("gru", 1, np.zeros((3, 15)), r"kernel: expected shape \(2, 15\), got \(3, 15\)"),
        ("gru", 1, tf.zeros((2, 15)), "kernel: expected x's dtype, float64, got float32"),
        ("gru", 3, np.zeros(15), r"bias: expected shape \(2, 15\), got \(15,\)"),
        ("lstm", 2, np.zeros((5, 15)), r"recurrent_kernel: expected shape \(5, 20\)"),
        ("lstm", 5, np.zeros((2, 5)), r"initial_state\[1\]: expected shape \(3, 5\), got \(2, 5\)"),
        ("sru k=4", 1, np.zeros((2, 15)), r"weight: expected shape \(2, 20\), got \(2, 15\)"),
    ],
)
def test_bad_arguments_are_named(kind, position, value, message):
    tensors = arguments(kind)
    tensors[position] = value
    with pytest.raises((TypeError, ValueError), match=message):
        fused(kind, *tensors)


def test_a_bad_mask_or_state_pair_is_named():
    *tensors, h, _ = arguments("lstm")
    with pytest.raises(ValueError, match=r"mask: expected shape \(3, 4\), got \(4, 3\)"):
        lstm(*tensors, mask=MASK.T)
    with pytest.raises(ValueError, match=r"initial_state: expected a pair \(h, c\)"):
        lstm(*tensors, h)
