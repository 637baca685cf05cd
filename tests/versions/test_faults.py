"""A bug is planted in each stage of the compiler. The program must still give the loop's results."""

import itertools
import signal
import warnings
from types import FunctionType
from unittest import mock

import pytest
import torch
from support.fusing import assert_alike, observe

import anyorder
from anyorder._backends import cpu
from anyorder._backends.cpu.launcher import CpuKernel
from anyorder._bridge import derivatives
from anyorder._bridge.faults import Fault, never_fails
from anyorder._functional import linear
from anyorder._ir.ops import Op
from anyorder._lowering.rows import Rows
from anyorder._tracing.purity.frames import Frame
from anyorder._tracing.recording.recorder import Recorder
from anyorder._transforms import rules

pytestmark = pytest.mark.cpu_only

# What a fault leaves in the compiler's caches must meet no other test.
WIDTHS = itertools.count(137)


def bug(*args, **kwargs):
    raise KeyError("planted")


STAGES = {
    "watching": lambda: mock.patch.object(Frame, "run", bug),
    "recording": lambda: mock.patch.object(Recorder, "note", bug),
    "lowering": lambda: mock.patch.object(Rows, "restate", bug),
    "deriving": lambda: mock.patch.dict(rules.REVERSE, {Op.MUL: {0: bug, 1: bug}}),
    "deriving in the backward": lambda: mock.patch.object(derivatives, "vjp", never_fails(bug)),
    "generating": lambda: mock.patch.object(cpu, "compile_kernel", bug),
    "generating for a size": lambda: mock.patch.object(CpuKernel, "_plan", bug),
}


@pytest.fixture
def as_a_user(monkeypatch):
    monkeypatch.delenv("ANYORDER_RAISE_FAULTS")


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def loop(xs, h, w):
    ys = []
    for x in xs:
        h = torch.tanh(h * w + x) + h.detach().sin()
        ys.append(h)
    return torch.stack(ys)


def scanned(xs, h, w):
    return anyorder.scan(lambda h, x: (torch.tanh(h * w + x) + h.detach().sin(),) * 2, h, xs)[1]


def programs(kind):
    """Ours, the oracle, and their arguments."""
    width = next(WIDTHS)
    if kind != "layer":
        args = randn(64, 2, width), randn(2, width), randn(width)
        # A loop that has failed in another test would be left alone for some calls.
        unseen = FunctionType(loop.__code__.replace(), globals())
        return anyorder.fuse(unseen) if kind == "fuse" else scanned, loop, args
    ours, theirs = anyorder.nn.GRU(width, 3).double(), torch.nn.GRU(width, 3).double()
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs, (randn(6, 2, width),)


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", anyorder.FallbackWarning)
        result = function()
    return result, [str(each.message) for each in caught if each.category is anyorder.FallbackWarning]


@pytest.mark.usefixtures("as_a_user")
@pytest.mark.parametrize(
    ("kind", "stage"),
    [pair for pair in itertools.product(["scan", "fuse", "layer"], STAGES) if pair != ("layer", "watching")],
)
def test_the_program_goes_on_and_asks_for_a_report(kind, stage):
    ours, oracle, args = programs(kind)
    with STAGES[stage]():
        found, said = warnings_of(lambda: [observe(ours, args, 2) for _ in range(2)])
    for each in found:
        assert_alike(each, observe(oracle, args, 2), 1e-9)
    (message,) = said
    assert "bug in anyorder, KeyError" in message
    assert "please report it" in message


@pytest.mark.parametrize("stage", STAGES)
def test_in_these_tests_a_fault_is_a_failure(stage):
    ours, _, args = programs("scan")
    with STAGES[stage](), pytest.raises((KeyError, Fault), match="planted"):
        observe(ours, args, 1)


@pytest.mark.usefixtures("as_a_user")
def test_a_forced_backend_raises():
    ours, _, args = programs("scan")
    with STAGES["lowering"](), anyorder.backend("cpu"), pytest.raises(RuntimeError, match="bug in anyorder"):
        ours(*args)


@pytest.mark.usefixtures("as_a_user")
def test_an_exact_scan_goes_on():
    x = randn(3, 7)
    with mock.patch.object(linear, "_program", never_fails(bug)):
        found, said = warnings_of(lambda: observe(lambda x: anyorder.cumprod(x, 1, reverse=True), [x], 2))
    assert_alike(found, observe(lambda x: x.flip(1).cumprod(1).flip(1), [x], 2), 1e-9)
    assert len(said) == 1


@pytest.mark.usefixtures("as_a_user")
@pytest.mark.parametrize("first_to_fail", [0, 1])
def test_autograd_takes_over_at_any_order_with_padding_and_hazards(first_to_fail):
    width, lengths = next(WIDTHS), torch.tensor([5, 2, 0])

    def step(h, x, w):
        return torch.log(1 + (h @ w + x) ** 2)

    def ours(xs, h, w):
        return anyorder.scan(lambda h, x: (step(h, x, w),) * 2, h, xs, lengths=lengths, reverse=True)

    def oracle(xs, h, w):
        ys = []
        for t in reversed(range(len(xs))):
            live, new = (t < lengths)[:, None], step(h, xs[t], w)
            h, ys = torch.where(live, new, h), [new * live, *ys]
        return h, torch.stack(ys)

    calls, vjp = itertools.count(), derivatives.vjp
    args = randn(5, 3, width), randn(3, width), (randn(width, width) / width).detach().requires_grad_()
    failing = never_fails(lambda *given: (bug if next(calls) >= first_to_fail else vjp)(*given))
    with mock.patch.object(derivatives, "vjp", failing):
        found, said = warnings_of(lambda: observe(ours, args, 2))
    assert_alike(found, observe(oracle, args, 2), 1e-9)
    assert len(said) == 1


@pytest.mark.usefixtures("as_a_user")
def test_the_users_own_mistake_is_raised_with_no_warning():
    with pytest.raises((TypeError, ValueError), match="carry"):
        anyorder.scan(lambda h, x: (h[:, :1], None), torch.zeros(2, 3), torch.ones(4, 2, 3))


@pytest.mark.usefixtures("as_a_user")
def test_an_exception_from_a_signal_handler_is_not_swallowed():
    def stop(number, frame):
        raise LookupError("time is up")

    ours, _, args = programs("scan")
    before = signal.signal(signal.SIGINT, stop)
    try:
        interrupted = mock.patch.object(cpu, "compile_kernel", lambda _: signal.raise_signal(signal.SIGINT))
        with interrupted, pytest.raises(LookupError, match="time is up"):
            ours(*args)
    finally:
        signal.signal(signal.SIGINT, before)
