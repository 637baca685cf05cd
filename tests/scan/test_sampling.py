"""Draws in a step are those that the seed gives the plain loop."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.per_row import rows_kept_apart
from support.steps import loop
from torch import distributions as D

import anyorder
from anyorder._lowering import noise, program
from anyorder._tracing.recording.recorder import Recorder

STEPS, ROWS, WIDTH = 7, 5, 4
WEIGHTS = torch.tensor([1.0, 0.0, 5.0, 2.0])
RANKS = torch.arange(WIDTH)
PRIOR = D.Normal(WEIGHTS, 2)

# Each takes (ROWS, WIDTH) ones.
DRAWS = {
    "randn of a size": lambda h: h * torch.randn(ROWS, WIDTH),
    "rand_like": torch.rand_like,
    "uniform_": lambda h: h.clone().uniform_(-1, 3),
    "normal_": lambda h: h.new_empty(ROWS, 16).normal_(1, 2),
    "complex": lambda h: torch.randn_like(h * 1j) + torch.rand(ROWS, WIDTH, dtype=torch.complex64),
    "dropout": lambda h: F.dropout(h, 0.3),
    "dropout in place": lambda h: F.dropout(h * 2, 0.3, inplace=True),
    "bernoulli": lambda h: torch.bernoulli(h * WEIGHTS / 6),
    "bernoulli_": lambda h: h.bool().bernoulli_(0.3),
    "bernoulli_, of doubles": lambda h: h.clone().bernoulli_(WEIGHTS.double() / 6),
    "attention": lambda h: F.scaled_dot_product_attention(*[h.view(ROWS, 1, 2, 2)] * 3, dropout_p=0.4),
    "poisson of a weight": lambda h: h * torch.poisson(WEIGHTS),
    "binomial of weights": lambda h: h * torch.binomial(WEIGHTS, WEIGHTS / 6),
    "one number": lambda h: h * torch.rand(()),
    "a vector": lambda h: h * torch.randn(WIDTH),
    "a permutation": lambda h: h * torch.randperm(WIDTH),
    "two alike": lambda h: torch.rand_like(h) * torch.rand(WIDTH),
    "two short normals": lambda h: h * torch.randn(ROWS, 1) * torch.randn(WIDTH),
    "a short and a long normal": lambda h: h * torch.randn(ROWS, 1) * torch.randn(16).sum(),
    "several kinds": lambda h: F.dropout(torch.randn_like(h), 0.5) * torch.rand(WIDTH),
    "one unused": lambda h: [torch.bernoulli(h / 2), torch.randn(3), torch.rand_like(h)][2],
    "exponential": lambda h: torch.empty_like(h).exponential_(2),
    "log-normal": lambda h: torch.empty_like(h).log_normal_(0.5, 0.3),
    "cauchy": lambda h: torch.empty_like(h).cauchy_(1, 2),
    "geometric": lambda h: torch.empty_like(h).geometric_(0.3),
    "normal, of tensors": lambda h: torch.normal(h * RANKS, h * 2),
    "normal, of a mean": lambda h: torch.normal(h, 0.5),
    "normal, of a deviation": lambda h: torch.normal(1.0, h * RANKS),
    "normal, of a size": lambda h: torch.normal(1.0, 2.0, h.shape),
    "randint": lambda h: torch.randint(-2, 5, h.shape),
    "randint from zero": lambda h: torch.randint(3, (ROWS,)),
    "randint_like": lambda h: torch.randint_like(h, 3),
    "random_": lambda h: h.long().random_(2, 6),
    "multinomial": lambda h: torch.multinomial(h * WEIGHTS, 1),
    "multinomial, replaced": lambda h: torch.multinomial(h * WEIGHTS, 6, True),
    "multinomial, not replaced": lambda h: torch.multinomial(h * WEIGHTS, 3),
    "multinomial of a weight": lambda h: torch.multinomial(WEIGHTS, ROWS, True),
    "gumbel_softmax": lambda h: F.gumbel_softmax(h * WEIGHTS, 0.7),
    "gumbel_softmax, hard": lambda h: F.gumbel_softmax(h * RANKS, hard=True).round(),
    "dropout1d": lambda h: F.dropout1d(h.view(ROWS, 2, 2), 0.75).flatten(1),
    "dropout2d": lambda h: F.dropout2d(h.view(ROWS, 2, 2, 1), 0.75).flatten(1),
    "alpha_dropout": lambda h: F.alpha_dropout(h, 0.3, True),
    "feature_alpha_dropout": lambda h: F.feature_alpha_dropout(h, 0.3, True),
    "Normal": lambda h: D.Normal(h, 2).sample(),
    "Normal, reparametrised": lambda h: D.Independent(D.Normal(h, h * 2), 1).rsample(),
    "Normal, several": lambda h: D.Normal(h, 2).sample((2,)).sum(0),
    "MultivariateNormal": lambda h: D.MultivariateNormal(h, h.diag_embed() + 2).rsample(),
    "Categorical": lambda h: D.Categorical(h * WEIGHTS).sample(),
    "OneHotCategorical": lambda h: D.OneHotCategorical(logits=h * RANKS).sample(),
    "straight through": lambda h: D.OneHotCategoricalStraightThrough(h * WEIGHTS).rsample(),
    "RelaxedOneHotCategorical": lambda h: D.RelaxedOneHotCategorical(torch.tensor(2.0), h + RANKS).rsample(),
    "Bernoulli": lambda h: D.Bernoulli(logits=h).sample(),
    "Uniform": lambda h: D.Uniform(-h, h * 3).rsample(),
    "Laplace": lambda h: D.Laplace(h, 2).rsample(),
    "LogNormal": lambda h: D.LogNormal(h, 0.5).sample(),
    "Exponential": lambda h: D.Exponential(h * 3).rsample(),
    "a law from outside": lambda h: PRIOR.sample((ROWS,)) + PRIOR.rsample(h.shape[:1]),
    "squashed": lambda h: D.TransformedDistribution(D.Normal(h, 1), D.TanhTransform(cache_size=1)).rsample(),
}


def drawn(draw, run=anyorder.scan, backend="eager", dtype=torch.float32, **options):
    with anyorder.backend(backend):
        return run(lambda h, _: (h, draw(h)), torch.ones(ROWS, WIDTH, dtype=dtype), steps=STEPS, **options)[1]


def assert_draws_as_the_loop(call):
    """`call` takes `scan` or the plain loop. The numbers that follow show where the generator was left."""
    found = []
    for run in (anyorder.scan, loop):
        torch.manual_seed(3)
        found.append([call(run), torch.randn(3), torch.rand(3)])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", DRAWS)
def test_a_seed_gives_the_loops_numbers(name):
    with rows_kept_apart():
        assert_draws_as_the_loop(functools.partial(drawn, DRAWS[name]))
        assert_draws_as_the_loop(functools.partial(drawn, DRAWS[name], dtype=torch.float64, reverse=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["multinomial, not replaced", "gumbel_softmax", "several kinds"])
def test_as_a_kernel(name, dtype):
    assert_draws_as_the_loop(functools.partial(drawn, DRAWS[name], backend="cpu", dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(1,), (15, 3), (16,), (48, 16), (17,), (16, 8), (40_000,)])
def test_one_call_for_all_steps_is_made_only_where_it_gives_the_same_numbers(sizes, dtype):
    for op, args in zip(noise.FILLS, [(0, 1), (1, 2), (0.3,), (2,)], strict=False):
        draws = [noise.Draw(op, (size,), dtype, args, {}, None) for size in sizes]
        torch.manual_seed(0)
        ours, state = noise.draw_steps(draws, 9, False, torch.device("cpu")), torch.get_rng_state()
        torch.manual_seed(0)
        theirs = [[op(torch.empty(size, dtype=dtype), *args) for size in sizes] for _ in range(9)]
        assert all(map(torch.equal, ours, map(torch.stack, zip(*theirs, strict=True))))
        assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_draw_on_the_host_keeps_its_generator_beside_a_state_on_another_device(device):
    with Recorder(torch.device(device)) as recorder:
        torch.randn(3)
    assert list(recorder.given.values()) == [torch.default_generator] * (device != "cpu")


def test_generators_of_the_steps_own_are_given_at_each_launch():
    def call(run):
        first, second = [torch.Generator().manual_seed(seed) for seed in (1, 2)]

        def draw(h):
            picks = torch.multinomial(h, 1, generator=first) + torch.randperm(WIDTH, generator=second)
            return picks + torch.randn(h.shape, generator=second) * torch.rand(WIDTH)

        return drawn(draw, run), first.get_state(), second.get_state()

    with rows_kept_apart():
        assert_draws_as_the_loop(call)
    with mock.patch.object(program, "Terms", side_effect=AssertionError("lowered again")):
        assert_draws_as_the_loop(call)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_a_layer_with_dropout_inside_a_step(kind):
    layer = kind(2, 3, 2, dropout=0.5, batch_first=True, bidirectional=kind is torch.nn.RNN)
    with rows_kept_apart():
        assert_draws_as_the_loop(functools.partial(drawn, lambda h: layer(h.view(ROWS, 2, 2))[0]))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_under_vmap(randomness):
    def call(run):
        def sample(init):
            return run(lambda h, _: (h + torch.randn(ROWS, WIDTH), h), init, steps=STEPS)

        return torch.func.vmap(sample, randomness=randomness)(torch.ones(2, ROWS, WIDTH))

    with anyorder.backend("eager"), rows_kept_apart():
        assert_draws_as_the_loop(call)


@pytest.mark.parametrize("reverse", [False, True])
def test_noise_is_made_in_blocks_where_nothing_saves_it(reverse, monkeypatch):
    monkeypatch.setattr(program, "_MOST_NOISE_BYTES", 3 * 2 * ROWS * WIDTH * 4)
    xs = torch.randn(STEPS, ROWS, WIDTH)

    def step(h, x):
        h = torch.normal(h * x, h.abs()) + torch.bernoulli(h.sigmoid())
        return h, h

    with anyorder.backend("cpu"), mock.patch.object(program, "draw_steps", wraps=noise.draw_steps) as draw:
        assert_draws_as_the_loop(lambda run: run(step, xs[0], xs, reverse=reverse))
    assert sorted(call.args[1] for call in draw.call_args_list) == [1, 3, 3]


def test_a_sampler_has_its_own_derivative_by_a_weight():
    def call(run):
        shape = torch.tensor([0.5, 1, 2, 3], requires_grad=True)
        return torch.autograd.grad(drawn(lambda h: h * torch._standard_gamma(shape), run).sum(), shape)

    with rows_kept_apart():
        assert_draws_as_the_loop(call)


@pytest.mark.parametrize(
    "draw", [torch.poisson, lambda h: D.Gamma(h, 1).sample(), lambda h: F.rrelu(h - RANKS, training=True)]
)
def test_a_sampler_whose_count_of_numbers_depends_on_the_state_runs_as_written(draw):
    with pytest.warns(anyorder.FallbackWarning, match="change from step to step|each negative element"):
        assert_draws_as_the_loop(lambda run: run(lambda h, _: (h, draw(h)), torch.ones(3, WIDTH), steps=4))


def test_a_reparametrised_draw_has_the_derivatives_of_its_formula():
    scale = torch.tensor(2.0, requires_grad=True)
    ys = drawn(lambda h: D.Normal(0, h * scale).rsample() + torch.normal(h * scale, 0) - 2)
    torch.testing.assert_close(torch.autograd.grad(ys.square().mean(), scale)[0], ys.square().mean())


@pytest.mark.parametrize(
    "draw",
    [
        lambda h: torch.multinomial(h - RANKS, 1),
        lambda h: torch.multinomial(h * 0, 1),
        lambda h: torch.multinomial(h / RANKS, 1),
        lambda h: torch.multinomial(h, WIDTH + 1),
        lambda h: torch.normal(h, -h),
        lambda h: torch.randint_like(h, 2, 2),
        lambda h: h.clone().exponential_(-1),
    ],
)
def test_bad_parameters_raise_what_the_loop_raises(draw):
    errors = []
    for run in (loop, anyorder.scan):
        torch.manual_seed(0)
        with pytest.raises(RuntimeError) as caught:
            run(lambda h, _: (h, draw(h)), torch.ones(ROWS, WIDTH), steps=2)
        errors.append((str(caught.value), torch.rand(()).item()))
    assert errors[0] == errors[1]
