"""A launch means to autograd what the loop's own ops mean: what is kept, freed and reached."""

import contextlib
import functools
import gc
import itertools
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.steps import assert_same_derivatives, derivatives, loop, randn
from torch.utils.checkpoint import checkpoint

import anyorder

T, B, H = 6, 2, 3
ROUTES = {"whole": None, "in chunks": 2}


def scan_by(route, backend="eager"):
    def run(*args, **options):
        chunks = anyorder.recompute(ROUTES[route]) if ROUTES[route] else contextlib.nullcontext()
        with anyorder.backend(backend), chunks:
            return anyorder.scan(*args, **options)

    return run


def outcome(program, run):
    torch.manual_seed(0)
    try:
        return program(run)
    except RuntimeError as error:
        return next(words for words in ("modified", "a second time", str(error)) if words in str(error))


def assert_same(program, run, raises=None):
    """`raises` says what the loop does, if a test depends on that."""
    expected, found = outcome(program, loop), outcome(program, run)
    if isinstance(expected, str) or isinstance(found, str):
        assert found == expected and expected in ("modified", "a second time")
    else:
        torch.testing.assert_close(found, expected)
    assert raises in (None, isinstance(expected, str))


# Each takes a state, an input, a matrix and a vector.
STEPS = {
    "centred": lambda h, x, w, v: torch.tanh((x - v) @ w + h),
    "product": lambda h, x, w, v: torch.tanh(x @ w + h @ w.T + v),
    "smoothed": lambda h, x, w, v: 0.5 * h + x,
    "repeated cheaply": lambda h, x, w, v: torch.tanh(h * v + x),
    "cloned": lambda h, x, w, v: (h.clone() * x.clone()).sin() * v.clone() + h.tanh() @ w.clone(),
    "times one": lambda h, x, w, v: (h + 0) * (x * 1) + v.exp(),
    "joined": lambda h, x, w, v: torch.tanh(torch.cat([x, h], 1) @ w.repeat(2, 1)),
    "rectified": lambda h, x, w, v: (x.relu() + v.sigmoid()) * h.tanh(),
    "reciprocal": lambda h, x, w, v: h.sin() * (1 / v) + x.tan(),
    "squared": lambda h, x, w, v: 0.1 * h * h + x[:, :1] * v[:1],
    "detached": lambda h, x, w, v: h * x.detach() + v.detach() * x,
    "largest": lambda h, x, w, v: h.cos() * x.max(1, keepdim=True).values,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", STEPS)
def test_a_later_change_in_place_acts_as_on_the_loop(name, route):
    def program(flags, changed, run):
        given = [randn(*shape).requires_grad_(flag) for shape, flag in zip(shapes, flags, strict=True)]
        h, xs, w, v = given
        ys = run(lambda h, x: (STEPS[name](h, x, w, v),) * 2, h, xs)[1]
        with torch.no_grad():
            given[changed].mul_(2)
        return derivatives(ys, [x for x in given if x.requires_grad], 2)

    shapes = [(B, H), (T, B, H), (H, H), (H,)]
    for flags in [(True,) * 4, (False, False, True, True), (False, True, False, False)]:
        for changed in range(4):
            assert_same(functools.partial(program, flags, changed), scan_by(route))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_change_behind_data_does_not_reach_a_kernels_gradient(dtype):
    def program(run):
        xs, w, mean = randn(T, B, H, dtype=dtype), randn(H, H, dtype=dtype), torch.ones(H, dtype=dtype)
        h = run(lambda h, x: (torch.tanh((x - mean) @ w + h), None), torch.zeros(B, H, dtype=dtype), xs)[0]
        mean.data.add_(3), xs.data.zero_()
        return torch.autograd.grad(h.sum(), [xs, w])

    assert_same(program, scan_by("whole", "cpu"), raises=False)


def test_an_input_that_only_an_unused_result_saves_may_be_changed():
    def program(run):
        xs, w = randn(T, B, H).detach(), randn(H, H)

        def step(state, x):
            y = torch.tanh(x + w[0])
            return (state[0].sin() * y * y.exp(), state[1] + (x @ w) * y), None

        used, _ = run(step, (torch.ones(B, H, dtype=xs.dtype),) * 2, xs)[0]
        xs *= 2
        return torch.autograd.grad(used.sum(), w)

    assert_same(program, scan_by("whole"), raises=False)


def test_a_residual_is_added_in_place_under_a_transform():
    def program(run):
        def loss(x):
            z = x.sin()
            z += run(lambda h, x: (torch.tanh(h + x), None), torch.zeros_like(x[0]), z)[0]
            return z.square().sum()

        x = randn(T, B, H)
        return torch.func.grad(loss)(x), torch.func.hessian(loss)(x)

    assert_same(program, scan_by("whole"), raises=False)


def test_autocast_saves_its_own_copy_of_a_weight():
    w, xs = torch.randn(H, H, requires_grad=True), torch.randn(T, B, H, requires_grad=True)

    def gradient(change):
        with torch.autocast("cpu", torch.bfloat16):
            ys = scan_by("whole")(lambda h, x: (h, F.linear(x, w)), torch.zeros(B, H), xs)[1]
        with torch.no_grad():
            w.add_(change)
        return torch.autograd.grad(ys.sum(), xs)

    torch.testing.assert_close(gradient(0), gradient(1))


def actor_and_critic(run, encode=lambda x: x):
    """The third loss shares a graph with both of the others."""
    body, probe, xs = randn(H, H), randn(H), randn(T, B, H)

    def step(carry, x):
        h = torch.tanh(carry[0] @ body + x)
        first, second = h.square().sum(1), (h.detach() * probe).sin().sum(1)
        return (h, carry[1] + first, carry[2] + second), first * second

    start = [torch.zeros(shape, dtype=torch.float64) for shape in ((B, H), (B,), (B,))]
    (_, *losses), third = run(step, tuple(start), encode(xs))
    return [loss.sum() for loss in (*losses, third)], [body, probe, xs]


@pytest.mark.parametrize("steps", [T, T + 1])
@pytest.mark.parametrize("direction", [1, -1])
def test_the_even_and_the_odd_steps_go_backward_in_turn(direction, steps):
    def program(run):
        w, xs, start = randn(H, H), randn(steps, B, H), (randn(B, H), randn(B, H))

        def step(carry, x):
            h, before = carry
            return (torch.tanh(before @ w + x), h), None

        found = []
        for final in run(step, start, xs)[0][::direction]:
            final.sum().backward()
            found.append([w.grad.clone(), xs.grad.clone()])
        return found, [x.grad for x in start]

    assert_same(program, scan_by("whole"), raises=False)


@pytest.mark.parametrize("route", ROUTES)
def test_results_that_each_compute_the_same_thing_go_backward_in_turn(route):
    def program(run):
        w, xs, start = randn(H, H), randn(T, B, H), (randn(B, H), randn(B, H))

        def step(sums, x):
            return (sums[0] + torch.tanh(x @ w).sin(), sums[1] + torch.tanh(x @ w).cos()), None

        for final in run(step, start, xs)[0]:
            final.sum().backward()
        return w.grad, xs.grad

    assert_same(program, scan_by(route), raises=False)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("order", list(itertools.product(range(3), repeat=2)), ids=str)
def test_results_go_backward_in_turn_where_the_loops_can(order, route):
    def program(run):
        losses, leaves = actor_and_critic(run, torch.sin)
        for position in order:
            losses[position].backward()
            with torch.no_grad():
                leaves[position % 2].mul_(0.9)  # As each one's optimiser would.
        return [leaf.grad for leaf in leaves]

    expected = outcome(program, loop)
    if set(order) == {0, 1}:
        assert_same(program, scan_by(route), raises=False)
    else:
        assert isinstance(expected, str) and outcome(program, scan_by(route)) in ("modified", "a second time")


@pytest.mark.parametrize(("route", "backend"), [("whole", "eager"), ("whole", "cpu"), ("in chunks", "eager")])
def test_separate_graphs_have_the_loops_higher_orders(route, backend):
    for chosen in [(0, 1, 2), (0, 1), (1,), (1, 2)][: 1 if backend == "cpu" else None]:

        def program(run, chosen=chosen):
            losses, leaves = actor_and_critic(run, torch.sin)
            return derivatives([losses[at] for at in chosen], leaves, 2 if backend == "cpu" else 3)

        assert_same(program, scan_by(route, backend), raises=False)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("last", [0, 1], ids=["the other head", "the same head"])
def test_a_change_matters_only_to_the_results_that_saved_the_tensor(last, route):
    def program(run):
        w, heads, xs, gates = randn(H, H), [randn(H), randn(H)], randn(T, B, H), torch.rand(T, B, H)

        def step(h, given):
            h = torch.tanh(h @ w + given[0])
            return h, (h * heads[0], h * heads[1] * given[1])

        ys = run(step, torch.zeros_like(xs[0]), (xs, gates))[1]
        ys[1].sum().backward(retain_graph=True)
        with torch.no_grad():
            heads[1].mul_(2), gates.zero_()
        found = derivatives(ys[0], [w, heads[0], xs], 2)
        return found, torch.autograd.grad(ys[last].sum(), w)

    assert_same(program, scan_by(route), raises=bool(last))


@pytest.mark.parametrize("steps", [1, T])
def test_an_initial_state_matters_only_if_the_op_that_saved_it_is_reached(steps):
    def program(run):
        start, xs = (randn(B, H), randn(B, H)), randn(steps, B, H)
        (last, _), _ = run(lambda carry, x: ((carry[1] * x, carry[1] + x), None), start, xs)
        with torch.no_grad():
            start[1].zero_()
        return torch.autograd.grad(last.sum(), xs)

    assert_same(program, scan_by("whole"), raises=steps == 1)


def gated_outputs(run):
    """The gates lead only to the outputs, and the placeholder to nothing."""
    leaves = w, xs, gates, placeholder = randn(H, H), randn(T, B, H), randn(T, B, H), randn(B, H)
    gates, placeholder = gates.exp(), placeholder.exp()

    def step(carry, given):
        h = torch.tanh(carry[0] @ w + given[0])
        return (h, h.softmax(1)), h * given[1]

    (h, _), ys = run(step, (torch.zeros_like(placeholder), placeholder), (xs, gates))
    return h, ys, gates.sum() + placeholder.sum(), leaves


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("is_outside_first", [False, True])
def test_a_backward_leaves_alone_what_the_loops_does_not_reach(is_outside_first, route):
    def program(run):
        h, _, outside, leaves = gated_outputs(run)
        for loss in [outside, h.sum()][:: 1 if is_outside_first else -1]:
            loss.backward()
        return [leaf.grad for leaf in leaves]

    assert_same(program, scan_by(route), raises=False)


@pytest.mark.parametrize("route", ROUTES)
def test_asking_for_the_gradient_of_an_unused_result_loses_no_other(route):
    def program(run):
        h, ys, _, leaves = gated_outputs(run)
        found = torch.autograd.grad(h.sum(), [ys, *leaves], allow_unused=True, retain_graph=True)
        h.sum().backward(inputs=[ys, leaves[0]])
        return found, leaves[0].grad

    assert_same(program, scan_by(route), raises=False)


def test_a_hook_on_a_weight_that_is_not_reached_is_not_called():
    w, head, calls = randn(H, H), randn(H), []
    head.register_hook(calls.append)
    h, _ = scan_by("whole")(lambda h, x: (torch.tanh(h @ w + x), h * head), randn(B, H), randn(T, B, H))
    h.sum().backward()
    assert not calls and head.grad is None and w.grad is not None


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_backward_through_several_branches_is_one_launch(create_graph):
    def backward():
        h, ys, _, leaves = gated_outputs(scan_by("whole"))
        torch.autograd.grad(h.sum() + ys.sum(), leaves[:3], create_graph=create_graph)

    assert [launch.order for launch in anyorder.explain(backward).launches] == [0, 1]


def test_branches_under_a_checkpoint():
    def program(run):
        w, xs = randn(H, H), randn(T, B, H)

        def function(xs):
            start = torch.zeros_like(xs[0])
            return run(lambda h, x: (torch.tanh(h @ w + x[0]), h * x[1]), start, (xs.sin(), xs.exp()))

        return derivatives(checkpoint(function, xs, use_reentrant=False), [w, xs], 2)

    assert_same(program, scan_by("whole"), raises=False)


@pytest.mark.parametrize("used", [0, 1])
def test_one_backward_frees_all_that_was_saved(used):
    class Held:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)

    def run(*args):
        with torch.autograd.graph.saved_tensors_hooks(Held, lambda held: held.tensor):
            return scan_by("whole")(*args)

    alive = weakref.WeakSet()
    gc.disable()
    try:
        results = gated_outputs(run)
        assert alive
        results[used].sum().backward()
        assert not alive
        results = gated_outputs(run)
        del results
        assert not alive
    finally:
        gc.enable()


def test_a_graph_that_saves_nothing_goes_backward_twice():
    def program(run):
        xs = randn(T, B, H)
        total = run(lambda h, x: (h + x, None), torch.zeros_like(xs[0]), xs)[0].sum()
        total.backward(), total.backward()
        return xs.grad

    assert_same(program, scan_by("whole"), raises=False)


def test_a_launch_that_gets_no_cotangent_gives_none():
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: None)

    def program(run):
        w = randn(H)
        Stop.apply(run(lambda h, x: (h * w + x, None), randn(B, H), randn(T, B, H))[0]).sum().backward()
        return w.grad

    assert_same(program, scan_by("whole"), raises=False)


# Each gives a step of two carries, which result is used, and the step whose input no such result depends on.
UNUSED = {
    "outputs of the old state": (lambda a, b, x, w: (torch.tanh(a @ w + x), b, a @ w), 2, -1),
    "two steps behind": (lambda a, b, x, w: (b * w[0], torch.tanh(x @ w), a * a), 2, -2),
    "a carry that lags": (lambda a, b, x, w: (torch.tanh(a @ w + b), torch.tanh(x @ w + b), a), 0, -1),
    "a part of the input": (lambda a, b, x, w: (a.sin() * b + x[:, :1], x[:, 1:2] * w[0], a), 0, -1),
    "a carry that is overwritten": (lambda a, b, x, w: (torch.tanh(x @ w), b, a), 0, 0),
}


@pytest.mark.parametrize(
    ("route", "backend", "dtype"),
    [
        ("whole", "eager", torch.float64),
        ("in chunks", "eager", torch.float64),
        ("whole", "cpu", torch.float32),
    ],
)
@pytest.mark.parametrize("name", UNUSED)
def test_data_that_no_used_result_depends_on_may_hold_anything(name, route, backend, dtype):
    (function, used, time), w = UNUSED[name], randn(H, H, dtype=dtype, scale=0.5)
    start, xs = (randn(B, H, dtype=dtype), randn(B, H, dtype=dtype)), torch.randn(T, B, H, dtype=dtype)
    xs[time, :, 1] = torch.tensor([math.nan, math.inf])

    def step(carry, x):
        a, b, y = function(*carry, x, w)
        return (a, b), y

    def result(run):
        carry, ys = run(step, start, xs)
        return [*carry, ys][used]

    inputs, order = [w, *start, xs.requires_grad_()], 3 if backend == "eager" else 1
    assert all(x.isfinite().all() for level in derivatives(result(loop), inputs, order) for x in level)
    assert_same_derivatives(result(scan_by(route, backend)), result(loop), inputs, order)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.native_layer_norm(x, [H], None, None, 1e-5),
        lambda x: (torch.copysign(torch.ones_like(x), x),),
        lambda x: (x.floor(), (x > 0).to(x.dtype), x.detach()),
    ],
)
def test_a_result_needs_a_gradient_where_pytorchs_does(function):
    def program(run):
        return [(y, y.requires_grad) for y in run(lambda h, x: (h, function(x)), randn(B), randn(T, B, H))[1]]

    assert_same(program, scan_by("whole"), raises=False)


@pytest.mark.parametrize(
    "value", [torch.tensor(0), torch.tensor([True]), torch.tensor(0.5, dtype=torch.float32)]
)
def test_a_masked_write_takes_one_value_of_any_dtype(value):
    def step(h, x):
        h = h + x
        h[h > 1] = value
        return h, h

    def program(run):
        xs = randn(T, B, H)
        return derivatives(run(step, torch.zeros_like(xs[0]), xs), [xs], 1)

    assert_same(program, scan_by("whole"), raises=False)


def test_subnormal_values_are_values_in_results_and_gradients():
    def program(run):
        p = torch.randn(T, B, H).relu().requires_grad_()
        entropy = run(lambda h, p: (h - p * torch.log(p + 1e-40), None), torch.zeros(B, H), p)[0]
        start = torch.ones(B, H, requires_grad=True)
        last = run(lambda h, _: (h * 0.5, None), start, steps=140)[0]
        return (
            entropy,
            *torch.autograd.grad(entropy.sum(), p),
            last.log(),
            torch.autograd.grad(last.sum(), start)[0].log(),
        )

    assert_same(program, scan_by("whole", "cpu"), raises=False)
