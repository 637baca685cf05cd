"""RNNCell, GRUCell and LSTMCell. They inherit their constructors from torch.nn's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anyorder._bridge.capture import exporting_to_onnx
from anyorder._bridge.warm import recall
from anyorder._functional.equations import Repeat, apply_equations, apply_plainly
from anyorder.nn._adapters.autocast import stock_dtype
from anyorder.nn._adapters.opacus import OpacusAware
from anyorder.nn._checks import check_device, check_dtype, check_is_tensor, check_state
from anyorder.nn._equations import Step, Tensors, gru_step, lstm_step, rnn_step
from anyorder.nn._repeats import may_repeat, remember

_MODES: dict[Step, str] = {rnn_step: "RNN", gru_step: "GRU", lstm_step: "LSTM"}


class RNNCell(OpacusAware, nn.RNNCell):
    """`torch.nn.RNNCell` as one fused kernel, at every order of derivative."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if _needs_the_stock_op():
            return super().forward(input, hx)
        if self.nonlinearity not in ("tanh", "relu"):
            raise RuntimeError(f"nonlinearity: expected 'tanh' or 'relu', got {self.nonlinearity!r}")
        state = None if hx is None else (hx,)
        return _advance(self, rnn_step, input, state, ("hx",), (self.nonlinearity == "relu",))[0]


class GRUCell(OpacusAware, nn.GRUCell):
    """`torch.nn.GRUCell` as one fused kernel, at every order of derivative."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if _needs_the_stock_op():
            return super().forward(input, hx)
        return _advance(self, gru_step, input, None if hx is None else (hx,), ("hx",))[0]


class LSTMCell(OpacusAware, nn.LSTMCell):
    """`torch.nn.LSTMCell` as one fused kernel, at every order of derivative."""

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        if _needs_the_stock_op():
            return super().forward(input, hx)
        if hx is not None:
            if not isinstance(hx, (tuple, list)):
                raise TypeError(f"hx: expected a pair (h, c), got {type(hx).__name__}")
            if len(hx) != 2:
                raise RuntimeError(f"hx: expected a pair (h, c), got {len(hx)} members")
        h, c = _advance(self, lstm_step, input, None if hx is None else tuple(hx), ("hx[0]", "hx[1]"))
        return h, c


def _needs_the_stock_op() -> bool:
    """ONNX has no operator for a stock cell, and gets the equations."""
    return torch.jit.is_tracing() and not exporting_to_onnx()  # type: ignore[attr-defined, no-untyped-call]


def _advance(
    cell: RNNCell | GRUCell | LSTMCell,
    step: Step,
    x: Tensor,
    state: Tensors | None,
    names: tuple[str, ...],
    settings: tuple[bool, ...] = (),
) -> Sequence[Tensor]:
    weight_ih, weight_hh, bias_ih, bias_hh = cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh
    key = None
    if may_repeat(cell):
        key = (
            id(cell),
            step,
            settings,
            state is None,
            bias_ih is None,
            bias_hh is None,
            torch.is_grad_enabled(),
        )
        tensors = [*(state or ()), x, weight_ih, weight_hh, bias_ih, bias_hh]
        if bias_ih is None or bias_hh is None:
            tensors = [*tensors[:-2], *[bias for bias in tensors[-2:] if bias is not None]]
        if repeat := recall(key, tensors):
            return repeat(tensors)  # type: ignore[no-any-return]
    # Like torch.nn, this takes the sizes from the weights, which pruning changes.
    input_size, hidden_size = weight_ih.shape[1], weight_hh.shape[1]
    _check_rank("input", x)
    *batch, width = x.shape
    if width != input_size:
        raise RuntimeError(f"input: expected a last axis of input_size, {input_size}, got {width}")
    check_dtype("input", x, weight_ih, RuntimeError)
    check_device("input", x, weight_ih)
    if state is not None:
        for name, member in zip(names, state, strict=True):
            _check_rank(name, member)
            check_state(name, member, (*batch, hidden_size), x, RuntimeError)
    adapted = partial(_adapted, hidden_size, len(names), state is not None, bool(batch))
    if not batch:
        x = x.unsqueeze(0)
        state = None if state is None else tuple([member.unsqueeze(0) for member in state])
    weights = {"weight_ih": weight_ih, "weight_hh": weight_hh, "bias_ih": bias_ih, "bias_hh": bias_hh}
    shapes = ((hidden_size,),) * len(names)
    opacus = cell._active_opacus()
    apply: Callable[..., Tensors] = apply_equations if opacus is None else opacus.apply_equations
    dtype = stock_dtype(x if state is None else state[-1], _MODES[step])
    if exporting_to_onnx() or not (input_size and hidden_size):
        apply = apply_plainly
    repeats: list[Repeat] = []
    if key and apply is apply_equations:
        apply = partial(apply_equations, repeats=repeats)
    state = apply(step, state, (x,), {**weights, "weight_hr": None}, state_shapes=shapes, settings=settings)
    if repeats:
        remember(key, tensors, adapted(repeats[0]))
    if dtype is not None:
        state = tuple([member.to(dtype) for member in state])
    return state if batch else tuple([member.squeeze(0).clone() for member in state])


def _adapted(width: int, members: int, has_state: bool, is_batched: bool, repeat: Repeat) -> Repeat:
    """`repeat` takes a state, and a batch."""

    def from_zero(tensors: Sequence[Any]) -> list[Tensor]:
        return repeat([*[tensors[0].new_zeros(tensors[0].shape[0], width)] * members, *tensors])

    def on_one_row(tensors: Sequence[Any]) -> list[Tensor]:
        count = 1 + members * has_state
        state = on_rows([*[x.unsqueeze(0) for x in tensors[:count]], *tensors[count:]])
        return [member.squeeze(0).clone() for member in state]

    on_rows = repeat if has_state else from_zero
    return on_rows if is_batched else on_one_row


def _check_rank(name: str, tensor: Tensor) -> None:
    check_is_tensor(name, tensor)
    if tensor.dim() not in (1, 2):
        raise ValueError(f"{name}: expected 1-D or 2-D, got {tensor.dim()}-D, of shape {tuple(tensor.shape)}")
