"""The entry that built-in layers use: equations traced once, with the weights as arguments."""

import pytest
import torch
from support.steps import assert_same_derivatives, loop, randn

import anyorder
from anyorder._functional.equations import apply_equations, run_equations, trace_equations


def leaky(state, x, w, rate):
    total = x[0] + state[0] @ w.weight.T
    h = torch.lerp(state[0], (total if w.bias is None else total + w.bias).tanh(), rate)
    return (h,), (h * getattr(w, "mask", 1),)


def run(state, xs, weight, **options):
    weights = {"weight": weight, "bias": None}
    with anyorder.backend("eager"):
        return run_equations(leaky, state, (xs,), weights, state_shapes=[(4,)], settings=(0.5,), **options)


def plain(weight, mask=1):
    def step(h, x):
        h = (h + torch.tanh(x + h @ weight.T)) / 2
        return h, h * mask

    return step


def test_equations_are_traced_once_for_all_steps_and_batches():
    trace_equations.cache_clear()
    for steps, batch in [(3, 4), (1, 1), (5, 2)]:
        xs, weight, mask = randn(steps, batch, 4), randn(4, 4), randn(batch, 4)
        expected = loop(plain(weight, mask), torch.zeros_like(xs[0]), xs)
        assert_same_derivatives(run(None, xs, weight, rows={"mask": mask}), expected, [xs, weight, mask])
    assert trace_equations.cache_info().misses == 1


@pytest.mark.parametrize("reverse", [False, True])
def test_a_reset_reaches_across_a_hole_and_one_inside_it_is_ignored(reverse):
    init, restart, xs, weight = randn(1, 4), randn(1, 4), randn(5, 1, 4), randn(4, 4)
    live, reset = torch.tensor([[3], [0], [1], [0], [1]]), torch.tensor([[0.0], [0], [-2], [1], [0]])
    actual, _ = run((init,), xs, weight, reverse=reverse, live=live, reset=reset, reset_state=(restart,))
    expected, _ = loop(plain(weight), restart, xs[[0]] if reverse else xs[[2, 4]])
    assert_same_derivatives(actual, expected, [init, restart, xs, weight])


def test_one_step_has_no_time_axis():
    h, x, weight = randn(3, 4), randn(3, 4), randn(4, 4)
    weights = {"weight": weight, "bias": None}
    with anyorder.backend("cpu"):
        actual = apply_equations(leaky, (h,), (x,), weights, state_shapes=[(4,)], settings=(0.5,))
    assert_same_derivatives(actual, plain(weight)(h, x)[0], [h, x, weight])
