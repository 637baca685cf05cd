"""Each op on each dtype, at the edges of its domain, against PyTorch. All memory lies beside guard pages."""

import itertools
import math

import pytest
import torch
from support.bodies import CARRY, KINDS, ROW, SEQUENCE, WEIGHT, Body, assert_matches_loop
from support.guarded import SIDES, guard_pages
from support.machine import cpu_settings, other_variants

import anyorder
from anyorder._backends.kernel import TORCH_DTYPES
from anyorder._bridge.launch import launch
from anyorder._ir.graph import Graph
from anyorder._ir.ops import DType, Form, Op

LEAST, MOST = -(2**63), 2**63 - 1
every_float = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@pytest.fixture(params=["narrowest vectors", "widest vectors", "bundles"], autouse=True)
def settings(request):
    bits = 128 if request.param == "narrowest vectors" else 512
    with cpu_settings(bits, threads=2, split_axis="rows"), other_variants(request.param == "bundles"):
        yield


def on_rows(build, *rows, weights=()):
    """The values that `build` makes of the weights and of each row of the tensors."""
    graph = Graph()
    inputs = [graph.input(WEIGHT, tuple(x.shape), KINDS[x.dtype]) for x in weights]
    inputs += [graph.input(SEQUENCE, tuple(x.shape[1:]), KINDS[x.dtype]) for x in rows]
    scan = graph.finish([(SEQUENCE, value) for value in build(*inputs)])
    for side in SIDES:
        with anyorder.backend("cpu"), guard_pages(side):
            results = launch(scan, [*weights, *(x[None] for x in rows)], 1, len(rows[0]))
    assert all(x.view(torch.uint8).max() <= 1 for x in results if x.dtype is torch.bool)
    return [x[0] for x in results]


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_integer_arithmetic_wraps_and_never_traps():
    numbers = torch.tensor([LEAST, -(2**53) - 1, -7, -2, -1, 0, 1, 2, 7, 2**53 + 1, MOST])
    a, b = torch.meshgrid(numbers, numbers, indexing="ij")
    functions = {
        Op.ADD: torch.add,
        Op.SUB: torch.sub,
        Op.MUL: torch.mul,
        Op.MAXIMUM: torch.maximum,
        Op.MINIMUM: torch.minimum,
        Op.AND: torch.bitwise_and,
        Op.OR: torch.bitwise_or,
        Op.XOR: torch.bitwise_xor,
        Op.LT: torch.lt,
        Op.LE: torch.le,
        Op.EQ: torch.eq,
        Op.NE: torch.ne,
    }

    def build(a, b):
        others = [-b, abs(b), b.apply(Op.SIGN), b + MOST]
        return [*(a.apply(op, b) for op in (Op.QUOTIENT, Op.FMOD, *functions)), *others]

    quotient, rest, *got = on_rows(build, a, b)
    assert_equal(got, [*(function(a, b) for function in functions.values()), -b, b.abs(), b.sign(), b + MOST])
    for x, y, q, r in zip(*(t[b != 0].tolist() for t in (a, b, quotient, rest)), strict=True):
        exact = abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)
        assert (q, r) == (exact if exact <= MOST else LEAST, x - exact * y)


def test_logic_on_booleans():
    a, b, c = torch.rand(3, 4, 37) < 0.5
    got = on_rows(lambda a, b, c: [a & b, a | b, a ^ b, ~a, c.where(a, b), a.slice(0, 1, 37, 3)], a, b, c)
    assert_equal(got, [a & b, a | b, a ^ b, ~a, torch.where(c, a, b), a[:, 1::3]])


def test_every_cast():
    numbers = torch.tensor(
        [[0, -0.0, 0.4, -0.6, 1, -2.5, 2**24 + 1, 2**53 + 2, -(2.0**63)] * 2], dtype=torch.float64
    )
    sources = [numbers.to(dtype) for dtype in TORCH_DTYPES.values()]
    got = on_rows(lambda *xs: [x.cast(kind) for x in xs for kind in DType], *sources)
    assert_equal(got, [x.to(TORCH_DTYPES[kind]) for x in sources for kind in DType])


@every_float
def test_a_float_that_is_no_integer_becomes_some_index_in_range(dtype):
    wild, table = torch.tensor([[math.nan, math.inf, -math.inf, 1e30, -1e30]], dtype=dtype), torch.randn(1, 3)

    def build(x, table):
        index = x.cast(DType.INT64)
        return (
            table.gather(index),
            table.gather(x.full(math.nan).cast(DType.INT64)),
            index,
            x.cast(DType.BOOL),
        )

    taken, by_constant, index, truths = on_rows(build, wild, table)
    assert_equal(taken, table.gather(1, index.clamp(0, 2)))
    assert torch.isin(by_constant, table).all() and truths.all()


def test_long_lines_of_indices_with_a_few_out_of_range():
    x, values, index = torch.randn(3, 100), torch.randn(3, 83), torch.randint(100, (3, 83))
    index[0, 9], index[0, 82], index[1] = -1, 2**40, torch.arange(102, 19, -1)
    index[2, :16] = torch.arange(13, -3, -1)

    def build(x, index, values):
        return x.gather(index), values.scatter(index, 100), x.overwrite(index, values)

    near = index.clamp(0, 99)
    expected = x.gather(1, near), torch.zeros_like(x).scatter_add(1, near, values), x.scatter(1, near, values)
    assert_equal(on_rows(build, x, index, values), expected)


@pytest.mark.parametrize("width", [1, 5, 19])
def test_reductions_and_lines_of_integers(width):
    x = torch.randint(-3, 3, (3, 2, width)) * 2**60 + torch.randint(2, (3, 2, width))
    index = torch.randint(-2, width + 2, x.shape)

    def build(x, index):
        lines = [x.argsort(), x.gather(index), (x < 0).gather(index), x.scatter(index, width)]
        return [x.sum([1]), x.sum([0]), x.max([1]), x.max([0]), x.full(1).recur(x), *lines]

    near = index.clamp(0, width - 1)
    expected = [f(x, axis, keepdim=True) for f in (torch.sum, torch.amax) for axis in (2, 1)]
    expected += [x.cumsum(2), x.argsort(dim=2, stable=True), x.gather(2, near), (x < 0).gather(2, near)]
    assert_equal(on_rows(build, x, index), [*expected, torch.zeros_like(x).scatter_add(2, near, x)])


@every_float
def test_sorts_are_stable_with_nan_last(dtype):
    numbers = torch.tensor([math.nan, -math.inf, -1, -1e-40, -0.0, 0, 1e-40, 1, 2, math.inf], dtype=dtype)
    lines = [numbers[torch.randint(10, (3, width))] for width in (2, 21, 300, 1025)]
    got = on_rows(lambda *xs: [x.argsort() for x in xs], *lines)
    assert_equal(got, [x.argsort(dim=1, stable=True) for x in lines])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_long_lines_are_sorted_whole_or_only_at_one_end(dtype):
    width = 643
    x = (torch.randn(6, width, dtype=torch.float64) * 1e3).pow(5).to(dtype)
    x[1], x[2], x[3] = x[1].sort().values, x[2].sort(descending=True).values, x[3, torch.randint(9, (width,))]
    x[4] = x[5, ::50] = math.nan if dtype.is_floating_point else MOST
    x[5, 1::50] = -math.inf if dtype.is_floating_point else LEAST
    ends = [(0, width), (0, 1), (2, 20), (width - 1, width), (width - 32, width - 3)]
    got = on_rows(
        lambda *xs: [x.argsort().slice(0, *end) for x, end in zip(xs, ends, strict=True)], *[x] * len(ends)
    )
    assert_equal(got, [x.argsort(dim=1, stable=True)[:, start:stop] for start, stop in ends])


def test_rows_are_taken_from_tables_of_every_dtype_and_never_from_outside():
    tables = [torch.randn(6, width).mul(2).to(dtype) for dtype in TORCH_DTYPES.values() for width in (1, 19)]
    index = torch.tensor([[[LEAST, -1, 0], [5, 6, MOST]], [[1, 2, 3], [4, 2**32 + 1, 4]]])
    got = on_rows(lambda *xs: [table.take(xs[-1]) for table in xs[:-1]], index, weights=tables)
    assert_equal(got, [table[index.clamp(0, 5)] for table in tables])


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("width", [3, 16])
def test_one_total_with_every_kind_of_term(width, side):
    """A table that is read by rows, as a matrix and as it stands. Some tokens are past its end."""

    def build(table, h, token):
        h = (h + table.take(token * 2 - 1).sum([0]).reshape((width,))).apply(Op.TANH)
        return h, h.matmul(table, True) * (table * table).sum([0, 1]).reshape((1,))

    def step(table, h, token):
        h = (h + table[(token * 2 - 1).clamp(0, 4)].sum(0)).tanh()
        return h, table @ h * table.square().sum()

    ports = [(WEIGHT, (5, width)), (CARRY, (width,)), (SEQUENCE, (2,), DType.INT64)]
    with guard_pages(side):
        for ends in (slice(None), slice(1)):
            build_some, step_some = (lambda *xs, f=f, ends=ends: f(*xs)[ends] for f in (build, step))
            body = Body(ports, [CARRY, SEQUENCE][ends], build_some, step_some)
            assert_matches_loop(body, "cpu", torch.float32, 7, 3, order=1, live=torch.rand(7, 3) < 0.8)


def test_all_dtypes_in_one_body():
    def build(narrow, wide, h, count, seen, x):
        mixed = h.cast(DType.FLOAT32).matmul(narrow).cast(DType.FLOAT64) + h.matmul(wide)
        seen = seen ^ (x > 0)
        h = seen.where(mixed, x.cast(DType.FLOAT64) * count.cast(DType.FLOAT64)).apply(Op.ATAN)
        return h, count + seen.cast(DType.INT64), seen, seen, h.cast(DType.FLOAT32).apply(Op.ERFC)

    def step(narrow, wide, h, count, seen, x):
        seen = seen ^ (x > 0)
        h = torch.where(seen, (h.float() @ narrow).double() + h @ wide, x.double() * count).atan()
        return h, count + seen, seen, seen, h.float().erfc()

    line, square = (19,), (19, 19)
    ports = [(WEIGHT, square, DType.FLOAT32), (WEIGHT, square), (CARRY, line), (CARRY, line, DType.INT64)]
    ports += [(CARRY, line, DType.BOOL), (SEQUENCE, line, DType.FLOAT32)]
    with guard_pages("end"):
        assert_matches_loop(
            Body(ports, [CARRY] * 3 + [SEQUENCE, ROW], build, step), "cpu", torch.float64, 7, order=1
        )


@every_float
@pytest.mark.parametrize(
    "sizes",
    [(2, 2, 2), (1, 3, 1), (1, 37, 19), (19, 37, 1), (3, 2, 70), (33, 5, 2), (2, 17, 11), (29, 33, 83)],
    ids=str,
)
def test_products_of_matrices_that_lie_in_any_order(sizes, dtype):
    height, depth, width = sizes
    a, b = torch.randn(2, 2, height, depth, dtype=dtype), torch.randn(2, 2, depth, width, dtype=dtype)

    def build(a, a_turned, b, b_turned):
        repeated = b.slice(0, 0, 1).slice(1, 0, 1).broadcast(b.shape)
        pairs = itertools.product((a, a_turned.mT), (b, b_turned.mT))
        return [*(x @ y for x, y in pairs), (-a) @ (-b_turned).mT, a @ repeated]

    got = on_rows(build, a, a.mT.contiguous(), b, b.mT.contiguous())
    torch.testing.assert_close(
        got, [a @ b] * 5 + [a @ b[:, :1, :1].expand(b.shape)], rtol=0, atol=300 * torch.finfo(dtype).eps
    )


def linear_algebra(a, b, positive):
    solutions = [a.solve(b), a.mT.solve(b), *(positive.solve(b, form) for form in (Form.LOWER, Form.UPPER))]
    return [
        *solutions,
        positive.graph.add(Op.CHOLESKY, [positive]),
        *(a.graph.add(op, [a]) for op in (Op.DETSIGN, Op.LOGDET)),
    ]


@every_float
@pytest.mark.parametrize(("size", "columns"), [(1, 1), (2, 1), (3, 5), (4, 4), (7, 1), (19, 18)])
def test_linear_algebra(size, columns, dtype):
    rotations = torch.linalg.qr(torch.randn(5, 2, size, size, dtype=torch.float64)).Q
    a, b = (
        rotations * (torch.rand(5, 2, 1, size) + 0.5),
        torch.randn(5, 2, size, columns, dtype=torch.float64),
    )
    a[0] = torch.eye(size).roll(1, 0)  # It needs pivoting.
    symmetric = a @ a.mT + torch.eye(size)
    lopsided = symmetric.tril() + symmetric.triu(1) / 2
    expected = [torch.linalg.solve(x, b) for x in (a, a.mT)]
    expected += [torch.linalg.solve_triangular(lopsided, b, upper=upper) for upper in (False, True)]
    expected += [torch.linalg.cholesky(symmetric), *(x[..., None, None] for x in torch.linalg.slogdet(a))]
    got = on_rows(linear_algebra, *(x.to(dtype) for x in (a, b, lopsided)))
    torch.testing.assert_close([x.double() for x in got], expected, rtol=0, atol=200 * torch.finfo(dtype).eps)


@every_float
@pytest.mark.parametrize("size", [2, 3, 6])
def test_matrices_that_do_not_suit(size, dtype):
    a = torch.eye(size, dtype=dtype).repeat(4, 1, 1)
    a[0, 0] = a[0, -1] = torch.rand(size) + 1  # Two equal rows.
    a[1, :, 0] = 0
    a[2, -1, -1] = math.nan
    b, indefinite = torch.ones(4, size, 1, dtype=dtype), torch.eye(size, dtype=dtype).repeat(4, 1, 1)
    indefinite[:3, -1, -1] = torch.tensor([-1, 0, math.nan])
    solution, *_, factor, sign, logarithm = on_rows(linear_algebra, a, b, indefinite)
    assert solution.isfinite().all(1).flatten().tolist() == [False, False, False, True]
    assert factor[:3].isnan().all() and factor[3].equal(indefinite[3])
    assert_equal(sign.flatten(), a.new_tensor([0, 0, math.nan, 1]))
    assert_equal(logarithm.flatten(), a.new_tensor([-math.inf, -math.inf, math.nan, 0]))
