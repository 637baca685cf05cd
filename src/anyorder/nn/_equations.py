"""The equations of torch.nn's three cells. Layers and cells both run these."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Tensors = tuple[Tensor, ...]
# (state, inputs, weights as attributes, *settings) -> (new state, outputs)
Step = Callable[..., tuple[Tensors, Tensors]]


def rnn_step(state: Tensors, inputs: Tensors, w: Any, relu: bool) -> tuple[Tensors, Tensors]:
    (h,), (x,) = state, inputs
    total = F.linear(x, w.weight_ih, w.bias_ih) + F.linear(h, w.weight_hh, w.bias_hh)
    h = torch.relu(total) if relu else torch.tanh(total)
    return (h,), (h,)


def gru_step(state: Tensors, inputs: Tensors, w: Any) -> tuple[Tensors, Tensors]:
    (h,), (x,) = state, inputs
    h = gru_update(h, F.linear(x, w.weight_ih, w.bias_ih), F.linear(h, w.weight_hh, w.bias_hh))
    return (h,), (h,)


def gru_update(h: Tensor, from_input: Tensor, from_state: Tensor) -> Tensor:
    x_reset, x_update, x_new = from_input.chunk(3, -1)
    h_reset, h_update, h_new = from_state.chunk(3, -1)
    new = torch.tanh(x_new + torch.sigmoid(x_reset + h_reset) * h_new)
    return new + torch.sigmoid(x_update + h_update) * (h - new)


def lstm_step(state: Tensors, inputs: Tensors, w: Any) -> tuple[Tensors, Tensors]:
    (h, c), (x,) = state, inputs
    gates = F.linear(x, w.weight_ih, w.bias_ih) + F.linear(h, w.weight_hh, w.bias_hh)
    i, f, g, o = gates.chunk(4, -1)
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    h = torch.sigmoid(o) * torch.tanh(c)
    if w.weight_hr is not None:
        h = F.linear(h, w.weight_hr)
    return (h, c), (h,)


# By torch.nn's name for the mode: the step and its settings.
EQUATIONS: dict[str, tuple[Step, tuple[bool, ...]]] = {
    "RNN_TANH": (rnn_step, (False,)),
    "RNN_RELU": (rnn_step, (True,)),
    "GRU": (gru_step, ()),
    "LSTM": (lstm_step, ()),
}
