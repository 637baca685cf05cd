"""The example recurrences as JAX scans. Each takes the PyTorch module, for its sizes, and its weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import scan
from jax.nn import logsumexp, sigmoid, softmax, softplus
from jax.scipy.stats import multivariate_normal

from anyorder.bench._examples import Example
from anyorder.bench._jax_jobs import Weights, jitted_job
from anyorder.bench._processes import Step


def example_step(example: Example, job: str) -> Step:
    model, x = example.build()
    return jitted_job(job, partial(_MODELS[type(model).__name__], model), model, x)


def _linear(w: Weights, name: str, x: Array) -> Array:
    product = x @ w[f"{name}.weight"].T
    return product + w[f"{name}.bias"] if f"{name}.bias" in w else product


def _mamba(model: Any, w: Weights, u: Array) -> Any:
    A, (rank, states, _) = -jnp.exp(w["A_log"]), model.sizes
    dt, B, C = jnp.split(_linear(w, "x_proj", u), [rank, rank + states], -1)

    def step(h: Array, inputs: Any) -> Any:
        u, dt, B, C = inputs
        h = jnp.exp(dt[..., None] * A) * h + (dt * u)[..., None] * B[:, None]
        return h, jnp.einsum("bdn,bn->bd", h, C)

    inputs = u, softplus(_linear(w, "dt_proj", dt)), B, C
    return scan(step, jnp.zeros((u.shape[1], *A.shape)), inputs)[1] + w["D"] * u


def _delta_rule(model: Any, w: Weights, x: Array) -> Any:
    q, k, v = jnp.moveaxis(_linear(w, "qkv", x).reshape(*x.shape[:2], 3, model.heads, -1), 2, 0)
    q, k = [each / jnp.linalg.norm(each, axis=-1, keepdims=True) for each in (q, k)]

    def step(S: Array, inputs: Any) -> Any:
        q, k, v, alpha, beta = inputs
        S = alpha[..., None, None] * S
        error = beta[..., None] * (v - jnp.einsum("bhk,bhkv->bhv", k, S))
        S = S + k[..., :, None] * error[..., None, :]
        return S, jnp.einsum("bhk,bhkv->bhv", q, S)

    gates = jnp.split(sigmoid(_linear(w, "gates", x)), 2, -1)
    return scan(step, jnp.zeros((*k.shape[1:], v.shape[-1])), (q, k, v, *gates))[1]


def _spike(v: Array) -> Array:
    """Not a `custom_jvp`, whose rule a scan drops once it has been differentiated in reverse."""
    smooth = v / (1 + 10 * jnp.abs(v))
    return (v > 0) + (smooth - jax.lax.stop_gradient(smooth))


def _spiking(model: Any, w: Weights, x: Array) -> Any:
    def step(state: Any, drive: Array) -> Any:
        current, voltage, spikes = state
        current = 0.8 * current + drive + _linear(w, "recurrent", spikes)
        voltage = (0.9 * voltage + 0.5 * current) * (1 - jax.lax.stop_gradient(spikes))
        spikes = _spike(voltage - 1)
        return (current, voltage, spikes), spikes

    drive = _linear(w, "feedforward", x)
    return scan(step, (jnp.zeros_like(drive[0]),) * 3, drive)[1]


def _kalman(model: Any, w: Weights, observations: Array) -> Any:
    A, H = w["transition"], w["observation"]
    Q, R = jnp.diag(jnp.exp(w["log_process_noise"])), jnp.diag(jnp.exp(w["log_sensor_noise"]))

    def step(belief: Any, y: Array) -> Any:
        mean, P = belief
        mean, P = mean @ A.T, A @ P @ A.T + Q
        predicted, S = mean @ H.T, H @ P @ H.T + R
        gain = jnp.linalg.solve(S, H @ P).mT
        mean = mean + (gain @ (y - predicted)[..., None])[..., 0]
        P = P - gain @ S @ gain.mT
        return (mean, (P + P.mT) / 2), multivariate_normal.logpdf(y, predicted, S)

    # With one covariance for all rows, JAX would have less to do than the others.
    mean = jnp.zeros((observations.shape[1], len(A)))
    return scan(step, (mean, jnp.tile(jnp.eye(len(A)), (len(mean), 1, 1))), observations)[1]


def _river(model: Any, w: Weights, weather: Array) -> Any:
    melt_rate, capacity, shape, percolation, k_fast, k_slow = sigmoid(w["raw"])
    melt_rate, capacity, shape, k_slow = 6 * melt_rate, 50 + 300 * capacity, 1 + 4 * shape, 0.1 * k_slow

    def step(stores: Any, day: Array) -> Any:
        (snow, soil, fast, slow), (precipitation, temperature, demand) = stores, day
        rain = jnp.where(temperature > 0, precipitation, 0)
        melt = jnp.minimum(snow, melt_rate * jnp.maximum(temperature, 0))
        wetness = jnp.clip(soil / capacity, 1e-6, 1)
        recharge = (rain + melt) * wetness**shape
        seepage = jnp.minimum(fast + recharge, percolation)
        snow, soil = snow + (precipitation - rain) - melt, soil + rain + melt - recharge - demand * wetness
        fast, slow = fast + recharge - seepage, slow + seepage
        return (snow, soil, (1 - k_fast) * fast, (1 - k_slow) * slow), k_fast * fast + k_slow * slow

    empty = jnp.zeros_like(capacity)
    return scan(step, (empty, capacity / 2, empty, empty), weather.mT)[1]


def _biquad(model: Any, w: Weights, audio: Array) -> Any:
    (b0, b1, b2), (a1, a2) = w["b"], w["a"]

    def step(delays: Any, x: Array) -> Any:
        y = b0 * x + delays[0]
        return (b1 * x - a1 * y + delays[1], b2 * x - a2 * y), y

    return scan(step, (jnp.zeros_like(audio[0]),) * 2, audio)[1]


def _conv_gru(model: Any, w: Weights, video: Array) -> Any:
    """With channels last, which is the layout of XLA's CPU convolution."""
    filters = {name: w[f"{name}.weight"].transpose(2, 3, 1, 0) for name in ("gates", "candidate")}

    def convolve(name: str, *images: Array) -> Array:
        image, layout = jnp.concatenate(images, -1), ("NHWC", "HWIO", "NHWC")
        product = jax.lax.conv_general_dilated(image, filters[name], (1, 1), "SAME", dimension_numbers=layout)
        return product + w[f"{name}.bias"]

    def step(h: Array, x: Array) -> Any:
        update, reset = jnp.split(sigmoid(convolve("gates", x, h)), 2, -1)
        h = (1 - update) * h + update * jnp.tanh(convolve("candidate", x, reset * h))
        return h, h

    blank = jnp.zeros((video.shape[1], *video.shape[3:], model.candidate.out_channels))
    return jnp.moveaxis(scan(step, blank, jnp.moveaxis(video, 2, -1))[1], -1, 2)


def _decoder(model: Any, w: Weights, memory: Array) -> Any:
    def step(state: Any, _: None) -> Any:
        h, word = state
        attention = softmax(jnp.einsum("bsd,bd->bs", memory, _linear(w, "query", h)))
        x = jnp.concatenate([w["embedding.weight"][word], jnp.einsum("bs,bsd->bd", attention, memory)], -1)
        x_reset, x_update, x_new = jnp.split(x @ w["cell.weight_ih"].T + w["cell.bias_ih"], 3, -1)
        h_reset, h_update, h_new = jnp.split(h @ w["cell.weight_hh"].T + w["cell.bias_hh"], 3, -1)
        new = jnp.tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
        h = new + sigmoid(x_update + h_update) * (h - new)
        logits = _linear(w, "readout", h)
        return (h, logits.argmax(-1)), logits

    return scan(step, (memory.mean(1), jnp.zeros(len(memory), int)), length=model.steps)[1]


def _lru(model: Any, w: Weights, u: Array) -> Any:
    eigenvalues = jnp.exp(jax.lax.complex(-jnp.exp(w["nu_log"]), jnp.exp(w["theta_log"])))
    gamma = jnp.sqrt(1 - jnp.abs(eigenvalues) ** 2)
    drive = jax.lax.complex(_linear(w, "B_re", u), _linear(w, "B_im", u))

    def step(h: Array, drive: Array) -> Any:
        h = eigenvalues * h + gamma * drive
        return h, h

    h = scan(step, jnp.zeros_like(drive[0]), drive)[1]
    return _linear(w, "C_re", h.real) - _linear(w, "C_im", h.imag)


def _neural_ode(model: Any, w: Weights, start: Array) -> Any:
    def field(y: Array) -> Array:
        return _linear(w, "field.2", jnp.tanh(_linear(w, "field.0", y)))

    def step(y: Array, dt: Array) -> Any:
        k1 = field(y)
        k2 = field(y + dt / 2 * k1)
        k3 = field(y + dt / 2 * k2)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + field(y + dt * k3))
        return y, y

    return scan(step, start, jnp.diff(jnp.linspace(0, 1, model.steps + 1)))[1]


def _crf(model: Any, w: Weights, emissions: Array) -> Any:
    def step(alpha: Array, emission: Array) -> Any:
        return logsumexp(alpha[..., None] + w["transitions"], 1) + emission, None

    return logsumexp(scan(step, w["start"] + emissions[0], emissions[1:])[0] + w["end"], 1)


def _pendulums(model: Any, w: Weights, torques: Array) -> Any:
    def step(state: Any, torque: Array) -> Any:
        angle, speed = state
        speed = speed + model.dt * (torque - 9.81 / w["length"] * jnp.sin(angle) - w["damping"] * speed)
        angle = angle + model.dt * speed
        return (angle, speed), angle

    return scan(step, (jnp.ones_like(torques[0]), jnp.zeros_like(torques[0])), torques)[1]


_MODELS: dict[str, Callable[[Any, Weights, Array], Any]] = {
    "SelectiveScan": _mamba,
    "GatedDeltaRule": _delta_rule,
    "SpikingLayer": _spiking,
    "KalmanFilter": _kalman,
    "BucketModel": _river,
    "Biquad": _biquad,
    "ConvGRU": _conv_gru,
    "GreedyDecoder": _decoder,
    "LRU": _lru,
    "NeuralODE": _neural_ode,
    "CRF": _crf,
    "Pendulums": _pendulums,
}
