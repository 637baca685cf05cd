import pytest
import torch
from support.bodies import (
    ALL_BODIES,
    BODIES,
    CARRY,
    SEQUENCE,
    Body,
    assert_matches_loop,
    gated,
    normalised,
    spiking,
)
from torch.func import grad, hessian, jacfwd, jacrev, vmap

import anyorder
from anyorder._ir.graph import Graph
from anyorder._ir.ops import DType, Op
from anyorder._ir.scan import Role
from anyorder._ir.signatures import SIGNATURES
from anyorder._transforms import rules
from anyorder._transforms.saving import with_saved
from anyorder._transforms.schedule import Phase, schedule

BACKENDS = ["eager", "cpu"]
# For checks that the layers' own tests also make on kernels.
QUICK_BACKENDS = ["eager", pytest.param("cpu", marks=pytest.mark.full_length)]
LIVE = torch.tensor([[1, 0, 0], [0, 1, 0], [1, 1, 0], [1, 0, 0]], dtype=torch.bool)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("make", ALL_BODIES)
def test_two_orders_match_the_loop(make, backend):
    assert_matches_loop(make(), backend, torch.float32)
    assert_matches_loop(make(), backend, torch.float64, reverse=True, live=LIVE)


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_fourth_order_matches_the_loop(backend):
    assert_matches_loop(gated(3, 2), backend, torch.float64, steps=3, batch=2, order=4)


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
@pytest.mark.parametrize("make", ALL_BODIES)
def test_third_order_matches_the_loop(make, backend):
    assert_matches_loop(make(), backend, torch.float64, steps=2, batch=2, order=3, live=LIVE[1:3, :2])


def of_floats(run, operands, *sizes, **options):
    """The float results as a function of the float operands, and those operands."""

    def function(*floats):
        given = iter(floats)
        results = run([next(given) if x.is_floating_point() else x for x in operands], *sizes, **options)
        return tuple(y for y in results if y.is_floating_point())

    return function, tuple(x for x in operands if x.is_floating_point())


def assert_close_to_the_narrowest(got, expected):
    """float64 results are only as good as any float32 that went into them."""
    is_narrow = any(y.dtype is torch.float32 for y in expected)
    torch.testing.assert_close(got, expected, **({"rtol": 1e-4, "atol": 1e-3} if is_narrow else {}))


@pytest.mark.parametrize(
    ("backend", "order"), [("eager", 3), ("cpu", 1), pytest.param("cpu", 3, marks=pytest.mark.full_length)]
)
@pytest.mark.parametrize("make", BODIES)
def test_forward_mode_matches_the_loop(make, backend, order):
    body = make()

    def pushed(function):
        def with_tangents(*xs):
            values, tangents = torch.func.jvp(function, xs, tuple(x.detach().cos() for x in xs))
            return values + tangents

        return with_tangents

    def through(run):
        function, floats = of_floats(run, body.operands(2, 3), 2, 3, live=LIVE[1:3])
        for _ in range(order):
            function = pushed(function)
        return function(*floats)

    with anyorder.backend(backend):
        got = through(body.fused)
    assert_close_to_the_narrowest(got, through(body.loop))


def test_a_backward_of_its_own_gives_no_forward_mode():
    function, floats = of_floats(spiking().fused, spiking().operands(2, 2), 2, 2)
    with anyorder.backend("eager"), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(function, floats, floats)


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
@pytest.mark.parametrize("make", ALL_BODIES)
def test_groups_have_their_own_operands_and_gradients(make, backend):
    body = make()
    operands = body.operands(4, 3)
    others = [x.flip(-1) if x.dim() else x * 2 for x in operands]

    def with_gradients(run, *xs):
        function, floats = of_floats(run, xs, 4, 3, live=LIVE)
        results, pull_back = torch.func.vjp(function, *floats)
        return results + pull_back(tuple(y.cos() for y in results))

    with anyorder.backend(backend):
        stacked = map(torch.stack, zip(operands, others, strict=True))
        got = vmap(lambda *xs: with_gradients(body.fused, *xs))(*stacked)
    each = [with_gradients(body.loop, *xs) for xs in (operands, others)]
    assert_close_to_the_narrowest(got, tuple(map(torch.stack, zip(*each, strict=True))))


def mapped(f):
    return lambda x: vmap(f)(torch.stack([x, 2 * x]))


NESTINGS = {
    "forward over forward": lambda f: jacfwd(jacfwd(f)),
    "reverse over forward": lambda f: jacrev(jacfwd(f)),
    "forward over reverse": hessian,
    "reverse over reverse": lambda f: jacrev(jacrev(f)),
    "map of map of gradient": lambda f: mapped(mapped(grad(f))),
    "gradient of map": lambda f: grad(lambda x: mapped(f)(x).square().sum()),
    "old vmap": lambda f: lambda x: torch.autograd.functional.hessian(f, x, vectorize=True),
    "old vmap, forward": lambda f: (
        lambda x: torch.autograd.functional.hessian(
            f, x, vectorize=True, outer_jacobian_strategy="forward-mode"
        )
    ),
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize(
    ("backend", "position"),
    [("eager", 1), ("eager", 5), ("cpu", 1), pytest.param("cpu", 5, marks=pytest.mark.full_length)],
    ids=["eager-weight", "eager-input", "cpu-weight", "cpu-input"],
)
def test_nested_transforms_match_the_loop(backend, nesting, position):
    body = gated(3, 2)
    operands = body.operands(3, 2)

    def loss_through(run):
        return lambda x: sum(
            y.sin().sum() for y in run([*operands[:position], x, *operands[position + 1 :]], 3, 2)
        )

    with anyorder.backend(backend):
        got = NESTINGS[nesting](loss_through(body.fused))(operands[position])
    torch.testing.assert_close(got, NESTINGS[nesting](loss_through(body.loop))(operands[position]))


@pytest.mark.parametrize("backend", QUICK_BACKENDS)
def test_gradcheck_with_every_option(backend):
    body = normalised(3)
    operands = [x.requires_grad_() for x in body.operands(3, 2)]

    def run(*xs):
        return tuple(body.fused(xs, 3, 2))

    options = {"check_batched_grad": True, "fast_mode": True}
    with anyorder.backend(backend):
        assert torch.autograd.gradcheck(
            run, operands, check_forward_ad=True, check_batched_forward_grad=True, **options
        )
        assert torch.autograd.gradgradcheck(run, operands, check_fwd_over_rev=True, **options)


def test_a_result_that_no_tangent_reaches():
    def build(h, x):
        return h * h, x * x

    body = Body([(CARRY, (2,)), (SEQUENCE, (2,))], [CARRY, SEQUENCE], build, build)
    h, x = body.operands(2, 2)
    for transform in (jacfwd, lambda f: jacfwd(jacfwd(f))):
        got = transform(lambda h: tuple(body.fused([h, x], 2, 2)))(h)
        torch.testing.assert_close(got, transform(lambda h: tuple(body.loop([h, x], 2, 2)))(h))


def test_every_op_has_its_rules():
    differentiable = {op for op, signature in SIGNATURES.items() if "x" in signature.takes} - {
        Op.JOIN,
        Op.GUARD,
    }
    assert set(SIGNATURES) == set(Op) - {Op.INPUT, Op.CONST}
    assert set(rules.FORWARD) == differentiable
    assert set(rules.REVERSE) == differentiable - {Op.SLICE}


def test_a_gated_cell_saves_its_state_and_activations_only():
    scan = gated().scan()
    saved = with_saved(scan, 3, (True,) * 6).results[3:]
    assert sorted(scan.nodes[node].op.value for _, (node,) in saved) == ["input"] * 2 + ["sigmoid"] * 3 + [
        "tanh"
    ]


@pytest.mark.parametrize(("width", "saved"), [(3, [(3,)]), (24, [(24,), (64,)])])
def test_a_product_of_few_terms_is_repeated_and_not_saved(width, saved):
    graph = Graph()
    up, down = [graph.input(Role.INVARIANT, shape, DType.FLOAT32) for shape in ((width, 64), (64, width))]
    h = graph.input(Role.CARRY, (width,), DType.FLOAT32)
    scan = graph.finish([(Role.CARRY, h + h.matmul(up).apply(Op.TANH).matmul(down))])
    assert [scan.nodes[result.node].shape for result in with_saved(scan, 1, (True,) * 3).results[1:]] == saved


def test_only_the_recurrent_product_is_in_the_loop():
    plan = schedule(gated().scan())
    phases = [phase for node, phase in zip(plan.scan.nodes, plan.phases, strict=True) if node.op is Op.MATMUL]
    assert phases == [Phase.BEFORE, Phase.LOOP]


def test_an_input_gradient_computes_no_weight_gradient(monkeypatch):
    from anyorder._bridge import launch

    body, scans, execute = gated(), [], launch.execute
    operands = [x.requires_grad_() for x in body.operands(4, 3)]
    y = body.fused(operands, 4, 3)[2]
    monkeypatch.setattr(launch, "execute", lambda call, xs: scans.append(call.scan) or execute(call, xs))
    torch.autograd.grad(y.sum(), operands[5], create_graph=True)
    assert len(scans) == 1 and all(node.op is not Op.OUTER for node in scans[0].nodes)
