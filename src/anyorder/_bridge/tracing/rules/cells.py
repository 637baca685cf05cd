"""The ops behind torch.nn's own cells and layers."""

from collections.abc import Callable
from typing import Any

from anyorder._bridge.tracing.rules.activations import relu
from anyorder._bridge.tracing.rules.arithmetic import add, applying
from anyorder._bridge.tracing.rules.broadcasting import pointwise, sharing_batch
from anyorder._bridge.tracing.rules.creation import dropout
from anyorder._bridge.tracing.rules.movement import chunk, stack, transpose, unbind
from anyorder._bridge.tracing.rules.products import linear
from anyorder._bridge.tracing.symbols import Symbol, Unfusable
from anyorder._bridge.tracing.table import RULES, rule
from anyorder._ir.graph import Value
from anyorder._ir.ops import Op

_tanh, _sigmoid = applying(Op.TANH), applying(Op.SIGMOID)


def _products(
    x: Symbol, h: Symbol, w_ih: Symbol, w_hh: Symbol, b_ih: Symbol | None = None, b_hh: Symbol | None = None
) -> tuple[Symbol, Symbol]:
    if x.shape[:-1] != h.shape[:-1]:
        raise Unfusable("gives a cell an input and a state of different batch sizes")
    x, h = sharing_batch(x, h)
    return linear(x, w_ih, b_ih), linear(h, w_hh, b_hh)


def _elman_cell(activation: Callable[[Symbol], Symbol]) -> Callable[..., Symbol]:
    return lambda *arguments: activation(add(*_products(*arguments)))


rule("rnn_relu_cell")(_elman_cell(relu))
rule("rnn_tanh_cell")(_elman_cell(lambda total: pointwise(_tanh, total)))


@rule("gru_cell")
def gru_cell(x: Symbol, h: Symbol, *weights: Symbol) -> Symbol:
    def update(h: Value, x_r: Value, x_z: Value, x_n: Value, h_r: Value, h_z: Value, h_n: Value) -> Value:
        new = _tanh(x_n + _sigmoid(x_r + h_r) * h_n)
        return new + _sigmoid(x_z + h_z) * (h - new)

    from_input, from_state = _products(x, h, *weights)
    return pointwise(update, h, *chunk(from_input, 3, -1), *chunk(from_state, 3, -1))


@rule("lstm_cell")
def lstm_cell(x: Symbol, state: tuple[Symbol, Symbol], *weights: Symbol) -> tuple[Symbol, Symbol]:
    h, c = state
    i, f, g, o = chunk(add(*_products(x, h, *weights)), 4, -1)
    if c.shape != i.shape:
        raise Unfusable("gives a cell a state of the wrong shape")
    c = pointwise(lambda c, i, f, g: _sigmoid(f) * c + _sigmoid(i) * _tanh(g), c, i, f, g)
    return pointwise(lambda c, o: _sigmoid(o) * _tanh(c), c, o), c


def _layer(cell: Callable[..., Any]) -> Callable[..., tuple[Symbol, ...]]:
    """Decoders call a layer on one step at a time. Its steps are unrolled into the body."""

    def restate(
        x: Symbol,
        state: Symbol | tuple[Symbol, Symbol],
        weights: tuple[Symbol, ...],
        has_biases: bool,
        layers: int,
        rate: float,
        training: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Symbol, ...]:
        count, is_pair = 4 if has_biases else 2, isinstance(state, tuple)
        if bidirectional or len(weights) != count * layers:
            raise Unfusable("calls a layer of torch.nn's that has two directions or a projection")
        x = transpose(x, 0, 1) if batch_first else x
        x, *members = sharing_batch(x, *(state if isinstance(state, tuple) else (state,)))
        sequence, finals = list(unbind(x)), []
        for layer, own in enumerate(zip(*map(unbind, members), strict=True)):
            for t, below in enumerate(sequence):
                below = dropout(below, rate, training and layer > 0)
                new = cell(below, own if is_pair else own[0], *weights[layer * count : (layer + 1) * count])
                own = new if is_pair else (new,)
                sequence[t] = own[0]
            finals.append(own)
        return stack(sequence, int(batch_first)), *map(stack, zip(*finals, strict=True))

    return restate


for _name in ("rnn_tanh", "rnn_relu", "gru", "lstm"):
    rule(_name, static=lambda number: True)(_layer(RULES[f"{_name}_cell"].restate))
