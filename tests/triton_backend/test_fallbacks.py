"""What happens when a kernel cannot be made, or is wrong."""

import contextlib
import sys
import warnings

import pytest
import torch
from support.bodies import CARRY, SEQUENCE, WEIGHT, Body, gated, normalised, scalar

import anyorder
from anyorder._backends import triton as backend
from anyorder._backends.eager import EagerKernel
from anyorder._backends.kernel import Extent, Unsupported
from anyorder._backends.triton import expressions, kernel, toolchain
from anyorder._bridge import choice
from anyorder._ir.ops import DType, Op
from anyorder._transforms.schedule import schedule

# These tests choose the backend themselves.
pytestmark = pytest.mark.cpu_only
CPU = torch.device("cpu")


@pytest.fixture
def as_on_a_gpu(monkeypatch, fresh_kernels):
    """CPU tensors go to Triton unasked and are guarded, as CUDA tensors are."""

    def compile_guarded(schedule, device):
        return kernel.TritonKernel(schedule, device, toolchain.toolchain_for(device), guarded=True)

    monkeypatch.setitem(choice._USUAL, "cpu", "triton")
    monkeypatch.setattr(backend, "compile_kernel", compile_guarded)


def right_launch(body, **options):
    """Runs the body, checks it against the loop, and returns what ran."""
    operands = body.operands(3, 2)
    report = anyorder.explain(body.fused, body.operands(3, 2, torch.float32), 3, 2, **options)
    expected = [x.float() if x.is_floating_point() else x for x in body.loop(operands, 3, 2, **options)]
    torch.testing.assert_close(report.result, expected)
    (launch,) = report.launches
    return launch


def assert_falls_back(body, reason, **options):
    with pytest.warns(anyorder.FallbackWarning, match=reason) as caught:
        launches = [right_launch(body, **options) for _ in range(2)]
    assert len(caught) == 1
    assert all(launch.backend == "eager" and reason in launch.reason for launch in launches)


def test_a_right_kernel_is_checked_once_and_draws_no_random_numbers(as_on_a_gpu, monkeypatch):
    state = torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("error", anyorder.FallbackWarning)
        assert right_launch(normalised(5)).backend == "triton"
        monkeypatch.delattr(kernel, "check_against_eager")
        assert right_launch(normalised(5)).backend == "triton"
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("op", "wrong"),
    [(Op.TANH, "libdevice.tanh({0}) * 1.01"), (Op.SQRT, "libdevice.sqrt(-{0})"), (Op.WHERE, "{1} + 0 * {2}")],
    ids=["slightly off", "NaN", "mask ignored"],
)
def test_the_guard_catches_a_wrong_op(op, wrong, as_on_a_gpu, monkeypatch):
    monkeypatch.setitem(expressions.ELEMENTWISE_SOURCE, op, wrong)
    live = torch.tensor([[1, 1], [0, 1], [1, 0]], dtype=torch.bool)
    assert_falls_back(normalised(5), "disagreed with the eager backend", live=live)


@pytest.mark.parametrize(("op", "wrong"), [(Op.OR, "{0} ^ {1}"), (Op.AND, "{0}"), (Op.LE, "{0} < {1}")])
def test_the_guard_catches_a_wrong_op_on_integers_and_booleans(op, wrong, as_on_a_gpu, monkeypatch):
    """One wrong bit in a large count is far within any tolerance for floats."""

    def build(count, flag, a, b):
        return count + 2**40 + (a | b), flag & (a <= b)

    monkeypatch.setitem(expressions.ELEMENTWISE_SOURCE, op, wrong)
    integers, booleans = ((3,), DType.INT64), ((3,), DType.BOOL)
    ports = [(CARRY, *integers), (SEQUENCE, *booleans), (SEQUENCE, *integers), (SEQUENCE, *integers)]
    monkeypatch.setattr(kernel, "in_chunks_if_affine", lambda scan, body, target: body)  # A shorter trial.
    assert_falls_back(Body(ports, [CARRY, SEQUENCE], build, build), "disagreed with the eager backend")


@pytest.mark.parametrize(("error", "is_right"), [(2e-7, True), (1e-2, False)])
def test_the_guard_judges_a_state_that_would_blow_up_on_smaller_numbers(error, is_right):
    """On the first samples, most of this state passes the largest float32."""
    body = Body(
        [(WEIGHT, (64,)), (CARRY, (64,)), (SEQUENCE, (64,))],
        [CARRY, SEQUENCE],
        lambda w, h, x: [h * (abs(w) * 12) + x] * 2,
        None,
    )
    plan = schedule(body.scan(dtype=torch.float32))

    def nudged(operands, extent):
        results = EagerKernel(plan)([x * (1 + error) for x in operands], extent)
        assert all(result.abs().max() < 10 for result in results)
        return results

    with contextlib.nullcontext() if is_right else pytest.raises(Unsupported, match="disagreed"):
        kernel.check_against_eager(nudged, plan, False, CPU, Extent(100, 2))


def test_the_guard_catches_a_graph_that_replays_nothing(as_on_a_gpu, small_chip, monkeypatch):
    monkeypatch.setattr(toolchain.Interpreter, "record", lambda self, work: work() or (lambda: None))
    assert_falls_back(gated(3, 2), "disagreed with the eager backend")


def test_the_guard_catches_a_kernel_that_does_not_launch(as_on_a_gpu, monkeypatch):
    monkeypatch.setitem(expressions.ELEMENTWISE_SOURCE, Op.TANH, "tl.missing({0})")
    assert_falls_back(gated(3, 2), "failed on its first use")


def test_a_kernel_that_does_not_build(as_on_a_gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(expressions.ELEMENTWISE_SOURCE, Op.TANH, "tl.missing({0})")
    monkeypatch.setattr(toolchain, "toolchain_for", lambda device: toolchain.Gpu(80, 2**16))
    assert_falls_back(gated(3, 2), "could not build a kernel")


def test_a_forced_backend_raises_where_the_guard_fails(as_on_a_gpu, monkeypatch):
    monkeypatch.setitem(expressions.ELEMENTWISE_SOURCE, Op.TANH, "{0}")
    with anyorder.backend("triton"), pytest.raises(RuntimeError, match="disagreed"):
        right_launch(gated(3, 2))


def test_a_first_use_inside_the_callers_graph_runs_no_unchecked_kernel(monkeypatch, launches):
    monkeypatch.setattr(toolchain.Interpreter, "queue", lambda self: None)
    body = gated(3, 2)
    guarded = kernel.TritonKernel(schedule(body.scan()), CPU, toolchain.Interpreter(), True)
    operands = body.operands(3, 2)
    torch.testing.assert_close(guarded(operands, Extent(3, 2)), body.loop(operands, 3, 2))
    assert not launches


def test_a_fault_in_our_own_imports_is_not_taken_for_a_missing_triton(monkeypatch):
    monkeypatch.delattr(kernel, "TritonKernel")
    with pytest.raises(ImportError, match="TritonKernel"):
        backend.compile_kernel(schedule(scalar().scan()), CPU)


def test_cpu_tensors_need_the_interpreter(monkeypatch, fresh_kernels):
    monkeypatch.delenv("TRITON_INTERPRET")
    with anyorder.backend("triton"), pytest.raises(RuntimeError, match="CUDA tensors, or TRITON_INTERPRET=1"):
        right_launch(scalar())


def test_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, toolchain.__name__)
    with pytest.raises(Unsupported, match="or later did not load"):
        backend.compile_kernel(schedule(scalar().scan()), CPU)
