"""Past each stated limit comes a fallback or a refusal, and users' names never become code."""

import re
from pathlib import Path

import pytest
import torch
from support.layer_loops import twins
from support.machine import forgetting_kernels
from support.nesting import assert_same_derivatives
from support.steps import assert_matches_loop, loop, randn

import anyorder
from anyorder._backends.cpu import limits as cpu_limits
from anyorder._backends.cpu import row_work
from anyorder._backends.cpu.target import Target
from anyorder._bridge import choice
from anyorder._bridge import derivatives as deriving
from anyorder._ir import limits
from anyorder._tracing.recording.recorder import Recorder


def repeated(op, count):
    def step(h, x):
        for _ in range(count):
            h = op(h, x)
        return h, None

    return step


def assert_falls_back(step, width, backend, reason):
    init, xs = torch.rand(1, width), torch.rand(1, 1, width)
    with pytest.warns(anyorder.FallbackWarning, match=reason):
        report = anyorder.explain(anyorder.scan, step, init, xs)
    assert [each.backend for each in report.launches] == [backend]
    torch.testing.assert_close(report.result, loop(step, init, xs))


def test_a_step_of_too_many_ops_runs_as_a_plain_loop():
    assert_falls_back(repeated(torch.sub, 5_001), 3, "loop", "more than 5,000 ops")


@pytest.mark.parametrize("op", [torch.sub, lambda h, x, w=torch.ones(3): h + w.exp()])  # noqa: B008
def test_a_huge_step_is_not_recorded_to_its_end(op, monkeypatch):
    calls, note = [], Recorder.note
    monkeypatch.setattr(Recorder, "note", lambda *args: calls.append(None) or note(*args))
    assert_falls_back(repeated(op, 3 * limits.MOST_TRACED_OPS), 3, "loop", "more than 5,000 ops")
    assert len(calls) <= limits.MOST_RECORDED_OPS


def test_a_chain_of_ops_deeper_than_pythons_stack_is_fused():
    assert_matches_loop(repeated(lambda h, x: x - h, 3001), randn(2, 3), randn(2, 2, 3), order=1)


@pytest.mark.parametrize(
    ("op", "count", "reason"),
    [
        (lambda h, x, matrix=torch.eye(3): h @ matrix, 801, "more than 800 matrix products"),  # noqa: B008
        (lambda h, x: h.cos(), 129, "more than 128 sines and cosines"),
        (lambda h, x: h.sigmoid(), 1501, "more than 1,500 functions"),
    ],
)
def test_a_step_that_would_be_slow_to_compile_runs_on_the_eager_backend(op, count, reason):
    assert_falls_back(repeated(op, count), 3, "eager", reason)


def test_a_derivative_of_too_many_ops_runs_on_the_eager_backend(monkeypatch):
    monkeypatch.setattr(choice, "MOST_COMPILED_OPS", 15)
    step, init, xs = repeated(lambda h, x: (h * x).tanh(), 4), randn(2, 3), randn(2, 2, 3)
    with (
        forgetting_kernels(),
        pytest.warns(anyorder.FallbackWarning, match="derivative has more than 15 ops"),
    ):
        report = anyorder.explain(assert_matches_loop, step, init, xs, backend=None, order=1)
    assert [each.backend for each in report.launches] == ["cpu", "eager"]


def test_a_position_that_float32_cannot_hold_is_exact():
    xs = torch.zeros(1, 1, 2**24 + 2)
    xs[..., -1] = 1
    with anyorder.backend("cpu"):
        assert anyorder.scan(lambda _, x: ((), x.argmax(1)), (), xs)[1].item() == 2**24 + 1


def test_a_million_features_are_fused():
    def step(h, x):
        return (h * x).tanh() - x.mean(1, keepdim=True), None

    assert_matches_loop(step, randn(1, 10**6), randn(2, 1, 10**6), order=1)


def test_a_step_of_many_loops_is_cut_into_functions():
    step = repeated(
        lambda h, x: (h - h.mean(1, keepdim=True) * x).cumsum(1).tanh(), row_work._MOST_LOOPS_IN_PLACE // 2
    )
    assert_matches_loop(step, randn(2, 3), randn(2, 2, 3), order=1)


@pytest.mark.full_length
def test_an_lstm_at_order_six():
    ours, theirs = twins("LSTM", 3)
    x = randn(2, 2, 3)
    assert_same_derivatives(lambda: ours(x)[0], [x], lambda: theirs(x)[0], order=6)


@pytest.mark.parametrize("mode", [torch.func.jacrev, torch.func.jacfwd])
def test_a_high_order_of_a_large_body_is_refused(mode, monkeypatch):
    monkeypatch.setattr(deriving, "MOST_DERIVED_OPS", 5)

    def derivative(order):
        if order == 0:
            return lambda x: anyorder.scan(lambda h, x: ((h + x).cos(), None), torch.zeros(1), x.view(1, 1))[
                0
            ]
        return mode(derivative(order - 1))

    with anyorder.backend("eager"):
        assert derivative(4)(torch.tensor(0.0)).item() == pytest.approx(1)
        with pytest.raises(RuntimeError, match="cannot take a derivative of order 5"):
            derivative(5)(torch.tensor(0.0))


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    numbers = [value for name, value in vars(limits).items() if name.startswith(("MOST", "LARGEST"))]
    numbers += [most for _, most in cpu_limits.MOST_OF_A_KIND.values()]
    assert {f"{number:,}" for number in numbers} <= set(re.findall(r"\| ([\d,]+) \|", page))


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_names_from_users_code_never_reach_generated_source(backend, monkeypatch):
    name, sources = 'intruder"\n}; raise SystemExit #', []
    if backend == "cpu":
        owner, method, text = Target, "emit_object", str
    else:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        owner, method, text = (
            pytest.importorskip("anyorder._backends.triton.toolchain").Interpreter,
            "build",
            repr,
        )
    build = getattr(owner, method)
    monkeypatch.setattr(
        owner, method, lambda self, source: sources.append(text(source)) or build(self, source)
    )
    intruder_weight = randn(3)

    def intruder(intruder_state, intruder_input):
        intruder_value = intruder_state[name] * intruder_weight + intruder_input[name]
        return {name: intruder_value}, {name: intruder_value.tanh()}

    intruder.__name__ = intruder.__qualname__ = name
    with forgetting_kernels():
        assert_matches_loop(intruder, {name: randn(2, 3)}, {name: randn(2, 2, 3)}, backend=backend, order=1)
    assert sources and not any("intruder" in source for source in sources)
