"""The SRU's penalty step in TensorFlow, with our op or with `tf.scan`."""

from typing import Any

import tensorflow as tf

from anyorder.bench._problems import Problem
from anyorder.bench._processes import Step
from anyorder.tensorflow import sru


def penalty_step(problem: Problem, ours: bool) -> Step:
    weights = {
        name.rpartition(".")[2]: tf.Variable(weight.detach().numpy())
        for name, weight in problem.layer().named_parameters()
    }

    def gradients(x: Any) -> Any:
        with tf.GradientTape() as outer:
            with tf.GradientTape(watch_accessed_variables=False) as inner:
                inner.watch(x)
                y = sru(x, **weights, time_major=True)[0] if ours else _scanned_sru(x, **weights)
                loss = tf.reduce_sum(tf.square(y))
            norms = tf.sqrt(tf.reduce_sum(tf.square(inner.gradient(loss, x)), (0, 2)))
            penalty = tf.reduce_mean(tf.square(norms - 1))
        return outer.gradient(penalty, weights)

    compiled, x = tf.function(gradients), tf.constant(problem.input().numpy())
    return lambda: {name: gradient.numpy() for name, gradient in compiled(x).items()}


def _scanned_sru(x: Any, weight: Any, weight_c: Any, bias: Any) -> Any:
    """Only the state's own recurrence is in the loop. All else is done for the whole sequence at once."""
    units = bias.shape[0] // 2
    u = [x @ part for part in tf.unstack(tf.reshape(weight, (x.shape[-1], units, -1)), axis=-1)]
    (forget_weight, highway_weight), (forget_bias, highway_bias) = tf.split(weight_c, 2), tf.split(bias, 2)

    def step(c: Any, inputs: Any) -> Any:
        candidate, forget = inputs
        return candidate + tf.sigmoid(forget + forget_weight * c) * (c - candidate)

    zero = tf.zeros((x.shape[1], units))
    c = tf.scan(step, (u[0], u[1] + forget_bias), zero)
    highway = tf.sigmoid(u[2] + highway_weight * tf.concat([zero[None], c[:-1]], 0) + highway_bias)
    skip = x if len(u) == 3 else u[3]
    return skip + highway * (c - skip)
