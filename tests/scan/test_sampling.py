"""Draws in a step, against PyTorch's own samplers."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.per_row import rows_kept_apart
from support.steps import loop
from torch import distributions as D

import anyorder
from anyorder._lowering.ports import Gathering

STEPS, ROWS, WIDTH = 100, 50, 4
WEIGHTS = torch.tensor([1.0, 0.0, 5.0, 2.0])
RANKS = torch.arange(WIDTH)
PRIOR = D.Normal(WEIGHTS, 2)

# Each takes (ROWS, WIDTH) ones.
DRAWS = {
    "randn of a size": lambda h: h * torch.randn(ROWS, WIDTH),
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
    "alpha_dropout": lambda h: (100 * F.alpha_dropout(h, 0.3, True)).round(),
    "feature_alpha_dropout": lambda h: (100 * F.feature_alpha_dropout(h, 0.3, True)).round(),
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


def drawn(draw, run=anyorder.scan, backend="eager", dtype=torch.float32):
    with anyorder.backend(backend):
        return run(lambda h, _: (h, draw(h)), torch.ones(ROWS, WIDTH, dtype=dtype), steps=STEPS)[1]


def assert_same_law(ours, theirs):
    """Kolmogorov and Smirnov's test of each column, at a level of 1e-6."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    count = math.prod(ours.shape[:2])
    samples = [x.reshape(count, -1).T.contiguous().sort().values for x in (ours, theirs)]
    first, second = [torch.searchsorted(x, torch.cat(samples, 1), right=True) / count for x in samples]
    assert (first - second).abs().max() < math.sqrt(math.log(2e6) / count)


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_follows_its_law_in_every_row_and_step_and_repeats_under_a_seed(name):
    with rows_kept_apart():
        ours = drawn(DRAWS[name])
    assert_same_law(ours, drawn(DRAWS[name], loop))
    assert (ours != ours[:1]).any() and (ours != ours[:, :1]).any()
    assert not torch.equal(ours, drawn(DRAWS[name]))
    torch.manual_seed(0)
    assert torch.equal(ours, drawn(DRAWS[name]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["multinomial, not replaced", "gumbel_softmax", "randint_like"])
def test_as_a_kernel(name, dtype):
    assert_same_law(drawn(DRAWS[name], backend="cpu", dtype=dtype), drawn(DRAWS[name], loop, dtype=dtype))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.rand(()),
        lambda: torch.randn(WIDTH),
        lambda: torch.randperm(WIDTH),
        lambda: WEIGHTS.multinomial(1),
    ],
    ids=["one number", "a vector", "a permutation", "multinomial"],
)
def test_a_draw_with_no_batch_axis_is_shared_by_rows(draw):
    ys = drawn(lambda h: h * draw())
    assert (ys == ys[:, :1]).all() and (ys != ys[:1]).any()
    assert_same_law(ys[:, :1], drawn(lambda h: h * draw(), loop)[:, :1])


def test_a_permutation_holds_every_position():
    assert (drawn(lambda h: torch.randperm(WIDTH)).sort().values == RANKS).all()


@pytest.mark.parametrize("extreme", [0, 1 - 2**-24])
def test_the_ends_of_uniform_noise_give_finite_draws(extreme, monkeypatch):
    make = Gathering.operand

    def operand(self, port, wanted):
        is_noise = port.term.application and port.term.application.op is torch.ops.aten.rand.default
        return make(self, port, wanted).fill_(extreme) if is_noise else make(self, port, wanted)

    monkeypatch.setattr(Gathering, "operand", operand)
    for name in ("exponential", "cauchy", "geometric", "gumbel_softmax"):
        ys = drawn(DRAWS[name], backend="cpu")
        assert ys.isfinite().all() and (ys == ys[0, 0]).all()
    assert (drawn(DRAWS["multinomial"]) == WEIGHTS.argmax()).all()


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
        with pytest.raises(RuntimeError) as caught:
            run(lambda h, _: (h, draw(h)), torch.ones(ROWS, WIDTH), steps=2)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]
