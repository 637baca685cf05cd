"""The layers and jobs as jitted JAX scans, with the input product outside the loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid
from torch import Tensor, nn

from anyorder.bench._problems import Problem
from anyorder.bench._processes import Step

Weights = dict[str, Array]
Layer = Callable[[Weights, Array], Array]


def jax_step(problem: Problem) -> Step:
    return jitted_job(problem.job, _LAYERS[problem.cell], problem.layer(), problem.input())


def jitted_job(job: str, layer: Layer, module: nn.Module, x: Tensor) -> Step:
    """`layer` gets the module's weights."""
    weights = {name: weight.detach().numpy() for name, weight in module.named_parameters()}
    arguments = jax.device_put((weights, x.numpy()), jax.devices("cpu")[0])
    compiled = jax.jit(partial(_JOBS[job], layer))
    return lambda: jax.block_until_ready(compiled(*arguments))


def _scan(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, inputs: Any) -> Any:
    return jax.lax.scan(step, state, inputs)[1]


def _sru(w: Weights, x: Array) -> Array:
    v_forget, v_reset = w["rnn_lst.0.weight_c"].reshape(2, -1)
    b_forget, b_reset = w["rnn_lst.0.bias"].reshape(2, -1)
    # The package interleaves its three or four matrices. Taking them apart first keeps each gate contiguous.
    matrices = w["rnn_lst.0.weight"].reshape(x.shape[-1], len(v_forget), -1).transpose(2, 0, 1)
    candidate, forget, reset, *skip = (x @ matrix for matrix in matrices)

    def step(c: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        candidate, forget = inputs
        c_next = candidate + sigmoid(forget + v_forget * c) * (c - candidate)
        return c_next, (c, c_next)

    # The reset gate feeds no state, and is quicker outside the loop.
    before, after = _scan(step, jnp.zeros_like(candidate[0]), (candidate, forget + b_forget))
    highway = skip[0] if skip else x
    return highway + sigmoid(reset + v_reset * before + b_reset) * (after - highway)


def _dense_parts(w: Weights, x: Array) -> tuple[Array, Array, Array]:
    """The input product with its bias, the recurrent matrix, and a zero state."""
    recurrent = w["weight_hh_l0"].T
    return x @ w["weight_ih_l0"].T + w["bias_ih_l0"], recurrent, jnp.zeros((x.shape[1], len(recurrent)))


def _rnn(w: Weights, x: Array) -> Array:
    inputs, recurrent, zero = _dense_parts(w, x)

    def step(h: Array, u: Array) -> tuple[Array, Array]:
        h = jnp.tanh(u + h @ recurrent)
        return h, h

    return _scan(step, zero, inputs + w["bias_hh_l0"])


def _gru(w: Weights, x: Array) -> Array:
    inputs, recurrent, zero = _dense_parts(w, x)

    def step(h: Array, u: Array) -> tuple[Array, Array]:
        x_reset, x_update, x_new = jnp.split(u, 3, axis=-1)
        h_reset, h_update, h_new = jnp.split(h @ recurrent + w["bias_hh_l0"], 3, axis=-1)
        new = jnp.tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
        h = new + sigmoid(x_update + h_update) * (h - new)
        return h, h

    return _scan(step, zero, inputs)


def _lstm_gates(
    gates: Array, c: Array, squash: Callable[[Array], Array]
) -> tuple[tuple[Array, Array], Array]:
    i, f, g, o = jnp.split(gates, 4, axis=-1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * squash(c)
    return (h, c), h


def _lstm(w: Weights, x: Array) -> Array:
    inputs, recurrent, zero = _dense_parts(w, x)
    return _scan(
        lambda state, u: _lstm_gates(u + state[0] @ recurrent, state[1], jnp.tanh),
        (zero, zero),
        inputs + w["bias_hh_l0"],
    )


def _layer_norm_lstm(w: Weights, x: Array) -> Array:
    def norm(name: str, values: Array) -> Array:
        centred = values - values.mean(-1, keepdims=True)
        scaled = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)
        return scaled * w[f"cells.0.{name}.weight"] + w[f"cells.0.{name}.bias"]

    recurrent = w["cells.0.from_state.weight"].T
    zero = jnp.zeros((x.shape[1], len(recurrent)))

    def step(state: tuple[Array, Array], u: Array) -> tuple[tuple[Array, Array], Array]:
        h, c = state
        return _lstm_gates(u + norm("state_norm", h @ recurrent), c, lambda c: jnp.tanh(norm("cell_norm", c)))

    return _scan(step, (zero, zero), norm("input_norm", x @ w["cells.0.from_input.weight"].T))


def _loss(layer: Layer, w: Weights, x: Array) -> Array:
    return jnp.square(layer(w, x)).sum()


def _train(layer: Layer, w: Weights, x: Array) -> Weights:
    for_weights, for_input = jax.grad(partial(_loss, layer), argnums=(0, 1))(w, x)
    return {**for_weights, "input": for_input}


def _penalty(layer: Layer, w: Weights, x: Array) -> Any:
    def penalty(w: Weights) -> Array:
        slope = jax.grad(partial(_loss, layer, w))(x)
        return jnp.square(jnp.sqrt(jnp.square(slope).sum((0, 2))) - 1).mean()

    return jax.grad(penalty)(w)


def _derivative(order: int, direction: Weights | None, layer: Layer, w: Weights, x: Array) -> Any:
    """Forward mode over one reverse pass, which is JAX's quickest way."""
    if order == 1:
        return jax.grad(partial(_loss, layer))(w, x)
    direction = direction or w
    return jax.jvp(lambda w: _derivative(order - 1, direction, layer, w, x), (w,), (direction,))[1]


def _per_sample(layer: Layer, w: Weights, x: Array) -> Any:
    return jax.vmap(jax.grad(partial(_loss, layer)), in_axes=(None, 1))(w, x[:, :, None])


_LAYERS: dict[str, Layer] = {
    "SRU": _sru,
    "RNN": _rnn,
    "GRU": _gru,
    "LSTM": _lstm,
    "LayerNormLSTM": _layer_norm_lstm,
}
_JOBS: dict[str, Callable[[Layer, Weights, Array], Weights]] = {
    "infer": lambda layer, w, x: {"output": layer(w, x)},
    "train": _train,
    "penalty": _penalty,
    "hvp": partial(_derivative, 2, None),
    "third": partial(_derivative, 3, None),
    "per-sample": _per_sample,
}
