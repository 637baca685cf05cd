"""`Recurrent` on cells that users might write."""

import pickle
from typing import NamedTuple

import pytest
import torch
from support.layer_loops import BATCH, HIDDEN, INPUT, STEPS, perturbed, random_state
from support.nesting import assert_close, assert_same_derivatives, fused, leaves, randn
from torch.nn.utils.rnn import pack_padded_sequence

import anyorder
from anyorder import nn

LENGTHS = [2, 5, 1]
RESET = torch.tensor([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 0], [0, 1, 0]])


class Plain(torch.nn.Module):
    """Takes no None for its state."""

    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.linear = torch.nn.Linear(input_size + hidden_size, hidden_size)

    def forward(self, x, h):
        return self.linear(torch.cat((x, h), -1)).tanh()


class Pair(Plain):
    def forward(self, x, state):
        h, c = state
        c = c + super().forward(x, h)
        return c.sin(), c


class Learned(Plain):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.h0 = torch.nn.Parameter(torch.zeros(hidden_size))

    def forward(self, x, h):
        return super().forward(x, self.h0.expand(x.shape[0], -1) if h is None else h)


class Declared(Learned):
    def initial_state(self, batch):
        return self.h0.expand(batch, -1)


class Shifted(NamedTuple):
    h: torch.Tensor
    previous: torch.Tensor


class Differences(Plain):
    """Remembers its input, so its state's shape depends on the layer."""

    def forward(self, x, state=None):
        if state is None:
            state = Shifted(x.new_zeros(x.shape[0], self.linear.out_features), torch.zeros_like(x))
        return Shifted(super().forward(x - state.previous, state.h), x)


class Counter(torch.nn.Module):
    """Its state counts the steps at which it was updated."""

    def __init__(self, input_size, hidden_size):
        super().__init__()

    def forward(self, x, h):
        return h + x


def make(cell, *arguments, **options):
    return nn.Recurrent(cell, INPUT, HIDDEN, *arguments, **options, dtype=torch.float64)


def unroll(cell, x, state):
    outputs = []
    for x_t in x:
        state = cell(x_t, state)
        outputs.append(leaves(state)[0])
    return torch.stack(outputs), state


@pytest.mark.parametrize(("library", "kind"), [(torch.nn, "LSTM"), (nn, "GRU")])
def test_a_stock_cell_makes_the_stock_layer(library, kind):
    options = {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.3}
    ours = make(getattr(library, kind + "Cell"), **options)
    stock = getattr(torch.nn, kind)(INPUT, HIDDEN, **options, dtype=torch.float64)
    torch.nn.utils.vector_to_parameters(
        torch.nn.utils.parameters_to_vector(ours.parameters()), stock.parameters()
    )
    x, state = randn(BATCH, STEPS, INPUT), random_state(stock)

    def run(layer):
        torch.manual_seed(1)
        return layer(x, state)

    assert_same_derivatives(
        lambda: run(ours),
        [x, state, *ours.parameters()],
        lambda: run(stock),
        [x, state, *stock.parameters()],
        1,
    )
    packed = pack_padded_sequence(x, LENGTHS, batch_first=True, enforce_sorted=False)
    for input in (packed, x[0]):
        assert_close(ours.eval()(input), stock.eval()(input))


def test_lengths_and_resets_mean_what_they_do_on_the_layers():
    ours, layer = (
        make(torch.nn.GRUCell, bidirectional=True),
        nn.GRU(INPUT, HIDDEN, bidirectional=True).double(),
    )
    torch.nn.utils.vector_to_parameters(
        torch.nn.utils.parameters_to_vector(ours.parameters()), layer.parameters()
    )
    x, state, fresh = randn(STEPS, BATCH, INPUT), random_state(layer), random_state(layer)
    x.data[2:, 0] = torch.nan
    keywords = {"lengths": [2, 5, 0], "reset": RESET, "reset_state": fresh}
    assert_same_derivatives(
        lambda: ours(x, state, **keywords),
        [x, state, fresh, *ours.parameters()],
        lambda: layer(x, state, **keywords),
        [x, state, fresh, *layer.parameters()],
    )


@pytest.mark.parametrize("cell", [Plain, Pair, Learned, Declared, Differences])
def test_each_row_starts_from_the_cells_own_initial_state(cell):
    layer, x = perturbed(make(cell, bidirectional=True)), randn(STEPS, BATCH, INPUT)
    zeros = x.new_zeros(1, HIDDEN)
    start = {Plain: zeros, Pair: (zeros, zeros)}.get(cell)

    def row_by_row():
        rows = []
        for row, length in enumerate(LENGTHS):
            own = x[:length, row, None]
            both = (
                unroll(layer.cells[0], own, start)[0],
                unroll(layer.cells[1], own.flip(0), start)[0].flip(0),
            )
            rows.append(torch.cat(both, -1)[:, 0])
        return torch.nn.utils.rnn.pad_sequence(rows)

    assert_same_derivatives(
        lambda: layer(x, lengths=LENGTHS)[0], [x, *layer.parameters()], row_by_row, order=1
    )


@pytest.mark.parametrize("cell", [Learned, Declared])
def test_a_reset_returns_to_zero_whatever_the_initial_state(cell):
    layer, x = perturbed(make(cell)), randn(STEPS, BATCH, INPUT)
    reset = torch.arange(STEPS)[:, None].expand(STEPS, BATCH) == 2
    pieces = (
        unroll(layer.cells[0], x[:2], None)[0],
        unroll(layer.cells[0], x[2:], x.new_zeros(BATCH, HIDDEN))[0],
    )
    assert_close(layer(x, reset=reset)[0], torch.cat(pieces))


@pytest.mark.parametrize("batch", [(BATCH,), ()])
def test_a_state_whose_shape_depends_on_the_layer(batch):
    layer, x = pickle.loads(pickle.dumps(make(Differences, 2))), randn(STEPS, *batch, INPUT)
    first, state = layer(x[:2])
    assert isinstance(state, Shifted)
    assert state.h.shape == (2, *batch, HIDDEN)
    assert [own.shape for own in state.previous] == [(*batch, INPUT), (*batch, HIDDEN)]
    rest, state = layer(x[2:], state)
    assert_close((torch.cat((first, rest)), state), layer(x))


def test_a_cell_whose_state_cannot_be_guessed_needs_one():
    class Triple(Plain):
        def forward(self, x, state):
            h, a, b = state
            return super().forward(x, h + b), h, a

    layer, x = make(Triple), randn(STEPS, BATCH, INPUT)
    with pytest.raises(ValueError, match=r"hx.*initial_state"):
        layer(x)
    state = tuple(randn(1, BATCH, HIDDEN) for _ in range(3))
    assert_close(fused(layer, x, state)[0], unroll(layer.cells[0], x, [member[0] for member in state])[0])


def test_a_cell_that_cannot_be_fused_is_still_right():
    class Normalised(Plain):
        def __init__(self, input_size, hidden_size):
            super().__init__(input_size, hidden_size)
            self.norm = torch.nn.BatchNorm1d(hidden_size)

        def forward(self, x, h):
            return self.norm(super().forward(x, h))

    layer, x = make(Normalised), randn(STEPS, BATCH, INPUT)
    norm = layer.cells[0].norm
    assert norm.training
    assert norm.num_batches_tracked == 0
    with pytest.warns(anyorder.FallbackWarning):
        y, _ = layer(x)
    assert_close(y, unroll(layer.cells[0], x, x.new_zeros(BATCH, HIDDEN))[0])


def test_zoneout_keeps_units_at_its_rate_and_mixes_them_in_eval_mode():
    layer, x = nn.Recurrent(Counter, 16, 16, zoneout=0.25), torch.ones(50, 8, 16)
    updated = fused(layer, x)[0].diff(dim=0)
    assert updated.unique().tolist() == [0, 1]
    assert updated.mean().item() == pytest.approx(0.75, abs=0.02)
    for axis in range(3):
        assert updated.std(axis).mean() > 0.3
    assert_close(layer.eval()(x)[0], 0.75 * x.cumsum(0))


@pytest.mark.parametrize("reverse", [False, True])
def test_every_order_uses_each_steps_own_zoneout_mask(reverse):
    layer = make(Plain, zoneout=0.4, bidirectional=reverse)
    x, h0 = randn(STEPS, BATCH, INPUT), randn(1 + reverse, BATCH, HIDDEN)

    def run():
        torch.manual_seed(1)
        y = layer(x, h0)[0][..., -HIDDEN:]
        return y.flip(0) if reverse else y

    def with_the_same_masks():
        h, outputs = h0[-1], []
        kept = run().diff(dim=0, prepend=h[None]) == 0
        assert not torch.equal(kept[0], kept[1])
        for x_t, keep in zip(x.flip(0) if reverse else x, kept, strict=True):
            h = torch.where(keep, h, layer.cells[-1](x_t, h))
            outputs.append(h)
        return torch.stack(outputs)

    assert_same_derivatives(
        run, [x, h0, *layer.cells[-1].parameters()], with_the_same_masks, order=3 - reverse
    )


def test_zoneout_rates_for_each_member():
    layer, x = make(Pair, zoneout=(0, 1)), randn(STEPS, BATCH, INPUT)
    state = randn(1, BATCH, HIDDEN), randn(1, BATCH, HIDDEN)
    h, c = layer(x, state)[1]
    assert torch.equal(c, state[1])
    assert (h != state[0]).all()
    with pytest.raises(ValueError, match=r"zoneout.*each of 1"):
        make(Plain, zoneout=(0.1, 0.2))(x)


def test_recurrent_dropout_has_one_mask_for_each_sequence():
    layer = nn.Recurrent(Counter, 16, 16, recurrent_dropout=0.5)
    x, h0 = torch.zeros(4, 8, 16), torch.ones(1, 8, 16)
    y, _ = fused(layer, x, h0)
    assert y[0].unique().tolist() == [0, 2]
    assert not torch.equal(y[0, 0], y[0, 1])
    assert_close(y, y[0] ** torch.arange(1, 5)[:, None, None])
    assert not torch.equal(layer(x, h0)[0], y)
    assert_close(layer.eval()(x, h0)[0], h0.expand_as(y))


@pytest.mark.parametrize("training", [True, False])
def test_counters_and_masks_in_the_state_keep_their_dtypes(training):
    class Counting(Plain):
        def initial_state(self, batch):
            return torch.zeros(batch, HIDDEN), torch.zeros(batch).long(), torch.ones(batch, 1).bool()

        def forward(self, x, state):
            h, count, is_even = state
            return torch.where(is_even, super().forward(x, h), h), count + 1, ~is_even

    layer, x = make(Counting, zoneout=(0.5, 0, 0)).train(training), randn(STEPS, BATCH, INPUT)
    with anyorder.backend("eager"):
        _, (_, count, is_even) = layer(x, layer(x, lengths=LENGTHS)[1])
    assert (count.dtype, is_even.dtype) == (torch.int64, torch.bool)
    assert count.tolist() == [[length + STEPS for length in LENGTHS]]
    assert torch.equal(is_even[..., 0], count % 2 == 0)


def test_a_mistake_in_a_cell_is_shown():
    class Misspelt(Plain):
        def forward(self, x, h):
            return self.liner(x)

    with pytest.raises(ValueError, match=r"With zeros: AttributeError.*'liner'"):
        make(Misspelt)(randn(STEPS, BATCH, INPUT))


def test_a_built_cell_or_a_whole_layer_is_refused():
    with pytest.raises(TypeError, match=r"make_cell.*instance of GRUCell"):
        make(torch.nn.GRUCell(INPUT, HIDDEN))
    with pytest.raises(TypeError, match=r"cell returned.*axis 0.*\(1, 19\)"):
        make(torch.nn.GRU)
    with pytest.raises(TypeError, match=r"cell returned.*flat tuple.*a tuple of 2"):
        make(torch.nn.LSTM)


def test_bad_arguments():
    x, h = randn(STEPS, BATCH, INPUT), randn(1, BATCH, HIDDEN)
    with pytest.raises(RuntimeError, match=r"hx.*tuple of 2.*Tensor"):
        make(Pair)(x, h)
    with pytest.raises(RuntimeError, match=r"hx\[1\].*\(1, 3, 19\).*\(3, 19\)"):
        make(Pair)(x, (h, h[0]))
    with pytest.raises(ValueError, match=r"input.*float64.*float32"):
        make(Plain)(x.float())
    with pytest.raises(TypeError, match=r"lengths.*integers.*\[1, None, 2\]"):
        make(Plain)(x, lengths=[1, None, 2])
    with pytest.raises(TypeError, match=r"make_cell.*Module.*int"):
        make(max)
    with pytest.raises(ValueError, match=r"recurrent_dropout.*2"):
        make(Plain, recurrent_dropout=2)


class StartsFrom(torch.nn.Module):
    def __init__(self, start, input_size, hidden_size):
        super().__init__()
        self.start, self.hidden_size = start, hidden_size
        self.register_buffer("buffer", torch.zeros(hidden_size))
        self.register_buffer("count", torch.zeros(hidden_size, dtype=torch.long))
        self.tensor, self.number, self.unset = torch.zeros(hidden_size), 0.0, None

    def forward(self, x, h):
        return x + (x.new_zeros(x.shape[0], self.hidden_size) + self.start(self) if h is None else h)


LATER_STARTS = {
    "buffer": (lambda cell: cell.buffer, lambda cell: cell.buffer.fill_(4)),
    "integers": (lambda cell: cell.count, lambda cell: cell.count.fill_(4)),
    "tensor": (lambda cell: cell.tensor, lambda cell: cell.tensor.fill_(4)),
    "number": (lambda cell: cell.number, lambda cell: setattr(cell, "number", 4.0)),
    "unset": (lambda cell: cell.unset or 0, lambda cell: setattr(cell, "unset", 4.0)),
    "mode": (lambda cell: 4.0 * cell.training, lambda cell: cell.train()),
}


@pytest.mark.parametrize("source", LATER_STARTS)
def test_a_start_that_is_zero_only_until_after_construction(source):
    start, change = LATER_STARTS[source]
    layer = nn.Recurrent(lambda *sizes: StartsFrom(start, *sizes), 2, 2)
    change(layer.cells[0])
    assert layer(torch.ones(2, 1, 2))[0].flatten().tolist() == [5, 5, 6, 6]


@pytest.mark.parametrize("lengths", [None, [3, 0, 1]])
def test_a_cell_that_makes_its_own_zeros_is_evaluated_once_a_step(lengths):
    layer, calls = nn.Recurrent(lambda *sizes: StartsFrom(lambda cell: 0, *sizes), 1, 1), []
    layer.cells[0].register_forward_hook(lambda *args: calls.append(args[2].sum().item()))
    with pytest.warns(anyorder.FallbackWarning):
        output, final = layer(torch.ones(3, 3, 1), lengths=lengths)
    steps = torch.tensor(lengths or [3] * 3)
    assert len(calls) == 3
    assert final.flatten().tolist() == steps.tolist()
    assert output[..., 0].T.tolist() == [[t + 1 if t < n else 0 for t in range(3)] for n in steps]
