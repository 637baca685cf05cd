"""`anyorder.scan` on steps that it fuses."""

import gc
import itertools
import threading
import weakref
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from support.steps import assert_matches_loop, assert_same_derivatives, loop, randn
from torch import nn

import anyorder
from anyorder._bridge.choice import choose

DTYPES = [torch.float32, torch.float64]


def elman(dtype=torch.float64):
    weight, bias = randn(19, 19, dtype=dtype, scale=0.2), randn(19, dtype=dtype)

    def step(h, x):
        h = torch.tanh(x / x.norm(dim=-1, keepdim=True) + h @ weight + bias)
        return h, h

    return step, [weight, bias]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_layer_norm_lstm_made_of_modules(dtype):
    parts = nn.ModuleList([nn.Linear(5 + 19, 4 * 19), nn.LayerNorm(4 * 19), nn.RMSNorm(19), nn.Dropout(0.0)])
    linear, norm, cell_norm, dropout = parts.to(dtype)

    def step(state, x):
        h, c = state
        i, f, g, o = norm(linear(torch.cat([x, h], 1))).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * dropout(g.tanh())
        h = o.sigmoid() * cell_norm(c).tanh()
        return (h, c), h

    init = (randn(3, 19, dtype=dtype), randn(3, 19, dtype=dtype))
    assert_matches_loop(step, init, randn(4, 3, 5, dtype=dtype), parts.parameters())


@pytest.mark.parametrize("library", [nn, anyorder.nn], ids=["torch", "ours"])
@pytest.mark.parametrize("name", ["RNNCell", "GRUCell", "LSTMCell"])
@pytest.mark.parametrize("batch", [(3,), ()], ids=["batched", "unbatched"])
def test_cells_join_the_step(library, name, batch):
    cell = getattr(library, name)(5, 7, dtype=torch.float64)
    init = (randn(*batch, 7), randn(*batch, 7)) if name == "LSTMCell" else randn(*batch, 7)

    def step(state, x):
        return cell(x, state), cell(x)

    with anyorder.backend("eager"):
        options = {"backend": "eager", "batched": bool(batch)}
        assert_matches_loop(step, init, randn(3, *batch, 5), cell.parameters(), **options)


def test_a_layer_and_a_scan_inside_a_step_unroll_into_it():
    layer = anyorder.nn.GRU(4, 4, dtype=torch.float64)

    def step(h, x):
        h = layer(x[None], h[None])[1][0]
        return anyorder.scan(lambda inner, _: (inner.sin() + x, None), h, steps=2)[0], h

    with anyorder.backend("eager"):
        assert_matches_loop(step, randn(3, 4), randn(3, 3, 4), layer.parameters(), backend="eager")


@pytest.mark.parametrize("batch", [1, 5, 6])
def test_an_attention_decoder_that_feeds_itself(batch):
    encoded, keys, weight = randn(batch, 5, 6), randn(batch, 5, 6), randn(6, 12, scale=0.3)
    padding = torch.arange(5) >= torch.randint(1, 6, (batch, 1))

    def step(h, _):
        scores = torch.bmm(keys, h.unsqueeze(2)).squeeze(2).masked_fill(padding, -torch.inf)
        context = (scores.softmax(-1).unsqueeze(1) @ encoded).squeeze(1)
        return torch.tanh(F.linear(torch.cat([h, context], -1), weight)), context

    backend = "cpu" if batch > 1 else "eager"
    assert_matches_loop(step, randn(batch, 6), None, [encoded, keys, weight], steps=4, backend=backend)


class State(NamedTuple):
    h: torch.Tensor
    extras: dict


def test_nested_carries_inputs_and_outputs():
    def step(state, x):
        assert isinstance(state.h, torch.Tensor)
        h = torch.where(x["keep"][:, None], state.h, x["pair"][0] * x["pair"][1])
        seen, count = state.extras["seen"] | x["keep"], state.extras["count"] + 1
        outputs = {"h": [h, None], "count": count, "odd": x["token"] == 1}
        return State(h, {"count": count, "seen": seen}), outputs

    init = State(randn(3, 4), {"seen": torch.zeros(3, dtype=torch.bool), "count": torch.arange(3)})
    xs = {
        "pair": [randn(5, 3, 4), randn(5, 3, 1)],
        "keep": torch.rand(5, 3) < 0.5,
        "token": torch.randint(3, (5, 3)),
    }
    with anyorder.backend("cpu"):
        actual = anyorder.scan(step, init, xs)
    torch.testing.assert_close(actual, loop(step, init, xs))
    assert isinstance(actual[0], State)


def test_y_may_be_none_or_an_input_or_closed_over():
    row, shared, xs = randn(3, 4), randn(4), randn(2, 3, 4)
    assert anyorder.scan(lambda h, x: (h + x, None), randn(3, 4), xs)[1] is None
    assert_matches_loop(lambda h, x: (row, (h, x, row, shared)), randn(3, 4), xs, [row, shared])


@pytest.mark.parametrize("reverse", [False, True])
def test_one_row_with_a_scalar_carry(reverse):
    rate = randn()
    step = lambda y, x: (y + 0.1 * torch.sin(rate * y) + x, y)  # noqa: E731
    assert_matches_loop(step, randn(), randn(6), [rate], batched=False, reverse=reverse, order=3)


def pieces_apart(step, init, xs, lengths, reset, restart, reverse):
    """Each row alone, cut before each of its marked steps."""
    finals, rows = [], []
    for row, length in enumerate(lengths):
        edges = [0, *[t for t in range(1, length) if reset[t, row]], length]
        spans = list(itertools.pairwise(edges)) if length else []
        h, pieces = init[row], []
        for position, (start, stop) in enumerate(spans[::-1] if reverse else spans):
            h = restart[row] if position or (reset[0, row] and not reverse) else h
            h, ys = loop(step, h, xs[start:stop, row], reverse=reverse)
            pieces.append(ys)
        padding = torch.zeros(len(xs) - length, *h.shape, dtype=h.dtype)
        finals.append(h)
        rows.append(torch.cat([*(pieces[::-1] if reverse else pieces), padding]))
    return torch.stack(finals), torch.stack(rows, 1)


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("own_state", [False, True])
def test_lengths_and_resets_equal_the_pieces_apart(fused, reverse, own_state):
    inner, weights = elman()
    step = inner if fused else lambda h, x: inner(h + 0 * h.sum().item(), x)
    lengths, init, restart, xs = [2, 5, 0, 4], randn(4, 19), randn(4, 19), randn(6, 4, 19)
    reset = torch.tensor([[0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 1], [0, 1, 0, 1], [0, 0, 0, 1], [1, 0, 0, 0]])
    padded = xs.masked_fill(torch.arange(6)[:, None, None] >= torch.tensor(lengths)[:, None], torch.nan)
    options = {"lengths": lengths, "reset": reset, "reset_state": restart if own_state else None}
    with anyorder.backend("cpu") if fused else pytest.warns(anyorder.FallbackWarning):
        actual = anyorder.scan(step, init, padded, reverse=reverse, **options)
    expected = pieces_apart(step, init, xs, lengths, reset, restart * own_state, reverse)
    assert_same_derivatives(actual, expected, [init, xs, restart, *weights])


def test_lengths_and_resets_of_one_row():
    step, weights = elman()
    init, xs, reset = randn(19), randn(5, 19), torch.tensor([0, 0, 1.0, 0, 1])
    with anyorder.backend("eager"):
        actual = anyorder.scan(step, init, xs, batched=False, lengths=4, reset=reset, reset_state=init)
    final, ys = pieces_apart(step, init[None], xs[:, None], [4], reset[:, None], init[None], False)
    assert_same_derivatives(actual, (final[0], ys[:, 0]), [init, xs, *weights])


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (3, 0), (0, 0)])
def test_no_steps_or_no_rows(steps, batch):
    init = randn(batch, 19)
    final, ys = anyorder.scan(elman()[0], init, randn(steps, batch, 19), lengths=[0] * batch)
    assert torch.equal(final, init)
    assert ys.shape == (steps, batch, 19)


def test_changes_to_what_a_step_closes_over_are_seen():
    options, module = {"rate": 0.5, "activation": torch.tanh}, nn.Linear(4, 4, dtype=torch.float64)

    def step(h, x):
        return options["activation"](module(h)) * options["rate"] + x, h

    def check():
        assert_matches_loop(step, randn(3, 4), randn(2, 3, 4), module.parameters(), backend="eager", order=1)

    check()
    for change in ({"rate": 0.25}, {"activation": torch.sin}):
        options.update(change)
        check()
    module.weight.data.mul_(2)
    check()
    module = nn.Linear(4, 4, bias=False, dtype=torch.float64)
    check()


def test_new_numbers_steps_and_batches_compile_nothing():
    weight, compiled = randn(8, 8), []
    for number, (steps, batch) in enumerate([(2, 3), (5, 8), (1, 2), (3, 1), (4, 4)]):
        rate = 0.1 + number / 7

        def step(h, x, rate=rate, count=number + 2):
            mixed = (h.view(len(h), 2, -1).softmax(-1).flatten(1) @ weight).clamp(max=rate)
            return mixed * rate + x.abs() ** (1 + rate) / count, F.dropout(h, rate) * 0

        assert_matches_loop(step, randn(batch, 8), randn(steps, batch, 8), order=0)
        compiled.append(choose.cache_info().misses)
    assert len(set(compiled)) == 1


def test_every_order_sees_the_same_dropout_masks():
    init, xs = randn(3, 19), randn(4, 3, 19)

    def step(h, x):
        mask = F.dropout(torch.ones_like(h), 0.3)
        return torch.tanh(h * mask + x), mask

    with anyorder.backend("cpu"):
        final, masks = anyorder.scan(step, init, xs)
    expected, _ = loop(lambda h, pair: (torch.tanh(h * pair[1] + pair[0]), None), init, (xs, masks.detach()))
    assert_same_derivatives(final, expected, [init, xs])


def test_weights_computed_in_the_step():
    raw, mask = randn(5, 5), torch.rand(5, 5) < 0.5
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(5, 5, dtype=torch.float64))
    step = lambda h, x: (normed(h @ (raw * mask).T + x).tanh(), h)  # noqa: E731
    assert_matches_loop(
        step, randn(3, 5), randn(3, 3, 5), [raw, *normed.parameters()], backend="eager", order=1
    )


def test_a_mask_that_the_first_step_draws_and_keeps():
    class Cell(nn.Module):
        mask = None

        def forward(self, h, x):
            if self.mask is None:
                self.mask = torch.rand(3, 4)
            return h * self.mask + x, h

    assert_matches_loop(Cell(), randn(3, 4), randn(3, 3, 4), backend="eager")


def test_under_torch_func():
    init, xs, weights = torch.randn(3, 4).double(), torch.randn(2, 3, 4).double(), randn(5, 4, 4).detach()

    def loss(run):
        return lambda w: run(lambda h, x: (torch.tanh(h @ (w * 0.5).T + x), h), init, xs)[0].square().sum()

    with anyorder.backend("eager"):
        for transform in (
            torch.func.grad,
            torch.func.hessian,
            lambda f: torch.func.jacfwd(torch.func.jacfwd(f)),
        ):
            actual, expected = [
                torch.func.vmap(transform(loss(run)))(weights) for run in (anyorder.scan, loop)
            ]
            torch.testing.assert_close(actual, expected)


def test_draws_under_vmap_obey_randomness():
    def noise(init):
        return anyorder.scan(lambda h, _: (h, torch.randn_like(h)), init, steps=3)[1]

    inits = torch.zeros(2, 3, 4)
    assert torch.equal(*torch.func.vmap(noise, randomness="same")(inits))
    assert not torch.equal(*torch.func.vmap(noise, randomness="different")(inits))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.func.vmap(noise)(inits)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    step, _ = elman()
    with mode():
        assert_matches_loop(step, randn(3, 19), randn(2, 3, 19), order=0)


def test_autocast_mixes_dtypes_on_the_fused_path():
    cell, init, xs = nn.GRUCell(5, 7), torch.randn(3, 7), torch.randn(3, 3, 5).bfloat16()
    with torch.autocast("cpu"), anyorder.backend("eager"):
        final, _ = anyorder.scan(lambda h, x: (cell(x, h), None), init, xs)
    torch.testing.assert_close(final, loop(lambda h, x: (cell(x, h), None), init, xs.float())[0])


def test_half_precision_keeps_its_dtype_and_sums_in_float32():
    ones = torch.ones(1000, 2, 3, dtype=torch.bfloat16)
    with anyorder.backend("cpu"):
        final, ys = anyorder.scan(lambda h, x: ((h.float() + x).to(h.dtype), h), ones[0] * 0, ones)
    assert final.dtype is ys.dtype is torch.bfloat16
    assert final.eq(1000).all()


def test_results_may_be_changed_in_place():
    step, weights = elman()
    init, xs = randn(3, 19), randn(2, 3, 19)
    results = [part.relu_() for part in anyorder.scan(step, init, xs)]
    assert_same_derivatives(results, [part.relu() for part in loop(step, init, xs)], [init, xs, *weights])


def test_a_call_leaves_no_cycle_and_keeps_no_tensor():
    step, (weight, _) = elman()
    gc.disable()
    try:
        anyorder.scan(step, randn(3, 19), randn(2, 3, 19))
        alive = weakref.ref(weight)
        del step, weight
        assert alive() is None
    finally:
        gc.enable()


def test_another_thread_s_draws_are_not_taken_for_the_step_s():
    problem, is_done = (randn(3, 4), randn(2, 3, 4)), threading.Event()

    def draw():
        while not is_done.wait(1e-4):
            torch.rand(1)

    drawing = threading.Thread(target=draw)
    drawing.start()
    try:
        for _ in range(20):
            assert_matches_loop(lambda h, x: (h + x, h), *problem, order=0)
    finally:
        is_done.set()
        drawing.join()


def test_threads_trace_at_once():
    step, _ = elman()
    problems, results = [(randn(3, 19), randn(2, 3, 19)) for _ in range(4)], {}

    def work(index):
        for _ in range(20):
            torch.rand(1)
            with anyorder.backend("cpu"):
                result = anyorder.scan(step, *problems[index])
        results[index] = result

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close([results[i] for i in range(4)], [loop(step, *problem) for problem in problems])
