"""Booleans, integers and both floats in one body, and the ops that PyTorch runs between kernels."""

import pytest
import torch
from support.bodies import (
    CARRY,
    KINDS,
    ROW,
    SEQUENCE,
    WEIGHT,
    Body,
    assert_matches_loop,
    attending,
    solving,
    two_precisions,
)
from support.machine import FULL_LENGTH

import anyorder
from anyorder._backends.kernel import Extent
from anyorder._backends.torch_ops import _STRUCTURAL
from anyorder._backends.triton.expressions import _FOR_ONE_DTYPE, COMBINED_BY, ELEMENTWISE_SOURCE
from anyorder._backends.triton.kernel import TritonKernel
from anyorder._backends.triton.lanes import _VIEWS
from anyorder._backends.triton.toolchain import toolchain_for
from anyorder._ir.ops import DType, Op
from anyorder._ir.signatures import ELEMENTWISE, ON_MATRICES, SIGNATURES
from anyorder._transforms.schedule import schedule

BOOL, INT64, FLOAT32, FLOAT64 = DType
LIVE = torch.tensor([[1, 0, 0], [0, 1, 0], [1, 1, 0]], dtype=torch.bool)


def mixed(width=5):
    """A carry of each dtype, with work on both sides of a product, and sums and maxima of integers."""

    def build(w, h, total, count, fired, x, token):
        fired = fired ^ (x > 0)
        count = (count * 3 + token).apply(Op.FMOD, 7) - fired.cast(INT64).sum([0])
        z = (h + x).apply(Op.ATAN).matmul(w)
        h = fired.where(z, z * count.cast(z.dtype).apply(Op.ERFC))
        total = total + h.cast(FLOAT32)
        return h, total, count, fired, count.max([0]).apply(Op.QUOTIENT, 2), fired & (count < 2)

    def step(w, h, total, count, fired, x, token):
        fired = fired ^ (x > 0)
        count = (count * 3 + token).fmod(7) - fired.sum()
        z = (h + x).atan() @ w
        h = torch.where(fired, z, z * count.to(z.dtype).erfc())
        half = count.amax(0, keepdim=True).div(2, rounding_mode="trunc")
        return h, total + h.float(), count, fired, half, fired & (count < 2)

    vector = (width,)
    carries = [(CARRY, vector), *[(CARRY, vector, dtype) for dtype in (FLOAT32, INT64, BOOL)]]
    ports = [(WEIGHT, (width, width)), *carries, (SEQUENCE, vector), (SEQUENCE, (), INT64)]
    return Body(ports, [CARRY] * 4 + [SEQUENCE] * 2, build, step)


def averaged():
    """An affine state beside an integer count of steps."""

    def build(mean, count, x):
        return mean * 0.9 + x, count + 1, mean / (count + 1).cast(x.dtype)

    ports = [(CARRY, (3,)), (CARRY, (), INT64), (SEQUENCE, (3,))]
    return Body(ports, [CARRY, CARRY, SEQUENCE], build, lambda m, n, x: (m * 0.9 + x, n + 1, m / (n + 1)))


def embedded(from_state):
    """Looks up a token that is given, or one that the step before chose."""

    def build(table, h, chosen, token):
        h = (h + table.take(chosen if from_state else token)).apply(Op.TANH)
        return h, (h > 0).cast(INT64).sum([0]).reshape(()), h

    def step(table, h, chosen, token):
        h = (h + table[chosen if from_state else token]).tanh()
        return h, (h > 0).sum(), h

    ports = [(WEIGHT, (5, 4)), (CARRY, (4,)), (CARRY, (), INT64), (SEQUENCE, (), INT64)]
    return Body(ports, [CARRY, CARRY, SEQUENCE], build, step)


def reading(slots, width):
    def build(memory, h):
        h = ((h @ memory.mT).apply(Op.SIGMOID) @ memory).apply(Op.TANH)
        return h, h

    ports = [(ROW, (slots, width)), (CARRY, (1, width))]
    return Body(ports, [CARRY, SEQUENCE], build, lambda m, h: (((h @ m.mT).sigmoid() @ m).tanh(),) * 2)


def guarded_loop(body, device, steps=3):
    """How the body's loop runs, once it has passed the check of its first use."""
    kernel = TritonKernel(schedule(body.scan()), device, toolchain_for(device), guarded=True)
    operands = body.operands(steps, 2)
    found = kernel([x.to(device) for x in operands], Extent(steps, 2))
    torch.testing.assert_close(found, body.loop(operands, steps, 2), check_device=False)
    return type(kernel.plan().loop).__name__


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_dtype_in_one_kernel(dtype):
    assert_matches_loop(mixed(), "triton", dtype, *LIVE.shape, reverse=True, live=LIVE)


def test_every_dtype_in_a_wide_step(device, small_chip):
    assert guarded_loop(mixed(), device) == "Rotated"
    assert_matches_loop(mixed(), "triton", torch.float64, *LIVE.shape, order=1, live=LIVE)


def test_an_integer_count_runs_in_chunks(short_chunks, without_repair, launches):
    assert_matches_loop(averaged(), "triton", torch.float64, steps=11, batch=2, order=0)
    assert launches.count(3) == 2


@pytest.mark.parametrize(
    ("body", "loop"),
    [
        pytest.param(mixed(), "Fused", id="mixed"),
        pytest.param(reading(3, 20), "Fused", id="short sums, and few sums"),
        pytest.param(reading(9, 11), "Stepwise", id="many long sums"),
        pytest.param(embedded(from_state=False), "Fused", id="given tokens"),
        pytest.param(embedded(from_state=True), "Stepwise", id="chosen tokens"),
        pytest.param(solving(), "Rotated", id="linear algebra"),
    ],
)
def test_only_what_no_kernel_holds_breaks_the_loop(body, loop, device):
    assert guarded_loop(body, device) == loop


@pytest.mark.parametrize(
    "body",
    [
        reading(3, 20),
        reading(9, 11),
        embedded(False),
        embedded(True),
        solving(),
        attending(),
        two_precisions(),
    ],
    ids=[
        "small products",
        "large products",
        "given tokens",
        "chosen tokens",
        "linear algebra",
        "heads",
        "both floats",
    ],
)
def test_products_lookups_and_linear_algebra_with_their_derivatives(body):
    assert_matches_loop(body, "triton", torch.float64, *LIVE.shape, order=2 if FULL_LENGTH else 1, live=LIVE)


def test_linear_algebra_is_never_recorded_in_a_graph(device, monkeypatch):
    monkeypatch.delattr(type(toolchain_for(device)), "record")
    assert_matches_loop(solving(), "triton", torch.float32, steps=4, batch=1, order=0)


def test_every_op_has_a_form_here():
    """The others are gone before a backend sees the scan."""
    in_kernels = {*ELEMENTWISE_SOURCE, *(op for op, _ in _FOR_ONE_DTYPE), *COMBINED_BY, *_VIEWS}
    in_kernels |= {Op.INPUT, Op.CONST, Op.JOIN, Op.MATMUL, Op.ARGSORT, Op.GATHER, Op.SCATTER, Op.RECUR}
    by_pytorch = {Op.TAKE, Op.PUT, Op.OUTER, Op.OVERWRITE, *ON_MATRICES} & set(_STRUCTURAL)
    assert set(Op) - in_kernels - by_pytorch == {Op.DETACH, Op.ALIAS, Op.CUSTOM, Op.GUARD}


def test_a_kernel_that_reads_nothing():
    body = Body([(SEQUENCE, (2,))], [SEQUENCE], lambda x: [x.full(3)], lambda x: [torch.full_like(x, 3)])
    assert_matches_loop(body, "triton", torch.float32, order=0)


def test_counts_along_either_axis_and_from_either_end():
    def build(x):
        ones = x.full(1)
        up, down = ones.recur(ones), ones.recur(ones, reverse=True)
        return up * x, down.slice(1, 1, 2), down.mT

    def step(x):
        up = torch.arange(1, 71).expand(3, 70)
        return up * x, up.flip(1)[:, 1:2], up.flip(1).mT

    body = Body([(SEQUENCE, (3, 70), INT64)], [SEQUENCE] * 3, build, step)
    assert_matches_loop(body, "triton", torch.float64, steps=1, batch=2, order=0)


FLOATS = [0.0, -0.0, 1e-20, -1e-7, 0.5, -1.0, 2.0, 30.0, -200.0, 200.0, torch.inf, -torch.inf, torch.nan]
EDGES = {
    torch.bool: [False, True],
    torch.int64: [0, 1, -1, 2, -7, 2**31, 2**53 + 1, 2**63 - 1, -(2**63)],
    torch.float32: FLOATS,
    torch.float64: FLOATS,
}


def wrapped(numbers):
    return torch.tensor([(number + 2**63) % 2**64 - 2**63 for number in numbers])


def quotient(a, b):
    """In Python's integers, since the processor traps on two of these. Any result would do for zero."""
    pairs = zip(a.tolist(), b.tolist(), strict=True)
    return wrapped([abs(x) // abs(y or 1) * (-1 if x * y < 0 else 1) for x, y in pairs])


ORACLES = {
    Op.QUOTIENT: quotient,
    Op.FMOD: lambda a, b: a.fmod(b) if a.is_floating_point() else a - b * quotient(a, b),
    Op.AND: torch.bitwise_and,
    Op.OR: torch.bitwise_or,
    Op.XOR: torch.bitwise_xor,
}


@pytest.mark.parametrize("dtype", EDGES, ids=str)
def test_every_elementwise_op_at_its_edges(dtype):
    ops = sorted(ELEMENTWISE - {Op.DETACH, Op.ALIAS, Op.CAST, Op.WHERE})
    arities = {op: len(SIGNATURES[op].takes) for op in ops if KINDS[dtype] in SIGNATURES[op].domain}
    least = EDGES[dtype][-1]

    def build(a, b):
        results = [a.graph.add(op, [a, b][:arity]) for op, arity in arities.items()]
        return [*results, a.cast(BOOL).where(b, least), *map(a.cast, DType)]

    a, b = torch.cartesian_prod(*[torch.tensor(EDGES[dtype], dtype=dtype)] * 2).T
    expected = {op: (ORACLES.get(op) or getattr(torch, op.value))(*[a, b][:n]) for op, n in arities.items()}
    expected[Op.WHERE] = torch.where(a.bool(), b, least)
    expected |= {kind: a.to(getattr(torch, kind.value)) for kind in DType}
    defined = {INT64: a.isfinite()} | (
        {} if a.is_floating_point() else {Op.QUOTIENT: b != 0, Op.FMOD: b != 0}
    )
    body = Body([(SEQUENCE, tuple(a.shape), KINDS[dtype])] * 2, [SEQUENCE] * len(expected), build, None)
    with anyorder.backend("triton"):
        found = body.fused([a[None, None], b[None, None]], 1, 1)
    for (name, want), got in zip(expected.items(), found, strict=True):
        cases = defined.get(name, slice(None))
        rtol = 8 * torch.finfo(want.dtype).eps if want.is_floating_point() else 0
        torch.testing.assert_close(got[0, 0, cases], want[cases], rtol=rtol, atol=0, equal_nan=True, msg=name)
