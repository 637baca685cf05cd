"""Five more layers. Each is an ordinary PyTorch cell under `Recurrent`, as a user's own would be."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyorder._functional.options import with_plain_options
from anyorder.nn._checks import check_sizes
from anyorder.nn._driver import Device
from anyorder.nn._equations import Tensors, gru_update
from anyorder.nn._recurrent import Recurrent


class _Cell(nn.Module):
    """Has the input's map, and starts every member of its state at zero."""

    def __init__(
        self, input_size: int, hidden_size: int, gates: int, members: int = 1, bias: bool = True
    ) -> None:
        super().__init__()
        self.hidden_size, self.members = hidden_size, members
        self.from_input = nn.Linear(input_size, gates * hidden_size, bias)

    def initial_state(self, batch: int) -> Tensor | Tensors:
        like = next(self.parameters(), None)  # Quantisation may have left none, and then works in float32.
        shape = (batch, self.hidden_size)
        zeros = torch.zeros(shape, dtype=torch.float32) if like is None else like.new_zeros(shape)
        return zeros if self.members == 1 else (zeros,) * self.members


class LayerNormLSTMCell(_Cell):
    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size, gates=4, members=2, bias=False)
        self.from_state = nn.Linear(hidden_size, 4 * hidden_size, bias=False)
        self.input_norm = nn.LayerNorm(4 * hidden_size)
        self.state_norm = nn.LayerNorm(4 * hidden_size)
        self.cell_norm = nn.LayerNorm(hidden_size)

    def forward(self, x: Tensor, state: Tensors) -> Tensors:
        h, c = state
        i, f, g, o = (self.input_norm(self.from_input(x)) + self.state_norm(self.from_state(h))).chunk(4, -1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(self.cell_norm(c)), c


class LayerNormGRUCell(_Cell):
    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size, gates=3, bias=False)
        self.from_state = nn.Linear(hidden_size, 3 * hidden_size, bias=False)
        self.input_norm = nn.LayerNorm(3 * hidden_size)
        self.state_norm = nn.LayerNorm(3 * hidden_size)

    def forward(self, x: Tensor, h: Tensor, recurrent_mask: Tensor | None = None) -> Tensor:
        # The mask must spare the share of h that is carried on, which it would scale up again at every step.
        seen = h if recurrent_mask is None else h * recurrent_mask
        return gru_update(h, self.input_norm(self.from_input(x)), self.state_norm(self.from_state(seen)))


class IndRNNCell(_Cell):
    def __init__(self, input_size: int, hidden_size: int, nonlinearity: str) -> None:
        super().__init__(input_size, hidden_size, gates=1)
        if nonlinearity not in ("relu", "tanh"):
            raise ValueError(f"nonlinearity: expected 'relu' or 'tanh', got {nonlinearity!r}")
        self.nonlinearity = nonlinearity
        self.recurrent_weight = nn.Parameter(torch.empty(hidden_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.recurrent_weight)  # Below 1, so that no unit grows.

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        total = self.from_input(x) + self.recurrent_weight * h
        return torch.relu(total) if self.nonlinearity == "relu" else torch.tanh(total)


class sLSTMCell(_Cell):
    def __init__(self, input_size: int, hidden_size: int, num_heads: int) -> None:
        super().__init__(input_size, hidden_size, gates=4, members=4)
        check_sizes(num_heads=num_heads)
        if hidden_size % num_heads:
            raise ValueError(f"hidden_size: expected a multiple of num_heads, {num_heads}, got {hidden_size}")
        width = hidden_size // num_heads
        self.recurrent_weight = nn.Parameter(torch.empty(num_heads, width, 4 * width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.recurrent_weight.shape[1])
        nn.init.uniform_(self.recurrent_weight, -bound, bound)

    def forward(self, x: Tensor, state: Tensors) -> Tensors:
        weight = self.recurrent_weight
        heads = (weight.shape[0], -1)
        h, c, n, m = [member.unflatten(-1, heads) for member in state]
        gates = self.from_input(x).unflatten(-1, heads) + torch.einsum("bhi,hio->bho", h, weight)
        i, f, z, o = gates.chunk(4, -1)
        # c and n are stored divided by exp(m), so no exponential overflows. An empty unit keeps nothing.
        kept = torch.where(n == 0, -math.inf, F.logsigmoid(f) + m)
        m = torch.maximum(kept, i)
        keep, write = torch.exp(kept - m), torch.exp(i - m)
        c, n = keep * c + write * torch.tanh(z), keep * n + write
        return tuple([member.flatten(1) for member in (torch.sigmoid(o) * c / n, c, n, m)])


class MinGRUCell(_Cell):
    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size, gates=2)

    def forward(self, x: Tensor, h: Tensor, recurrent_mask: Tensor | None = None) -> Tensor:
        update, new = torch.chunk(self.from_input(x), 2, -1)
        if recurrent_mask is not None:  # No weight reads h, so the mask goes on what is written to it.
            new = new * recurrent_mask
        return h + torch.sigmoid(update) * (new - h)  # Under autocast, lerp would refuse the mixed dtypes.


class LayerNormLSTM(Recurrent):
    """The LSTM of Ba et al. (2016), which normalises both products and the cell state. The state is (h, c).

    `options` are those of `Recurrent`.
    """

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, *, device: Device = None, **options: Any
    ) -> None:
        super().__init__(LayerNormLSTMCell, input_size, hidden_size, num_layers, device=device, **options)


class LayerNormGRU(Recurrent):
    """torch.nn's GRU with each of its two products normalised. `options` are those of `Recurrent`."""

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, *, device: Device = None, **options: Any
    ) -> None:
        super().__init__(LayerNormGRUCell, input_size, hidden_size, num_layers, device=device, **options)


class IndRNN(Recurrent):
    """The independently recurrent network of Li et al. (2018): h = relu(W x + b + u h), with u a vector.

    `nonlinearity` is "relu" or "tanh". `options` are those of `Recurrent`.
    """

    @with_plain_options
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        nonlinearity: str = "relu",
        device: Device = None,
        **options: Any,
    ) -> None:
        make_cell = partial(IndRNNCell, nonlinearity=nonlinearity)
        super().__init__(make_cell, input_size, hidden_size, num_layers, device=device, **options)


class sLSTM(Recurrent):
    """The scalar LSTM of Beck et al. (2024), with an exponential input gate. The state is (h, c, n, m).

    Units feed back only within each of `num_heads` heads. `options` are those of `Recurrent`.
    """

    @with_plain_options
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        num_heads: int = 1,
        device: Device = None,
        **options: Any,
    ) -> None:
        super().__init__(
            partial(sLSTMCell, num_heads=num_heads),
            input_size,
            hidden_size,
            num_layers,
            device=device,
            **options,
        )


class MinGRU(Recurrent):
    """The minimal GRU of Feng et al. (2024), whose gate and candidate see only the input.

    `options` are those of `Recurrent`.
    """

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, *, device: Device = None, **options: Any
    ) -> None:
        super().__init__(MinGRUCell, input_size, hidden_size, num_layers, device=device, **options)
