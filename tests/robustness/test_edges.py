"""Empty, tiny, long and huge inputs; NaN and infinity; tensors changed in place."""

import math

import pytest
import torch
from support.layer_loops import twins
from support.nesting import assert_same_derivatives, fused
from support.steps import assert_matches_loop, derivatives, loop, randn

import anyorder

KINDS = ["RNN", "GRU", "LSTM"]
DTYPES = [torch.float32, torch.float64]


def gated_step(weight):
    def step(h, x):
        h = torch.lerp(h, torch.tanh(h @ weight + x), x.sigmoid())
        return h, h

    return step


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0), (0, 0)])
def test_no_steps_or_no_rows(steps, batch):
    weight, init, xs = randn(5, 5), randn(batch, 5), randn(steps, batch, 5)
    final, ys = anyorder.scan(gated_step(weight), init, xs)
    assert torch.equal(final, init) and final is not init and ys.shape == xs.shape
    loss = final.square().sum() / 2 + ys.sum()
    of_init, of_weight = torch.autograd.grad(loss, [init, weight], create_graph=True, materialize_grads=True)
    assert torch.equal(of_init, init) and not of_weight.any()
    assert torch.autograd.grad(of_init.sum(), init)[0].eq(1).all()
    _, tangent = torch.func.jvp(lambda h: anyorder.scan(gated_step(weight), h, xs)[0], (init,), (2 * init,))
    assert torch.equal(tangent, 2 * init)


@pytest.mark.parametrize("kind", [*KINDS, "SRU"])
def test_a_layer_with_no_rows(kind):
    layer, x = getattr(anyorder.nn, kind)(5, 5), torch.ones(4, 0, 5, requires_grad=True)
    y, _ = layer(x)
    y.sum().backward()
    assert y.shape == x.grad.shape == x.shape
    assert not any(weight.grad.any() for weight in layer.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_one_step_of_one_row_of_width_one(kind):
    (ours, theirs), x = twins(kind, 1), randn(1, 1, 1)
    assert_same_derivatives(
        lambda: ours(x), [x, *ours.parameters()], lambda: theirs(x), [x, *theirs.parameters()]
    )


@pytest.mark.parametrize("lengths", [[0, 4, 0], [0, 0, 0]])
def test_empty_rows_keep_their_state_and_give_the_weights_nothing(lengths):
    weight, init, xs = randn(5, 5), randn(3, 5), randn(4, 3, 5)
    is_full = torch.tensor(lengths)[:, None] > 0
    final, ys = loop(gated_step(weight), init, xs)
    padded = xs + torch.where(is_full, 0, math.nan)
    actual = fused(anyorder.scan, gated_step(weight), init, padded, lengths=lengths)
    expected = final.where(is_full, init), ys.where(is_full, 0)
    torch.testing.assert_close(*(derivatives(each, [weight, init, xs], 2) for each in (actual, expected)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_hundred_thousand_steps(dtype):
    """h = a h + x has a closed form, so no loop need run. Totals over so many steps must not drift."""
    steps, rate = 100_000, torch.tensor([0.5, 0.9, -0.7], dtype=dtype, requires_grad=True)
    matrix = torch.eye(3, dtype=dtype, requires_grad=True)

    def orders(total):
        first = torch.autograd.grad(total, [rate, matrix], create_graph=True)
        return total, first, torch.autograd.grad(first[0].sum(), [rate, matrix])

    def step(h, x):
        return (rate * h + x @ matrix,) * 2

    xs, a = torch.full((steps, 2, 3), 0.1, dtype=dtype), rate.double()
    actual = fused(lambda: orders(anyorder.scan(step, torch.zeros_like(xs[0]), xs)[1].double().sum()))
    expected = orders((xs[0].double() @ matrix.double() * (steps / (1 - a) - a / (1 - a) ** 2)).sum())
    torch.testing.assert_close(actual, expected, atol=0, rtol=1e-4 if dtype is torch.float32 else 1e-10)


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e30), (torch.float64, 1e300)])
def test_huge_inputs_saturate_the_gates(kind, dtype, size):
    (ours, theirs), x = twins(kind, 5, dtype), randn(4, 3, 5, dtype=dtype, scale=size)
    actual = fused(lambda: derivatives(ours(x), [x, *ours.parameters()], 1))
    torch.testing.assert_close(actual, derivatives(theirs(x), [x, *theirs.parameters()], 1))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_and_infinity_stay_in_their_row_and_appear_where_pytorchs_do(bad, dtype):
    weight, init, xs = (
        randn(5, 5, dtype=dtype, scale=0.4),
        randn(7, 5, dtype=dtype),
        randn(4, 7, 5, dtype=dtype),
    )

    def step(h, x):
        h = 0.5 * h + (h @ weight).tanh() * x.sigmoid() + x.relu()
        return h, (x.softmax(1), x.amax(1), x.clamp(-1, 1), x.exp(), x.sin(), h)

    def levels():
        return fused(lambda: derivatives(anyorder.scan(step, init, xs), [xs, init], 1))

    (clean_final, *clean_ys), (clean_of_xs, _) = levels()
    xs.data[1, 2, 4] = bad
    assert_matches_loop(step, init, xs, [weight], order=1)
    (final, *ys), (of_xs, _) = levels()
    others = torch.arange(7) != 2
    assert not of_xs[:, 2].isfinite().all()
    assert torch.equal(final[others], clean_final[others])
    for dirty, clean in zip([*ys, of_xs], [*clean_ys, clean_of_xs], strict=True):
        assert torch.equal(dirty[:, others], clean[:, others])


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("kind", [*KINDS, "SRU"])
def test_a_weight_changed_in_place_before_the_backward_raises(kind, order):
    layer, x = getattr(anyorder.nn, kind)(5, 5), torch.ones(4, 3, 5, requires_grad=True)
    result, _ = layer(x)
    if order == 2:
        (result,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
    with torch.no_grad():
        next(layer.parameters()).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_closed_over_weight_changed_in_place_before_the_backward_raises():
    weight = randn(5, 5)
    _, ys = anyorder.scan(gated_step(weight), randn(3, 5), randn(4, 3, 5))
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ys.sum().backward()
