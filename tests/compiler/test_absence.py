"""A derivative that PyTorch's loop never forms is absent, and does not meet an infinite slope as a zero."""

import contextlib
import random

import pytest
import torch
from support.bodies import CARRY, SEQUENCE, WEIGHT, Body, gated, normalised, scalar, spiking
from support.machine import FULL_LENGTH

import anyorder
from anyorder import scan
from anyorder._bridge import launch
from anyorder._ir.graph import Value
from anyorder._ir.ops import Op
from anyorder._transforms.hazards import tracking_absence

WIDTH = 2


def root(x):
    return x.apply(Op.SQRT) if isinstance(x, Value) else x.sqrt()


def product(x, matrix):
    return x.matmul(matrix) if isinstance(x, Value) else x @ matrix


def random_body(seed):
    """Chains and cycles of carries, with roots wherever a zero may come."""
    count = random.Random(seed).randint(1, 4)

    def step(matrix, w, *values):
        draw = random.Random(seed)

        def expression(depth):
            kind = draw.choice("vrrr+*md" if depth else "v")
            if kind == "v":
                return draw.choice([w, *values, *values])
            a = expression(depth - 1)
            if kind in "+*":
                b = expression(depth - 1)
                return a + b if kind == "+" else a * b
            return root(a) if kind == "r" else product(a, matrix) if kind == "m" else a.detach()

        return [expression(draw.randint(0, 2)) for _ in range(count + 1)]

    ports = [(role, (WIDTH,)) for role in [WEIGHT, *[CARRY] * count, SEQUENCE, SEQUENCE]]
    return Body([(WEIGHT, (WIDTH, WIDTH)), *ports], [*[CARRY] * count, SEQUENCE], step, step)


def some_of(items, draw):
    return draw.sample(items, draw.randint(1, len(items)))


def differentiated(function, mode, draw):
    """The derivative of some of the results by some of the arguments, which may themselves be constants."""
    seed = draw.random()

    def derivative(*xs):
        draw = random.Random(seed)
        chosen = some_of(range(len(xs)), draw)

        def read(*given):
            by_position = dict(zip(chosen, given, strict=True))
            results = function(*[by_position.get(position, x) for position, x in enumerate(xs)])
            return some_of(results, draw)

        given = tuple(xs[position] for position in chosen)
        if mode == "f":
            return list(torch.func.jvp(read, given, tuple(map(torch.ones_like, given)))[1])
        if mode == "r":
            results, pull_back = torch.func.vjp(read, *given)
            return list(pull_back(list(map(torch.ones_like, results))))
        given = [x if x.requires_grad else x.clone().requires_grad_() for x in given]
        linked = [y.sum() for y in read(*given) if y.requires_grad]
        found = torch.autograd.grad(linked, given, create_graph=True, allow_unused=True) if linked else given
        return [
            torch.zeros_like(x) if g is None or not linked else g for x, g in zip(given, found, strict=True)
        ]

    return derivative


def compare(seed, modes, backend, chunk_steps=None):
    """Returns how many of the loop's numbers were finite. Where the loop has none, anything will do."""
    body, draw = random_body(seed), random.Random(seed)
    steps, batch = draw.randint(1, 5), 2
    torch.manual_seed(seed)
    operands = [(x.abs() + 0.3) * (torch.rand(x.shape) > 0.3) for x in body.operands(steps, batch)]
    operands[0] = operands[0] + 0.1
    live = draw.choice([None, torch.rand(steps, batch) > 0.4])
    if live is not None:
        live[0, 0] = True
    options = {"reverse": draw.random() < 0.3, "live": live}

    def through(run):
        def function(*xs):
            return run(list(xs), steps, batch, **options)

        draw = random.Random(seed)
        for mode in modes:
            function = differentiated(function, mode, draw)
        return torch.cat([y.flatten() for y in function(*operands)])

    expected = through(body.loop)
    chunks = anyorder.recompute(chunk_steps) if chunk_steps else contextlib.nullcontext()
    with anyorder.backend(backend), chunks:
        got = through(body.fused)
    finite = expected.isfinite()
    torch.testing.assert_close(got[finite], expected[finite], msg=lambda text: f"seed {seed}: {text}")
    return int(finite.sum())


# From the inside out: forward mode, `torch.func`'s reverse mode, and plain autograd.
MODES = ["a", "f", "aa", "rr", "rf", "fr", "ff", "aaa", "frf", "rfr"]


@pytest.mark.parametrize("modes", MODES)
def test_random_chains_of_carries_agree_wherever_the_loop_is_finite(modes):
    count = 400 if FULL_LENGTH else 30
    assert sum(compare(seed, modes, "eager") for seed in range(count)) > count


@pytest.mark.parametrize("modes", MODES)
def test_absence_crosses_chunks(modes):
    count = 400 if FULL_LENGTH else 30 // len(modes)
    assert sum(compare(seed, modes, "eager", chunk_steps=1 + seed % 2) for seed in range(count)) > count


def two_steps_behind():
    def step(a, b, x):
        return root(b), root(x), a + x

    return Body([(CARRY, (1,)), (CARRY, (1,)), (SEQUENCE, (1,))], [CARRY, CARRY, SEQUENCE], step, step)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_row_has_its_own_first_and_last_steps_in_a_kernel(dtype):
    body, live = two_steps_behind(), torch.arange(5)[:, None] < torch.tensor([5, 3, 1])
    start = torch.zeros(3, 1, dtype=dtype)
    x = torch.tensor([[1, 2, 0], [2, 0, 0], [3, 0, 0], [0, 0, 0], [0, 0, 0]], dtype=dtype)[..., None]

    def derivatives(run):
        def loss(x):
            return run([start, start, x], 5, 3, live=live)[2].square().sum()

        slope = torch.func.grad(loss)
        curve = torch.func.grad(lambda x: slope(x).square().sum())
        return slope(x), curve(x), torch.func.jvp(loss, (x,), (x + 1,)), torch.func.jvp(slope, (x,), (x + 1,))

    expected = derivatives(body.loop)
    assert all(y.isfinite().all() for y in (*expected[:2], *expected[2], *expected[3]))
    with anyorder.backend("cpu"):
        torch.testing.assert_close(derivatives(body.fused), expected)


def test_a_zero_that_the_loop_forms_still_gives_nan():
    x = torch.zeros(3, 1, 1, requires_grad=True)
    with anyorder.backend("eager"):
        y = two_steps_behind().fused([torch.ones(1, 1), torch.ones(1, 1), x], 3, 1)[2]
    assert torch.autograd.grad(y, x, torch.zeros_like(y))[0].isnan().flatten().tolist() == [
        True,
        False,
        False,
    ]


def test_only_bodies_that_can_leave_the_finite_numbers_or_a_step_unused_pay():
    bodies = (gated, normalised, scalar, spiking, two_steps_behind)
    assert [tracking_absence(make().scan()).tracks_absence for make in bodies] == [False] * 2 + [True] * 3


@pytest.mark.parametrize("chunk_steps", [2, 100])
def test_results_and_gradients_have_a_graph_just_where_the_loops_do(chunk_steps):
    def links(run, body, flags, steps):
        xs = [x.requires_grad_(flag) for x, flag in zip(body.operands(steps, 1), flags, strict=True)]
        leaves = [x for x in xs if x.requires_grad]
        return [
            y.requires_grad
            and [
                g is None for g in torch.autograd.grad(y.sum(), leaves, retain_graph=True, allow_unused=True)
            ]
            for y in run(xs, steps, 1)
        ]

    for seed in range(60):
        body, draw = random_body(seed), random.Random(seed)
        case = (body, [draw.random() < 0.4 for _ in body.inputs], draw.randint(1, 9))
        with anyorder.backend("eager"), anyorder.recompute(chunk_steps):
            assert links(body.fused, *case) == links(body.loop, *case), seed


def test_a_result_that_no_tangent_reaches_has_none():
    def step(h, x):
        return h * h, x * x

    body = Body([(CARRY, (2,)), (SEQUENCE, (2,))], [CARRY, SEQUENCE], step, step)
    h, x = body.operands(2, 2)
    with torch.autograd.forward_ad.dual_level(), anyorder.backend("eager"):
        results = body.fused([h, torch.autograd.forward_ad.make_dual(x, x)], 2, 2)
        assert [torch.autograd.forward_ad.unpack_dual(y).tangent is None for y in results] == [True, False]


class Exported(torch.nn.Module):
    def forward(self, x):
        start = x.new_zeros(x.shape[1:])
        return two_steps_behind().fused([start, start, x], x.shape[0], x.shape[1])[2]


def test_a_program_with_free_steps_tracks_absence():
    free = ({0: torch.export.Dim("T", min=2), 1: torch.export.Dim("B", min=2)},)
    program = torch.export.export(Exported(), (torch.ones(4, 2, 1),), dynamic_shapes=free).module()
    compiled = torch.compile(program, backend="aot_eager", dynamic=True, fullgraph=True)
    for values in ([1.0, 16.0, 0.0, 0.0], [16.0, 0.0, 0.0]):
        x = torch.tensor(values)[:, None, None].repeat(1, 2, 1).requires_grad_()
        y = two_steps_behind().loop([x.new_zeros(2, 1), x.new_zeros(2, 1), x], len(x), 2)[2]
        expected = torch.autograd.grad(y.sum(), x)
        for run in (program, compiled):
            torch.testing.assert_close(torch.autograd.grad(run(x).sum(), x), expected)


def test_a_root_of_a_constant_zero_start():
    def run(x):
        return scan(lambda h, x: (h.sqrt() + x, None), torch.zeros(1, dtype=x.dtype), x)[0]

    x = torch.ones(2, 1, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.square().sum(), x)[0].flatten().tolist() == [-0.25, 0]
    assert torch.func.jvp(run, (x,), (torch.ones_like(x),))[1].item() == 1.5


@pytest.mark.parametrize("compiled", [False, True])
def test_a_last_carry_that_nobody_reads(compiled):
    def run(x):
        return scan(lambda h, x: (x.sqrt(), h + x), torch.zeros(1), x)[1]

    x = torch.tensor([[1.0], [4.0], [0.0]], requires_grad=True)
    (torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run)(x).sum().backward()
    assert x.grad.flatten().tolist() == [1.5, 1.25, 1.0]


def test_a_detached_carry_ends_the_graph():
    w, h = torch.randn(3, requires_grad=True), torch.zeros(2, 3)

    def step(h, x):
        new = (h + x * w).tanh()
        return new.detach(), new

    for chunk in torch.randn(2, 4, 2, 3):
        h, ys = scan(step, h, chunk)
        ys.sum().backward()
    assert not h.requires_grad


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "SRU", "LayerNormLSTM", "LayerNormGRU"])
def test_built_in_layers_carry_no_flags(kind, monkeypatch):
    scans, execute = [], launch.execute
    monkeypatch.setattr(launch, "execute", lambda call, xs: scans.append(call.scan) or execute(call, xs))
    with anyorder.backend("eager"):
        getattr(anyorder.nn, kind)(3, 4)(torch.randn(2, 2, 3))
    assert scans and not any(each.tracks_absence for each in scans)
