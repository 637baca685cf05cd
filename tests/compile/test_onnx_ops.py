"""Scans in the IR, printed straight to ONNX and run in ONNX Runtime, against plain PyTorch."""

import math

import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from support.bodies import ALL_BODIES, CARRY, SEQUENCE, Body, gated, normalised, scalar
from support.fused_ops import GROUPS, closed_over
from support.steps import randn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import anyorder
from anyorder._backends.kernel import TORCH_DTYPES
from anyorder._backends.onnx import check_printable, print_scan
from anyorder._bridge.launch import launch
from anyorder._ir.graph import Graph
from anyorder._ir.ops import DType, Form, Op
from anyorder._ir.scan import Role
from anyorder._ir.signatures import ELEMENTWISE, ON_MATRICES, SIGNATURES, TERMS

FLOATS = [torch.float32, torch.float64]
INF, NAN = math.inf, math.nan


def run(scan, operands, *extent):
    """The model is told none of the extent's sizes."""
    feeds = {f"x{k}": x.detach().numpy() for k, x in enumerate(operands) if x is not None}
    feeds |= {f"n{k}": torch.tensor(size).numpy() for k, size in enumerate(extent)}
    ports = {
        name: ir.val(name, ir.DataType.from_numpy(x.dtype), [None] * x.ndim) for name, x in feeds.items()
    }
    given = [ports.get(f"x{k}") for k in range(len(operands))]
    check_printable(scan)
    nodes, results = print_scan(scan, given, [ports[f"n{k}"] for k in range(len(extent))], "scan")
    graph = ir.Graph(list(ports.values()), results, nodes=nodes, opset_imports={"": 18}, name="main")
    proto = ir.to_proto(ir.Model(graph, ir_version=10))
    onnx.checker.check_model(proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    return [torch.from_numpy(y) for y in session.run(None, feeds)]


def apply(build, *rows):
    """One step, in which each row of the tensors is a row of the batch."""
    graph = Graph()
    values = build(*[graph.input(SEQUENCE, tuple(x.shape[1:]), DType(str(x.dtype)[6:])) for x in rows])
    scan = graph.finish([(SEQUENCE, value) for value in values])
    return [y[0] for y in run(scan, [x[None] for x in rows], 1, len(rows[0]))]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("is_padded_and_reversed", [False, True])
@pytest.mark.parametrize("make", ALL_BODIES)
def test_bodies_match_the_plain_loop(make, is_padded_and_reversed, dtype):
    body, live = make(), None
    if is_padded_and_reversed:
        live = torch.arange(4)[:, None] < torch.tensor([4, 0, 2])
    scan = body.scan(is_padded_and_reversed, is_padded_and_reversed, dtype)
    operands = body.operands(4, 3, dtype)
    if live is not None:
        for (role, *_), x in zip(body.inputs, operands, strict=True):
            if role is SEQUENCE and x.dtype is not torch.bool:
                x[~live] = NAN if x.is_floating_point() else 99
        operands.append(live)
    found = run(scan, operands, 4, 3)
    expected = body.loop(body.operands(4, 3), 4, 3, is_padded_and_reversed, live)
    tolerance = 1e-4 if any(node.dtype is DType.FLOAT32 for node in scan.nodes) else 1e-10
    for got, want, kind in zip(found, expected, scan.result_dtypes, strict=True):
        assert str(got.dtype) == f"torch.{kind.value}"
        assert_close(got.to(want.dtype), want, rtol=tolerance, atol=tolerance)


def test_half_storage_and_a_carry_that_starts_at_zero():
    body = gated()
    operands = body.operands(4, 3, torch.float16)
    operands[3].zero_()
    expected = body.loop([x.float() for x in operands], 4, 3)
    assert_close(run(body.scan(dtype=torch.float32), [*operands[:3], None, *operands[4:]], 4, 3), expected)


def test_groups():
    body = normalised()
    groups = [body.operands(4, 3), [x.cos() for x in body.operands(4, 3)]]
    expected = [torch.stack(each) for each in zip(*[body.loop(xs, 4, 3) for xs in groups], strict=True)]
    operands = [torch.stack(each) for each in zip(*groups, strict=True)]
    assert_close(run(body.scan(), operands, 4, 3, 2), expected)


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0)])
@pytest.mark.parametrize("make", [gated, normalised, scalar])
def test_no_steps_or_no_rows(make, steps, batch):
    body = make()
    scan, operands = body.scan(reverse=True), body.operands(steps, batch)
    expected = [torch.zeros(shape, dtype=torch.float64) for shape in scan.result_shapes(steps, batch)]
    for carry, position in scan.carries.items():
        expected[position] = operands[carry]
    assert_close(run(scan, operands, steps, batch), expected)


def test_carries_and_outputs_that_never_vary():
    def build(h, g):
        return h.full(2), h + g, h.full(3)

    step = lambda h, g: (torch.full_like(h, 2), h + g, torch.full_like(h, 3))  # noqa: E731
    body = Body([(CARRY, (5,)), (CARRY, (5,))], [CARRY, CARRY, SEQUENCE], build, step)
    assert_close(run(body.scan(), body.operands(4, 3), 4, 3), body.loop(body.operands(4, 3), 4, 3))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", [Op.EXPM1, Op.LOG1P, Op.ATAN, Op.ERF, Op.ERFC])
def test_functions_keep_their_relative_accuracy(op, dtype):
    sizes = torch.cat([torch.logspace(-30, 30, 241), torch.linspace(0, 8, 257), torch.tensor([INF, NAN])])
    x = torch.cat([sizes, -sizes]).to(dtype)
    (found,) = apply(lambda x: [x.apply(op)], x)
    info = torch.finfo(dtype)
    expected = getattr(torch, op.value)(x.double()).to(dtype)
    # The tail of erfc magnifies the rounding of x², which reaches 700.
    ulps = 8 if op is not Op.ERFC else 64 if dtype is torch.float32 else 512
    assert_close(found, expected, rtol=ulps * info.eps, atol=info.tiny, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_infinity_and_ties(dtype):
    x = torch.tensor(
        [[1, NAN, INF, 1, -INF], [NAN, 0, -0.0, NAN, 0], [-INF] * 5, [INF, 2, 2, -3, 2]], dtype=dtype
    )
    y = x.flip(0, 1)

    def build(x, y):
        return x.argsort(), x.max([0]), x.apply(Op.SIGN), x.apply(Op.MAXIMUM, y), x.apply(Op.MINIMUM, y)

    expected = [x.argsort(stable=True), x.amax(1, keepdim=True), x.sign(), x.maximum(y), x.minimum(y)]
    assert_close(apply(build, x, y), expected, equal_nan=True)
    (found,) = apply(lambda a, b: [a.recur(b)], x[3:], torch.ones_like(x[3:]))
    assert found.tolist() == [[1, 3, 7, -20, -39]]


def test_integers_are_exact_and_never_trap():
    numbers = torch.tensor([0, 1, -1, 7, -3, 2**31 + 5, 2**32 + 1, 2**62 + 1, -(2**55) - 3, -(2**63)])
    a, b = torch.meshgrid(numbers, numbers, indexing="ij")

    def build(a, b):
        extremes = a.apply(Op.MAXIMUM, b), a.apply(Op.MINIMUM, b), (a ^ b).max([0]), (a ^ b).argsort()
        return a.apply(Op.QUOTIENT, b), a.apply(Op.FMOD, b), a * b, (a ^ b).sum([0]), *extremes

    quotient, remainder, *others = apply(build, a.contiguous(), b.contiguous())
    extremes = a.maximum(b), a.minimum(b), (a ^ b).amax(1, True), (a ^ b).argsort(stable=True)
    assert_close(others, [a * b, (a ^ b).sum(1, True), *extremes], rtol=0, atol=0)
    assert torch.equal(quotient[:, 2], -numbers)
    assert torch.equal(quotient[:, 3:], a[:, 3:].div(b[:, 3:], rounding_mode="trunc"))
    assert torch.equal(remainder[:, 1:], (a - quotient * b)[:, 1:])


def test_matrices_that_do_not_suit():
    a = torch.tensor([[[1.0, 2], [2, 4]], [[0, 0], [0, 1]], [[0, 1], [3, 0]]], dtype=torch.float64)

    def build(a):
        return *[a.graph.add(op, [a]) for op in (Op.DETSIGN, Op.LOGDET, Op.CHOLESKY)], a.solve(
            a + 1, Form.GENERAL
        )

    sign, logarithm, factor, solution = apply(build, a)
    assert_close((sign.flatten(), logarithm.flatten()), tuple(a.slogdet()))
    assert factor.isnan().any((1, 2)).all()
    assert solution.isfinite().all((1, 2)).tolist() == [False, False, True]


# For each op that is not elementwise, a use of it on (4, 4) values `x` and `y`, an invariant and an index.
USES = {
    Op.BROADCAST: lambda x, y, w, i: ([x.reshape((1, 4, 4))], (2, 4, 4)),
    Op.RESHAPE: lambda x, y, w, i: ([x], (2, 8)),
    Op.TRANSPOSE: lambda x, y, w, i: ([x], (1, 0)),
    Op.SLICE: lambda x, y, w, i: ([x], (1, 1, 4, 2)),
    Op.JOIN: lambda x, y, w, i: ([x, w, y], (1,)),
    **dict.fromkeys([Op.SUM, Op.MAX], lambda x, y, w, i: ([x], (0, 1))),
    Op.MATMUL: lambda x, y, w, i: ([x, w], (1,)),
    Op.TAKE: lambda x, y, w, i: ([w, i], ()),
    Op.OUTER: lambda x, y, w, i: ([x, y], (0,)),
    Op.PUT: lambda x, y, w, i: ([x.reshape((16, 1)), i.reshape((16,))], (3,)),
    Op.GATHER: lambda x, y, w, i: ([x, i], ()),
    Op.SCATTER: lambda x, y, w, i: ([x, i], (3,)),
    Op.OVERWRITE: lambda x, y, w, i: ([w, i, y], ()),
    Op.RECUR: lambda x, y, w, i: ([x, y], (1,)),
    Op.BMM: lambda x, y, w, i: ([x, w], ()),
    Op.SOLVE: lambda x, y, w, i: ([x, y], (Form.GENERAL,)),
    Op.CHOLESKY: lambda x, y, w, i: ([x.graph.add(Op.BMM, [x, x.graph.add(Op.TRANSPOSE, [x], (1, 0))])], ()),
    **dict.fromkeys([Op.ARGSORT, Op.LOGDET, Op.DETSIGN], lambda x, y, w, i: ([x], ())),
}
# The schedule removes these, so no backend sees them.
ONLY_SHAPE_DERIVATIVES = {Op.DETACH, Op.ALIAS, Op.CUSTOM, Op.GUARD}


def sample(dtype, op):
    x = torch.randn(2, 3, 4, 4, dtype=torch.float64)
    if not dtype.is_float:
        return (3 * x).long() if dtype is DType.INT64 else x > 0
    if op in ELEMENTWISE - {Op.CAST}:
        special = torch.tensor([0, -0.0, 1, -1, 2, INF, -INF, NAN, 1e-9, -30, 30, 200], dtype=x.dtype)
        x[0] = special[torch.randperm(48) % 12].view(3, 4, 4)
    return (x + 4 * torch.eye(4) * (op in ON_MATRICES)).to(TORCH_DTYPES[dtype])


@pytest.mark.parametrize("op", [op for op in Op if op not in {Op.INPUT, Op.CONST, *ONLY_SHAPE_DERIVATIVES}])
def test_every_op_runs_in_every_dtype_that_it_takes(op):
    """A new op fails here until it has a form, and ONNX Runtime a kernel for each part of that."""
    torch.manual_seed(0)
    for dtype in sorted(SIGNATURES[op].domain):
        graph = Graph()
        x, y, w = [graph.input(role, (4, 4), dtype) for role in (SEQUENCE, SEQUENCE, Role.INVARIANT)]
        index = graph.input(SEQUENCE, (4, 4), DType.INT64)
        if op is Op.CAST:
            uses = [([x], (target,)) for target in DType if target is not dtype]
        elif op in ELEMENTWISE:
            uses = [([index > 1, x, y] if op is Op.WHERE else [x, y][: len(SIGNATURES[op].takes)], ())]
        else:
            uses = [USES[op](x, y, w, index)]
        role = Role.INVARIANT if op in TERMS else SEQUENCE
        scan = graph.finish([(role, graph.add(op, args, attrs)) for args, attrs in uses])
        operands = [*[sample(dtype, op) for _ in "xy"], sample(dtype, op)[0, 0], sample(DType.INT64, op)]
        with anyorder.backend("eager"):
            expected = launch(scan, operands, 2, 3)
        tolerance = 1e-5 if dtype is DType.FLOAT32 else 1e-12
        assert_close(run(scan, operands, 2, 3), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("group", GROUPS)
def test_fused_torch_ops_match_the_plain_loop(group, dtype, monkeypatch):
    w, launches = closed_over(7, dtype), []

    def in_onnx_runtime(scan, operands, steps, batch, rows_first):
        launches.append(scan)
        return run(scan, [x.contiguous() for x in operands], steps, batch)

    def step(h, x):
        return 0.5 * h + x, [use(h, x, w) for use in GROUPS[group].values()]

    monkeypatch.setattr("anyorder._lowering.program.launch", in_onnx_runtime)
    h, xs = randn(7, 6, dtype=dtype), randn(2, 7, 6, dtype=dtype)
    with torch.no_grad():
        _, found = anyorder.scan(step, h, xs)
        monkeypatch.undo()
        expected = step(0.5 * h + xs[0], xs[1])[1]
    assert len(launches) == 1
    tolerance = 1e-4 if dtype is torch.float32 else 1e-9
    assert_close([y[1] for y in tree_leaves(found)], tree_leaves(expected), rtol=tolerance, atol=tolerance)
