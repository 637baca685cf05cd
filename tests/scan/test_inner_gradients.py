"""Gradients that a step takes, against the plain loop."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from support.steps import assert_matches_loop, assert_same_derivatives, loop, randn
from torch.func import grad, grad_and_value, jacrev, vjp, vmap

import anyorder


def energy(h, w):
    return F.softplus(h @ w).sum(-1)


def by_autograd(h, x, w):
    (slope,) = torch.autograd.grad(energy(h.requires_grad_(), w).sum(), h, create_graph=True)
    return slope


def by_a_fresh_leaf(h, x, w, create_graph=True):
    with torch.enable_grad():
        h = h.detach().requires_grad_(True)
        total = 0.5 * (h * x).square().sum() - energy(h, w).mean() / 3 + 1
        return torch.autograd.grad(total, h, create_graph=create_graph)[0]


def by_assignment(h, x, w):
    h = h.detach().clone()
    h.requires_grad = True
    return torch.autograd.grad(energy(h, w), h, x[:, 0], create_graph=True)[0]


def with_cotangents(h, x, w):
    a, b = h * 1, h * 1
    found = torch.autograd.grad([a.sin() * b, a @ w], [a, b, x], [x, h], create_graph=True, allow_unused=True)
    assert found[2] is None
    return found[0] + 2 * found[1]


def twice(h, x, w):
    h = h + x
    (slope,) = torch.autograd.grad(energy(h, w).sum(), h, create_graph=True)
    return torch.autograd.grad((slope * x).sum(), h, create_graph=True)[0]


def of_trees(h, x, w):
    def loss(both, scale):
        return F.mse_loss(both["h"] @ w, both["x"].sin() * scale), h.cos()

    (slopes, by_scale), aux = grad(loss, argnums=(0, 1), has_aux=True)({"h": h, "x": x}, h)
    return slopes["h"] + slopes["x"] * aux + by_scale


def pulled_back(h, x, w):
    y, pull = vjp(lambda a, b: (a @ w).tanh() * b, h, x)
    return sum(pull(y)) + pull(x)[0]


def with_value(h, x, w):
    slope, value = grad_and_value(lambda a: energy(a, w).sum())(h)
    return slope * value.cos()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].sin() * ctx.saved_tensors[1]


def fast_weights(h, x, w):
    def loss(weight, key):
        return (key @ weight - key.sin()).square().mean() + weight[0, 1] * (w @ key).sum()

    slopes = vmap(grad(loss), in_dims=(0, 1), out_dims=1)(h[:, :, None] * x[:, None], x.T)
    return slopes.sum(0)


ROWS_APART = {
    "vmap of grad": lambda h, x, w: vmap(grad(energy), in_dims=(0, None))(h, w),
    "grad of vmap": lambda h, x, w: grad(lambda a: vmap(lambda row: energy(row, w))(a).sum())(h),
    "vmap of jacrev": lambda h, x, w: (vmap(jacrev(lambda a: (a @ w).tanh()))(h) * x[..., None]).sum(1),
    "a Hessian": lambda h, x, w: vmap(jacrev(jacrev(energy)), in_dims=(0, None))(h, w)[:, 1],
    "fast weights": fast_weights,
    "func.grad": lambda h, x, w: grad(lambda a: energy(a * h, w).sum())(h),
    "nested": lambda h, x, w: grad(lambda b: (grad(lambda a: energy(a * b, w).sum())(b) * x).sum())(h),
    "autograd.grad": by_autograd,
    "fresh leaf": by_a_fresh_leaf,
    "no graph": lambda h, x, w: by_a_fresh_leaf(h, x, w, False),
    "assignment": by_assignment,
    "cotangents": with_cotangents,
    "twice": twice,
    "trees": of_trees,
    "vjp": pulled_back,
    "unused": lambda h, x, w: grad(lambda a: x.sum())(h),
    "through a Function": lambda h, x, w: grad(lambda a: (Square.apply(a) * x).sum())(h),
}
ROWS_MIXED = {
    "each row by a weight": lambda h, x, w: vmap(grad(energy, 1), in_dims=(0, None))(h, w).sum(1),
    "value": with_value,
    "by a weight": lambda h, x, w: h @ grad(lambda v: energy(h, v).sum())(w),
    "not a plain sum": lambda h, x, w: grad(lambda a: energy(a, w).sum().sin())(h),
}


def descent(slope_of, w):
    def step(h, x):
        slope = slope_of(h, x, w)
        return (h - 0.3 * slope + x).tanh(), slope

    return step


@pytest.mark.parametrize("name", ROWS_APART | ROWS_MIXED)
def test_every_order_is_the_loops(name):
    w = randn(4, 4, scale=0.5)
    step = descent((ROWS_APART | ROWS_MIXED)[name], w)
    h, xs = randn(3, 4), randn(3, 3, 4)
    assert_matches_loop(step, h, xs, [w], backend="eager")
    if name in ROWS_APART:  # Lengths refuse a step that mixes rows.
        with anyorder.backend("eager"):
            anyorder.scan(step, h, xs, lengths=[3, 2, 1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_hamiltonian_network_on_kernels(dtype):
    w = randn(4, 5, dtype=dtype, scale=0.5)

    def step(state, _):
        q, p = state
        dq, dp = torch.autograd.grad(energy(torch.cat(state, -1), w).sum(), (q, p), create_graph=True)
        return (q + 0.1 * dp, p - 0.1 * dq), q

    assert_matches_loop(step, (randn(3, 2, dtype=dtype), randn(3, 2, dtype=dtype)), None, [w], steps=4)


@pytest.mark.parametrize("name", ["func.grad", "fresh leaf", "no graph", "vjp"])
def test_with_gradients_off(name):
    step, h, xs = descent(ROWS_APART[name], randn(4, 4)), torch.randn(3, 4).double(), randn(3, 3, 4)
    with torch.no_grad(), anyorder.backend("eager"):
        torch.testing.assert_close(anyorder.scan(step, h, xs), loop(step, h, xs))


@pytest.mark.parametrize("name", ["func.grad", "vmap of grad"])
def test_forward_mode_over_a_gradient(name):
    w, h, xs = randn(5, 5), randn(3, 5), randn(3, 3, 5)  # New shapes are decomposed under the transform.

    def tangents(run):
        return torch.func.jvp(lambda w: run(descent(ROWS_APART[name], w), h, xs), (w,), (w.cos(),))

    with anyorder.backend("eager"):
        torch.testing.assert_close(tangents(anyorder.scan), tangents(loop))


def coupled(state, x):
    q, p = state
    (slope,) = torch.autograd.grad((q * p).sin().sum(), q, create_graph=True)
    return (q + slope, p + x), None


def chained(state, x):
    (q, p), _ = coupled(state, x)
    return (q, p + q), None


def flagged_late(state, x):
    q = state[0].detach()
    before = q.sin()
    return (torch.autograd.grad((q.requires_grad_() * before).sum(), q)[0] + x, state[1]), None


@pytest.mark.parametrize(
    ("step", "start", "reason"),
    [
        (chained, lambda q: q.detach().cos(), "earlier step"),
        (coupled, torch.cos, "another tensor was made"),
        (coupled, lambda q: q, "another tensor was made"),
        (flagged_late, torch.cos, "before and after"),
    ],
)
def test_a_gradient_that_is_not_the_steps_own_gives_the_loop(step, start, reason):
    q, xs = randn(2, 3), randn(3, 2, 3)
    with pytest.warns(anyorder.FallbackWarning, match=reason):
        actual = anyorder.scan(step, (q, start(q)), xs)
    assert_same_derivatives(actual, loop(step, (q, start(q)), xs), [q, xs], order=1)


def test_a_carry_that_requires_no_gradient_raises_as_in_the_loop():
    with pytest.raises(RuntimeError, match="require grad"):
        anyorder.scan(coupled, (torch.ones(2, 3), torch.ones(2, 3)), torch.ones(3, 2, 3))


@pytest.mark.scan_only
def test_compiled_code_gets_the_loop():
    step, h, xs = descent(ROWS_APART["func.grad"], randn(4, 4)), randn(3, 4), randn(2, 3, 4)
    with pytest.warns(anyorder.FallbackWarning, match="in compiled code"):
        actual = torch.compile(lambda h, xs: anyorder.scan(step, h, xs), backend="aot_eager")(h, xs)
    assert_same_derivatives(actual, loop(step, h, xs), [h, xs], order=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # PyTorch's, as it loads forward mode.
@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.hessian])
@pytest.mark.scan_only
def test_forward_mode_within_a_step_is_refused_by_name(transform):
    with anyorder.backend("eager"), pytest.raises(RuntimeError, match=r"jacfwd or hessian.*use vjp, jacrev"):
        anyorder.scan(lambda h, x: (h, transform(torch.sin)(x)), None, randn(2, 1, 2))


def asking(z, x):
    z = z if z.requires_grad else z.detach().requires_grad_()
    return z - 0.1 * torch.autograd.grad((z - x).cos().sum(), z, create_graph=True)[0], None


def test_a_step_may_ask_whether_its_state_requires_grad():
    assert_matches_loop(asking, randn(2, 3), randn(4, 2, 3), backend="eager")


@pytest.mark.filterwarnings("ignore::anyorder.FallbackWarning")
@pytest.mark.parametrize("is_cut", [False, True])
def test_the_answer_is_the_loops_at_every_step(is_cut):
    def step(state, x):
        first, second, third = state
        y = x + 1 if third.requires_grad else x - 1
        return (x.detach() if is_cut else first + x, first * 1, second * 1), y

    for *flags, of_xs in itertools.product([False, True], repeat=4):
        init = tuple(torch.randn(2, 3, requires_grad=flag) for flag in flags)
        xs = torch.randn(8, 2, 3, requires_grad=of_xs)
        with anyorder.backend("eager") if not any([*flags, of_xs]) else contextlib.nullcontext():
            torch.testing.assert_close(anyorder.scan(step, init, xs), loop(step, init, xs))


def test_results_require_grad_where_they_hang_on_a_leaf_that_a_step_made():
    def step(state, x):
        leaf = x.clone()
        before = leaf.sin()
        leaf.requires_grad_()
        return (state[0].detach() + leaf, state[0] * 1, state[2] + before, leaf.detach()), state[1] * 1

    init, xs = tuple(torch.zeros(4, 2, 3)), torch.randn(8, 2, 3)
    with anyorder.backend("eager"):
        finals, ys = anyorder.scan(step, init, xs)
    assert [x.requires_grad for x in (*finals, ys)] == [True, True, False, False, True]
    torch.testing.assert_close((finals, ys), loop(step, init, xs))
    ys.mul_(2).sum().backward()
