"""torch.compile, against the eager result, which the other tests hold to independent oracles."""

import functools
import itertools
import random
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.capturing import MODELS, Calls, assert_same_as_eager, model, sequence, values_and_gradients
from support.layer_kinds import WIDTH
from support.machine import only_in_full
from support.steps import loop
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import anyorder
from anyorder import FallbackWarning


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True, **options})


# Free sizes are slow to compile, so these stand for the others. test_export.py frees them in every model.
WITH_FREE_SIZES = ["masked LSTM", "GRUCell", "MinGRU", "reflected", "sizes_and_rows", "exact_scans"]
OTHERS = [name for name in MODELS if name not in WITH_FREE_SIZES]


@pytest.mark.parametrize("name", OTHERS)
def test_dynamo_takes_every_model_whole(name):
    module, x = model(name), sequence(4, 3)
    assert_close(compiled(module, backend="eager")(x), module(x))


@pytest.mark.parametrize("name", [*WITH_FREE_SIZES, *only_in_full(*OTHERS)])
def test_one_graph_serves_every_length_and_batch(name):
    module = model(name)
    fast = compiled(module, dynamic=True)
    assert_same_as_eager(fast, module, sequence(7, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(fast, module, sequence(9, 5))


@pytest.mark.parametrize("name", ["LSTM", "reflected"])
def test_static_graphs_do_not_grow_with_the_length(name):
    sizes = []

    def measure(graph, _):
        sizes.append(len(graph.graph.nodes))
        return graph

    module = model(name)
    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=measure)
    for steps in (4, 40):
        assert_same_as_eager(compiled(module, backend=backend, dynamic=False), module, sequence(steps, 3))
    assert sizes[:2] == sizes[2:]


def test_inductor():
    """The settings spare the slow builds that find the processor's vectors and precompile a header."""

    def together(m, x):
        y, _ = anyorder.scan(lambda h, x: (torch.tanh(h @ m.w + x),) * 2, x[0], m.sru(m.lstm(x)[0])[0])
        return anyorder.cumprod(y, -1).view(-1)

    module = Calls(together)
    module.lstm, module.sru = model("LSTM"), anyorder.nn.SRU(WIDTH, WIDTH, 1)
    fast = compiled(module, backend="inductor", dynamic=True)
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        assert_same_as_eager(fast, module, sequence(7, 3))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same_as_eager(fast, module, sequence(9, 5))


def test_a_batch_as_large_as_the_width():
    module = model("sizes_and_rows")
    fast = compiled(module, dynamic=True)
    for batch in (WIDTH, 3):
        assert_same_as_eager(fast, module, sequence(4, batch))


def test_a_step_that_names_its_batch_size_is_still_fused():
    module = Calls(lambda m, x: anyorder.scan(lambda h, x: ((h @ m.w + x).view(3, -1), h), x[0], x))
    assert_same_as_eager(compiled(module, dynamic=True), module, sequence(4, 3))


def test_python_floats_may_change_more_often_than_dynamo_recompiles():
    def decay(x, rate):
        return anyorder.scan(lambda h, x: (rate * h + x, h), x[0], x)

    fast, x = compiled(decay), sequence(4, 3).detach()
    for rate in range(11):
        assert_close(fast(x, rate / 16 + 0.1), decay(x, rate / 16 + 0.1))


def test_dropout_draws_for_each_step_and_call_and_the_backward_uses_the_same():
    fast = compiled(lambda x: anyorder.scan(lambda h, x: (h, F.dropout(x, 0.5)), x[0], x)[1], dynamic=True)
    x = torch.ones(20, 9, WIDTH, requires_grad=True)
    y = fast(x)
    assert y.unique().tolist() == [0, 2]
    assert not y[0].equal(y[1])
    assert not y.equal(fast(x))
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_layers_with_dropout_draw_what_they_do_in_eager_mode():
    layers = torch.nn.ModuleList(
        [
            anyorder.nn.SRU(WIDTH, WIDTH, dropout=0.3, rnn_dropout=0.3),
            anyorder.nn.IndRNN(WIDTH, WIDTH, zoneout=0.3, recurrent_dropout=0.3),
        ]
    )

    def both(x):
        return layers[1](layers[0](x)[0])

    results = []
    for function in (both, compiled(both)):
        torch.manual_seed(1)
        results.append(values_and_gradients(function, sequence(4, 3), layers.parameters()))
    assert_close(*results)


def test_a_step_that_cannot_be_fused_is_unrolled_with_a_warning():
    def step(h, x):
        return h + x + torch.special.bessel_j0(h.detach()), h

    x = sequence(4, 3)
    with pytest.warns(FallbackWarning, match="bessel_j0"):
        actual = compiled(lambda x: anyorder.scan(step, x[0], x))(x)
    assert_close(actual, loop(step, x[0], x))


def test_a_step_that_mixes_rows_is_fused_for_each_batch_size():
    module = Calls(lambda m, x: anyorder.scan(lambda h, x: (x + h - h.mean(0), h), x[0], x))
    fast = compiled(module, dynamic=True)
    for batch in (3, 5):
        assert_same_as_eager(fast, module, sequence(4, batch))


def test_a_draw_from_the_state_leaves_the_batch_free():
    module = Calls(lambda m, x: anyorder.scan(lambda h, x: (h, x.exp().multinomial(1)), x[0], x)[1])
    program = torch.export.export(module, (sequence(4, 3),), dynamic_shapes=[{1: torch.export.Dim("rows")}])
    assert set(program.module()(torch.zeros(4, 99, WIDTH)).unique().tolist()) == set(range(WIDTH))


def test_a_draw_by_shape_differs_by_step_and_row_for_any_batch():
    fast = compiled(
        lambda x: anyorder.scan(lambda h, x: (h, x + torch.rand(h.shape)), x[0], x)[1], dynamic=True
    )
    for batch in (3, 5):
        assert fast(torch.zeros(4, batch, WIDTH)).unique().numel() == 4 * batch * WIDTH


def counting():
    clock = types.SimpleNamespace(t=0)

    def rate():
        clock.t += 1
        return clock.t

    return rate


def appending():
    seen = []
    return lambda: seen.append(None) or len(seen)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda: random.uniform(1, 2),
        lambda: functools.partial(random.Random(0).uniform, 1, 2),
        lambda: lambda: float(np.random.rand()),
        lambda: functools.partial(next, itertools.count(1)),
        lambda: functools.partial(next, iter([1, 2, 3, 4])),
        counting,
        appending,
    ],
)
def test_python_state_moves_on_at_every_step(make):
    rate, x = make(), torch.ones(4, 1, dtype=torch.float64)
    fast = compiled(lambda x: anyorder.scan(lambda h, x: (h, x * rate()), x[0], x)[1], fullgraph=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)  # Dynamo makes NumPy's draws PyTorch's, which fuse.
        assert fast(x).unique().numel() == 4


def test_a_step_that_changes_a_tensor_outside_does_so_at_every_step():
    count = torch.zeros(())

    def step(h, x):
        count.add_(1)
        return h + x * count, None

    with pytest.warns(FallbackWarning, match="outside itself"):
        final, _ = compiled(lambda x: anyorder.scan(step, x[0], x))(torch.ones(4, 3))
    assert count == 4
    assert final.eq(11).all()


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def test_a_custom_backward_is_kept_for_a_carry_that_starts_as_a_constant():
    def neuron(voltage, x):
        return 0.9 * voltage + x - Spike.apply(voltage), None

    x, voltage = sequence(4, 3), torch.zeros(3, WIDTH)
    with pytest.warns(FallbackWarning, match="autograd.Function") as caught:
        final, _ = compiled(lambda x: anyorder.scan(neuron, voltage, x))(x)
    assert "\n" not in str(caught[0].message)
    for row in x:
        voltage, _ = neuron(voltage, row)
    assert_close(*[torch.autograd.grad(result.sum(), x) for result in (final, voltage)])


def delayed(x, **options):
    """Its outputs depend on x only from the third step."""
    zeros = torch.zeros_like(x[0])
    return anyorder.scan(lambda h, x: ((h[1], h[0] + x), h[0]), (zeros, zeros), x, **options)[1]


def restarted(x):
    return delayed(x.detach(), reset=x[..., 0] > 0, reset_state=(x[0], x[1]))


@pytest.mark.parametrize("run", [delayed, restarted])
def test_results_have_the_derivatives_that_only_later_steps_give(run):
    def spikes(x):
        return Spike.apply(run(x))

    def tangent(x):
        return torch.func.jvp(run, (x,), (x.cos(),))[1]

    x = sequence(4, 3)
    assert_close(values_and_gradients(compiled(spikes), x, []), values_and_gradients(spikes, x, []))
    assert_close(compiled(tangent)(x.detach()), tangent(x.detach()))


def test_results_of_constants_need_no_gradient():
    assert not compiled(lambda x: (y := delayed(x), y.requires_grad))(sequence(4, 3).detach())[1]


def test_indices_are_checked_when_the_graph_runs():
    fast = compiled(lambda h, index: anyorder.scan(lambda h, i: (h, h.gather(1, i)), h, index)[1])
    h, index = torch.randn(3, WIDTH), torch.randint(WIDTH, (4, 3, 1))
    assert_close(fast(h, index), h.expand(4, -1, -1).gather(2, index))
    with pytest.raises(RuntimeError, match="from 0 to 5"):
        fast(h, index + WIDTH)


def test_without_fullgraph_a_step_that_dynamo_cannot_trace_runs_as_in_eager_mode():
    untraceable = torch.compiler.disable(lambda h: h.tanh())
    module = Calls(lambda m, x: anyorder.scan(lambda h, x: (untraceable(h @ m.w + x), h), x[0], x * 2))
    assert_same_as_eager(compiled(module, fullgraph=False), module, sequence(4, 3))


def test_without_allow_rnn_the_layers_run_as_in_eager_mode():
    module, counter, x = model("LSTM"), CompileCounterWithBackend("aot_eager"), sequence(4, 3)
    with torch._dynamo.config.patch(allow_rnn=False):

        @torch.compile(backend=counter)
        def step(x):
            module(x)[0].sum().backward()

        step(x)
        assert_close(x.grad, torch.autograd.grad(module(x)[0].sum(), x)[0])
        assert_same_as_eager(compiled(module, fullgraph=False), module, x)
    assert counter.frame_count <= 1


def test_packed_input():
    layer = model("GRU")
    packed = torch.nn.utils.rnn.pack_padded_sequence(sequence(4, 3).detach(), [2, 4, 1], enforce_sorted=False)
    assert_close(compiled(layer)(packed), layer(packed))


def test_backend_and_explain_apply_when_compiled_code_runs():
    fast, x = compiled(model("RNN")), sequence(4, 3)
    (launch,) = anyorder.explain(fast, x).launches
    assert (launch.backend, launch.saved) == ("cpu", anyorder.explain(model("RNN"), x).launches[0].saved)
    with anyorder.backend("eager"):
        assert [launch.backend for launch in anyorder.explain(fast, x).launches] == ["eager"]


def test_recompute_says_that_it_has_no_effect():
    module = model("RNN")
    with anyorder.recompute(2), pytest.warns(FallbackWarning, match="no effect on compiled code"):
        assert_same_as_eager(compiled(module), module, sequence(4, 3))


def through_a_helper(h):
    return getattr(2 * h, "requires_grad", None)


QUESTIONS = {
    "requires_grad": lambda h, start: h.requires_grad,
    "through a helper": lambda h, start: through_a_helper(h),
    "is": lambda h, start: h is start,
    "is not": lambda h, start: start is not h,
    "is_leaf": lambda h, start: h.is_leaf,
    "Parameter": lambda h, start: isinstance(h, torch.nn.Parameter),
}


@pytest.mark.filterwarnings("ignore::anyorder.FallbackWarning")
@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_about_the_carry_gets_the_loops_answer_at_each_step(name):
    start, ask = torch.nn.Parameter(torch.ones(3, 2), requires_grad=False), QUESTIONS[name]

    def run(scan, xs):
        return scan(lambda h, x: (h + x if ask(h, start) else h - x, h * 1), start, xs)

    xs = torch.randn(4, 3, 2, requires_grad=True)
    assert_close(compiled(run, backend="eager", fullgraph=False)(anyorder.scan, xs), run(loop, xs))


def test_questions_that_have_one_answer_keep_the_graph_whole():
    weight, other = torch.randn(2, requires_grad=True), torch.randn(2)

    def run(scan, xs):
        scale = 2 * weight

        def step(h, x):
            is_usual = h is not None and h.dtype is torch.float32 and weight is not other
            return (h * weight + x if is_usual and weight.requires_grad and scale.requires_grad else h), h * 1

        return scan(step, xs[0], xs)

    xs = torch.randn(4, 3, 2)
    assert_close(compiled(run, backend="eager")(anyorder.scan, xs), run(loop, xs))
