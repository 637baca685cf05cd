"""Checks each op's arguments, and lays its weights out as the built-in cell's equations have them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from anyorder.nn._equations import Step, gru_step, lstm_step
from anyorder.nn._sru.equations import PARTS, Form, sru_step
from anyorder.tensorflow._op import Tensor, run_equations


def sru(
    x: Tensor,
    weight: Tensor,
    weight_c: Tensor | None = None,
    bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    *,
    use_tanh: bool = False,
    mask: Tensor | None = None,
    reverse: bool = False,
    time_major: bool = False,
) -> tuple[Tensor, Tensor]:
    """One SRU layer, with the weights of `anyorder.nn.SRUCell(n, d, rescale=False)`. Returns `(output, c)`.

    Args:
        x: (B, T, n). The output is (B, T, d).
        weight: (n, k · d), with the k parts of each channel side by side. k is 3 where n = d, and the skip
            term is then x itself. Otherwise k is 4.
        weight_c: (2 d,), the state's weights in the forget gate and then in the highway gate.
        bias: (2 d,), in the same order.
        initial_state: (B, d). This and the two above are zero by default.
        use_tanh: Whether the state passes through tanh on its way to the output.

    The other arguments are those of `lstm`.
    """
    batch = _Batch(x, mask, reverse, time_major)
    weight = batch.checked("weight", weight, (batch.width, None))
    columns = weight.shape[1]
    # 3 n columns could also be four parts of a narrower layer. Only the other arguments can say so.
    vectors = [vector for vector in (bias, weight_c) if vector is not None]
    if vectors:
        units = batch.checked("weight_c" if bias is None else "bias", vectors[0], (None,)).shape[0] // 2
    elif initial_state is not None:
        units = batch.checked("initial_state", initial_state, (batch.rows, None)).shape[1]
    else:
        units = batch.width if columns == 3 * batch.width else columns // 4
    count = 3 if units == batch.width else 4
    _check_shape("weight", weight, (batch.width, count * units))
    parts = tf.unstack(tf.reshape(weight, (batch.width, units, count)), axis=-1)
    weights = {
        **dict.fromkeys(("skip", "weight_proj", "scale_x", "input_mask", "gate_mask")),
        **dict(zip(PARTS, parts, strict=False)),
        "weight_c": batch.checked_or_zeros("weight_c", weight_c, (2 * units,)),
        "bias": batch.checked_or_zeros("bias", bias, (2 * units,)),
    }
    form = Form(direction=0, directions=1, use_tanh=bool(use_tanh), skips_input=count == 3)
    output, (c,) = batch.run(sru_step, {"initial_state": initial_state}, units, weights, (form,))
    return output, c


def lstm(
    x: Tensor,
    kernel: Tensor,
    recurrent_kernel: Tensor,
    bias: Tensor | None = None,
    initial_state: Sequence[Tensor] | None = None,
    *,
    mask: Tensor | None = None,
    reverse: bool = False,
    time_major: bool = False,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """One LSTM layer, with the weights of `keras.layers.LSTM(d)`. Returns `(output, (h, c))`.

    Args:
        x: (B, T, n). The output is (B, T, d).
        kernel: (n, 4 d), in blocks for the input gate, forget gate, candidate and output gate.
        recurrent_kernel: (d, 4 d).
        bias: (4 d,), or None for no bias.
        initial_state: `(h, c)`, each (B, d), and zero by default.
        mask: (B, T), false at padding. Such a step is never read, keeps the state and outputs zeros.
        reverse: Whether time runs backwards. Each output stays at its input's position.
        time_major: Whether `x`, `mask` and the output have time as their first axis.
    """
    batch = _Batch(x, mask, reverse, time_major)
    units, kernel, recurrent_kernel = _checked_kernels(batch, kernel, recurrent_kernel, gates=4)
    if initial_state is None:
        initial_state = (None, None)
    elif not isinstance(initial_state, (tuple, list)) or len(initial_state) != 2:
        is_sequence = isinstance(initial_state, (tuple, list))
        found = f"{len(initial_state)} members" if is_sequence else type(initial_state).__name__
        raise ValueError(f"initial_state: expected a pair (h, c), got {found}")
    weights = {
        "weight_ih": tf.transpose(kernel),
        "weight_hh": tf.transpose(recurrent_kernel),
        "bias_ih": None if bias is None else batch.checked("bias", bias, (4 * units,)),
        "bias_hh": None,
        "weight_hr": None,
    }
    state = {f"initial_state[{position}]": member for position, member in enumerate(initial_state)}
    output, (h, c) = batch.run(lstm_step, state, units, weights)
    return output, (h, c)


def gru(
    x: Tensor,
    kernel: Tensor,
    recurrent_kernel: Tensor,
    bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    reverse: bool = False,
    time_major: bool = False,
) -> tuple[Tensor, Tensor]:
    """One GRU layer, with the weights of `keras.layers.GRU(d, reset_after=True)`. Returns `(output, h)`.

    Args:
        x: (B, T, n). The output is (B, T, d).
        kernel: (n, 3 d), in blocks for the update gate, reset gate and candidate.
        recurrent_kernel: (d, 3 d).
        bias: (2, 3 d), the input's and then the state's, or None for no bias.
        initial_state: (B, d), and zero by default.

    The other arguments are those of `lstm`.
    """
    batch = _Batch(x, mask, reverse, time_major)
    units, kernel, recurrent_kernel = _checked_kernels(batch, kernel, recurrent_kernel, gates=3)

    def reset_gate_first(blocks: Tensor) -> Tensor:
        update, reset, candidate = tf.split(blocks, 3, axis=-1)
        return tf.concat([reset, update, candidate], axis=-1)

    biases = [None, None]
    if bias is not None:
        biases = tf.unstack(reset_gate_first(batch.checked("bias", bias, (2, 3 * units))))
    weights = {
        "weight_ih": tf.transpose(reset_gate_first(kernel)),
        "weight_hh": tf.transpose(reset_gate_first(recurrent_kernel)),
        "bias_ih": biases[0],
        "bias_hh": biases[1],
    }
    output, (h,) = batch.run(gru_step, {"initial_state": initial_state}, units, weights)
    return output, h


class _Batch:
    """An op's input in time-major form. Half precision is computed in float32, and rounded at the end."""

    def __init__(self, x: Tensor, mask: Tensor | None, reverse: bool, time_major: bool) -> None:
        x = tf.convert_to_tensor(x)
        if not x.dtype.is_floating:
            raise TypeError(f"x: expected a floating-point dtype, got {x.dtype.name}")
        if x.shape.rank != 3 or x.shape[2] is None:
            raise ValueError(f"x: expected 3 axes, the last of a known size, got shape {x.shape}")
        self._dtype, self._reverse, self._time_major = x.dtype, bool(reverse), time_major
        self._wide = tf.float64 if x.dtype == tf.float64 else tf.float32
        self._x, self._live = self._swap(tf.cast(x, self._wide)), None
        _, self.rows, self.width = self._x.shape
        if mask is not None:
            mask = tf.convert_to_tensor(mask)
            _check_shape("mask", mask, tuple(x.shape[:2]))
            self._live = self._swap(tf.cast(mask, tf.bool))

    def checked(self, name: str, value: Any, shape: tuple[int | None, ...]) -> Tensor:
        tensor = tf.convert_to_tensor(value, dtype_hint=self._dtype)
        if tensor.dtype != self._dtype:
            raise TypeError(f"{name}: expected x's dtype, {self._dtype.name}, got {tensor.dtype.name}")
        _check_shape(name, tensor, shape)
        return tf.cast(tensor, self._wide)

    def checked_or_zeros(self, name: str, value: Any, shape: tuple[int, ...]) -> Tensor:
        return tf.zeros(shape, self._wide) if value is None else self.checked(name, value, shape)

    def run(
        self,
        step: Step,
        initial: Mapping[str, Tensor | None],
        units: int,
        weights: Mapping[str, Tensor | None],
        settings: tuple[Hashable, ...] = (),
    ) -> tuple[Tensor, list[Tensor]]:
        zeros = tf.zeros((tf.shape(self._x)[1], units), self._wide)
        state = [
            zeros if value is None else self.checked(name, value, (self.rows, units))
            for name, value in initial.items()
        ]
        final, output = run_equations(step, state, self._x, weights, settings, self._live, self._reverse)
        return tf.cast(self._swap(output), self._dtype), [tf.cast(member, self._dtype) for member in final]

    def _swap(self, tensor: Tensor) -> Tensor:
        return tensor if self._time_major else tf.transpose(tensor, (1, 0, 2)[: tensor.shape.rank])


def _checked_kernels(
    batch: _Batch, kernel: Tensor, recurrent_kernel: Tensor, gates: int
) -> tuple[int, Tensor, Tensor]:
    """The number of units, and the two kernels."""
    recurrent_kernel = batch.checked("recurrent_kernel", recurrent_kernel, (None, None))
    units = recurrent_kernel.shape[0]
    _check_shape("recurrent_kernel", recurrent_kernel, (units, gates * units))
    return units, batch.checked("kernel", kernel, (batch.width, gates * units)), recurrent_kernel


def _check_shape(name: str, tensor: Tensor, shape: tuple[int | None, ...]) -> None:
    """None is any size."""
    if tensor.shape.rank is None or not tensor.shape.is_compatible_with(shape):
        raise ValueError(f"{name}: expected shape {shape}, got {tensor.shape}")
