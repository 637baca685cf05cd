"""States and inputs in the forms that people have them in."""

import contextlib
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support.steps import assert_matches_loop, assert_same_derivatives, loop, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyorder
from anyorder import scan as _scan  # Also when the test runs through `fuse`.


def rows_launched(*arguments, **options):
    with anyorder.backend("eager"):
        (launch,) = anyorder.explain(_scan, *arguments, **options).launches
    return int(launch.description.split()[3])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.scan_only
def test_a_dataclass_as_the_state(frozen):
    @dataclasses.dataclass(frozen=frozen)
    class State:
        position: torch.Tensor
        speed: torch.Tensor

    def move(position, speed, x):
        return position + 0.1 * speed, speed - position.sin() + x

    def step(state, x):
        position, speed = move(state.position, state.speed, x)
        if frozen:
            return dataclasses.replace(state, position=position, speed=speed), position
        state.position, state.speed = position, speed
        return state, position

    start, xs = State(randn(3, 2), randn(3, 2)), randn(4, 3, 2)
    pair = start.position, start.speed
    with anyorder.backend("eager"):
        final, ys = anyorder.scan(step, start, xs)
    assert start.position is pair[0]
    expected = loop(lambda state, x: ((new := move(*state, x)), new[0]), pair, xs)
    assert_same_derivatives(((final.position, final.speed), ys), expected, [*pair, xs])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.scan_only
def test_python_numbers_take_the_form_that_the_first_step_gives(steps, reverse):
    def step(state, x):
        h, loss, count = state
        h = (0.5 * h + x).tanh()
        return (h, loss + h.square().sum(1), count + 1), h

    xs = randn(steps, 3, 2)
    with anyorder.backend("eager"):
        (*floats, count), ys = anyorder.scan(step, (0.1, 0, 0), xs, reverse=reverse)
    (*expected, _), expected_ys = loop(step, (0.1, 0, 0), xs, reverse=reverse)
    assert_same_derivatives((floats, ys), (expected, expected_ys), [xs])
    assert (count.item(), count.dtype) == (steps, torch.int64)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(1, 3), (2, 3), (5, 3), (5,)])
def test_numbers_pass_down_a_delay_line(shape, reverse):
    def step(state, x):
        x1, x2, y1, y2 = state
        y = x + 0.5 * x1 - 0.2 * x2 + (0.3 * y1 - 0.1 * y2) * x.sin()
        return (x, x1, y, y1), y

    xs = randn(*shape)
    with anyorder.backend("eager"):
        final, ys = anyorder.scan(step, (0, 0, 0, 0), xs, reverse=reverse)
    expected, expected_ys = loop(step, (0, 0, 0, 0), xs, reverse=reverse)
    assert_same_derivatives((final[::2], ys), (expected[::2], expected_ys), [xs])


@pytest.mark.filterwarnings("ignore::anyorder.FallbackWarning")
@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.scan_only
def test_a_number_that_stays_one_has_a_numbers_operators(is_fused):
    def step(state, x):
        total, count, now, is_first = state
        before = count
        count += 1
        now += 0.25
        total += x / (1 - 0.9999**count) + (now - 1.7e9) * before + is_first * 7
        if not is_fused:
            float(now)
        return (total * 0.5, count, now, False), total + (count % 2 == 0)

    xs, init = randn(6, 3, dtype=torch.float32), (0, 0, 1.7e9, True)

    def on_a_copy(state, x):  # The total becomes a tensor, which a fused step may not change.
        return step((state[0] + 0, *state[1:]), x)

    with anyorder.backend("eager") if is_fused else contextlib.nullcontext():
        (total, count, _, is_first), ys = anyorder.scan(on_a_copy, init, xs)
    (expected, *_), expected_ys = loop(on_a_copy, init, xs)
    torch.testing.assert_close((total, ys), (expected, expected_ys))
    assert (count.item(), is_first.item(), type(count)) == (6, False, torch.Tensor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.scan_only
def test_a_clock_and_step_sizes_that_all_rows_share(dtype):
    def step(state, x):
        (t, h), (dt, push) = state, x
        return (t + dt, h + dt * (t.cos() * push - h)), (t, h)

    init = (randn(dtype=dtype), randn(3, 5, dtype=dtype))
    xs = (randn(3, dtype=dtype), randn(3, 3, 5, dtype=dtype))
    assert_matches_loop(step, init, xs)
    assert rows_launched(step, init, xs) == 3


@pytest.mark.parametrize("batch", [1, 2, 3])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, anyorder.nn.GRU])
def test_a_stock_layer_called_for_one_step_with_layers_before_the_batch(kind, batch):
    layer = kind(4, 5, num_layers=2).double()
    init = (randn(2, batch, 5), randn(2, batch, 5)) if kind is nn.LSTM else randn(2, batch, 5)

    def step(state, x):
        y, state = layer(x[None], state)
        return state, y[0]

    with anyorder.backend("eager"):
        assert_matches_loop(step, init, randn(3, batch, 4), layer.parameters(), backend="eager")


@pytest.mark.scan_only
def test_lengths_and_resets_follow_a_batch_that_is_not_the_first_axis():
    init, xs, reset = randn(2, 3, 4), randn(5, 3, 4), torch.rand(5, 3) < 0.3
    options = {"lengths": [5, 2, 0], "reset": reset}
    with anyorder.backend("eager"):
        final, ys = anyorder.scan(lambda h, x: ((h.flip(0) + x).sin(), h[0]), init, xs, **options)
        expected = anyorder.scan(
            lambda h, x: ((h.flip(1) + x[:, None]).sin(), h[:, 0]), init.transpose(0, 1), xs, **options
        )
    assert_same_derivatives((final.transpose(0, 1), ys), expected, [init, xs])


@pytest.mark.parametrize("shape", [(5, 7), (5, 1, 7)])
def test_inputs_of_several_axes_that_all_rows_share(shape):
    weight = randn(7, 4)

    def step(h, u):
        return (h + u @ weight).tanh(), h

    init, xs = randn(3, 4), randn(*shape)
    assert_matches_loop(step, init, xs, [weight], backend="eager")
    assert rows_launched(step, init, xs) == 3


@pytest.mark.scan_only
def test_batch_first():
    def step(h, x):
        return (h * x[1] + x[0]).tanh(), (h, x[1])

    init, xs, rates = randn(3, 4), randn(3, 5, 4), randn(5)
    with anyorder.backend("eager"):
        final, (ys, same) = anyorder.scan(step, init, (xs, rates), batch_first=True)
    expected, (by_time, _) = loop(step, init, (xs.transpose(0, 1), rates))
    assert ys.is_contiguous()
    assert_same_derivatives((final, ys, same), (expected, by_time.transpose(0, 1), rates), [init, xs, rates])


@pytest.mark.scan_only
def test_batch_first_takes_resets_in_the_same_layout():
    xs, reset = torch.ones(2, 3, 1), torch.tensor([[0, 1, 0], [0, 0, 1]])
    _, ys = anyorder.scan(lambda h, x: (h + x, h + x), torch.zeros(2, 1), xs, batch_first=True, reset=reset)
    assert ys[..., 0].tolist() == [[1, 1, 2], [1, 2, 1]]


def through_views(h):
    h = h * 2
    h[:, :2].mul_(3)
    h[:, 1] += h[:, 3]
    h.T[::2] = 1
    return h


def filling_a_fresh_tensor(h):
    out = torch.empty(h.shape, dtype=h.dtype)
    out[:, :2], out[:, 2:] = h[:, 2:], h[:, :2].sin()
    out += h
    return out


def without_gradient(h):
    h = h * 2
    with torch.no_grad():
        scale = h.abs()
        h.clamp_(-1, 1)
    return h * scale


PER_ROW = {
    "through views": through_views,
    "filling a fresh tensor": filling_a_fresh_tensor,
    "without gradient": without_gradient,
    "heads before the batch": lambda h: (
        h.view(4, 2, 2).transpose(0, 1).reshape(8, 2).softmax(1).view(2, 4, 2)[0].repeat(1, 2)
    ),
    "integer arithmetic": lambda h: h * (((h * 9).long() + 2**40) ** 2 // 7 % 3),
    "narrow integers": lambda h: h * ((h * 50).to(torch.int8) * 5),
    "negative indices": lambda h: h[:, torch.tensor([-1, 0, 1, 2])],
    "computed indices": lambda h: h.gather(1, (h > 0).long()),
    "an embedding": lambda h: (
        h * F.embedding(h.argmax(1), torch.eye(4, dtype=h.dtype).cumsum(0), padding_idx=1)
    ),
    "a pick from each row": lambda h: h * h[torch.arange(4), h.argmax(1) - 2][:, None],
    "a part of each row": lambda h: h.repeat(1, 6).view(4, 2, 3, 4)[torch.arange(4), 1, h.argmax(1) % 3, :],
    "zeros by size": lambda h: torch.cat([torch.zeros(4, 1, dtype=h.dtype) + 1, h[:, 1:]], 1),
}
MIXING = {
    "a batch mean": lambda h: h - h.mean(0),
    "batch norm": lambda h: F.batch_norm(h, None, None, training=True),
    "a transpose": lambda h: h + h.T,
    "a weight on the batch": lambda h: torch.eye(4, dtype=h.dtype).roll(1, 0) @ h,
    "a square": lambda h: h @ h,
    "one row for all": lambda h: h.roll(1, 0) + h[0],
    "pairs of rows": lambda h: h.reshape(2, 8).flip(1).reshape(4, 4),
    "folded rows": lambda h: h.view(8, 2).softmax(0).view(4, 4),
    "a pick from other rows": lambda h: h * h[torch.arange(4).flip(0), h.argmax(1)][:, None],
}


@pytest.mark.parametrize("name", PER_ROW | MIXING)
def test_rows_stay_apart_unless_they_mix_though_every_size_is_equal(name):
    def step(h, x):
        return (PER_ROW | MIXING)[name](h).tanh() + x, h

    init, xs = randn(4, 4), randn(4, 4, 4)
    assert_matches_loop(step, init, xs, backend="eager")
    assert rows_launched(step, init, xs) == (4 if name in PER_ROW else 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_statistics_over_the_batch_as_a_kernel(dtype):
    weight = randn(5, 5, dtype=dtype, scale=0.3)

    def step(state, x):
        h, loss = state
        h = ((h - h.mean(0)) @ weight + x).tanh()
        return (h, loss + F.mse_loss(h, x)), h.std(0)

    init = randn(3, 5, dtype=dtype), randn(dtype=dtype)
    assert_matches_loop(step, init, randn(4, 3, 5, dtype=dtype), [weight])


@pytest.mark.scan_only
def test_rows_that_mix_and_may_have_ended_run_as_a_plain_loop():
    with pytest.warns(anyorder.FallbackWarning, match="mixes batch rows in mean.*leave out lengths"):
        anyorder.scan(lambda h, x: (h.mean(0) + x, h), randn(3, 2), randn(4, 3, 2), lengths=[4, 1, 2])


@pytest.mark.parametrize(
    "pick",
    [
        lambda table, index: table[index],
        lambda table, index: F.embedding(index, table),
        lambda table, index: table.expand(2, -1, -1).gather(1, index[:, None, None]),
        lambda table, index: F.one_hot(index, 3),
        lambda table, index: 6 // (index - 3),
    ],
)
def test_a_bad_index_at_a_late_step_raises_as_in_the_loop_unless_it_is_padding(pick):
    table = torch.randn(3, 4)

    def step(count, _):
        return count + 1, pick(table, count)

    with pytest.raises((IndexError, RuntimeError)) as expected:
        loop(step, torch.tensor([0, 1]), steps=3)
    with anyorder.backend("cpu"):
        with pytest.raises(expected.type) as actual:
            anyorder.scan(step, torch.tensor([0, 1]), steps=3)
        assert anyorder.scan(step, torch.tensor([0, 1]), steps=3, lengths=[3, 2])[0].tolist() == [3, 3]
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize(
    "place",
    [
        lambda t: (slice(None), t),
        lambda t: (..., t - 4, slice(None)),
        lambda t: (slice(None), t, None, t // 2),
    ],
)
@pytest.mark.scan_only
def test_a_cache_written_at_a_clock(place):
    def step(state, x):
        t, cache = state
        cache, blank = cache.clone(), torch.zeros(2, 4, 3, dtype=x.dtype)
        cache[place(t)], blank[place(t)] = x, 2.0
        return (t + 1, cache), (cache * blank).sum(1)

    assert_matches_loop(step, (torch.tensor(0), randn(2, 4, 3)), randn(4, 2, 1), backend="eager")


def test_a_checkpoint_in_a_step_is_fused():
    def step(h, x):
        return checkpoint(torch.sin, h, use_reentrant=False) + x, h

    assert_matches_loop(step, randn(3, 4), randn(2, 3, 4), backend="eager")


def test_a_first_call_under_a_default_device():
    layer, x = anyorder.nn.RNN(2, 23), torch.randn(3, 2, 2)
    with torch.device("cpu"), anyorder.backend("eager"):
        actual = anyorder.scan(lambda h, y: (h + y * torch.ones(23), h), torch.zeros(2, 23), layer(x)[0])[0]
    stock = nn.RNN(2, 23)
    stock.load_state_dict(layer.state_dict())
    torch.testing.assert_close(actual, stock(x)[0].sum(0))
