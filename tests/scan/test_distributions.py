"""`torch.distributions` in a step, with its default validation, against the plain loop."""

import pytest
import torch
from support.per_row import assert_use_matches_loop
from support.steps import loop
from torch import distributions as D

import anyorder

WIDTH = 4


def covariance(h):
    return h[..., None] * h[..., None, :] + torch.eye(WIDTH, dtype=h.dtype)


def one_hot(h):
    return torch.nn.functional.one_hot(h.argmin(-1), WIDTH).to(h.dtype)


def same(h):
    return h


def squashed(h):
    return D.TransformedDistribution(D.Normal(h, h.exp()), [D.TanhTransform(), D.AffineTransform(0, 2)])


# How to make each from a tensor of values between -1 and 1, and a point of its support.
WITH_ENTROPY = {
    "Normal": (lambda h: D.Normal(h, h.exp()), same),
    "Normal, of a number": (lambda h: D.Normal(h, 0.5), same),
    "Independent": (lambda h: D.Independent(D.Normal(h, h.exp()), 1), same),
    "MultivariateNormal": (lambda h: D.MultivariateNormal(h, covariance(h)), torch.cos),
    "by precision": (lambda h: D.MultivariateNormal(h, precision_matrix=covariance(h)), torch.cos),
    "by factor": (lambda h: D.MultivariateNormal(h, scale_tril=covariance(h).tril()), torch.cos),
    "one covariance": (lambda h: D.MultivariateNormal(h, torch.eye(WIDTH, dtype=h.dtype) + 1), torch.cos),
    "Categorical": (lambda h: D.Categorical(logits=h), lambda h: h.argmin(-1)),
    "Categorical, by probs": (lambda h: D.Categorical(h.exp()), lambda h: h.argmin(-1)),
    "OneHotCategorical": (lambda h: D.OneHotCategorical(logits=h), one_hot),
    "straight through": (lambda h: D.OneHotCategoricalStraightThrough(h.softmax(-1)), one_hot),
    "Bernoulli": (lambda h: D.Bernoulli(logits=h), one_hot),
    "Bernoulli, by probs": (lambda h: D.Bernoulli(h.sigmoid()), one_hot),
    "Uniform": (lambda h: D.Uniform(h - 3, h.exp() + 1), same),
    "Laplace": (lambda h: D.Laplace(h, h.exp()), torch.cos),
    "LogNormal": (lambda h: D.LogNormal(h, h.exp()), torch.cos),
}
WITHOUT = {
    "squashed": (squashed, torch.sin),
    "relaxed": (
        lambda h: D.RelaxedOneHotCategorical(h.new_tensor(0.5), logits=h),
        lambda h: (-h).softmax(-1),
    ),
    "mixture": (lambda h: D.MixtureSameFamily(D.Categorical(logits=h), D.Normal(h, 1)), lambda h: h[:, 0]),
    "Gamma": (lambda h: D.Gamma(h.exp(), h + 2), torch.cos),
    "Beta": (lambda h: D.Beta(h.exp(), h + 2), torch.sigmoid),
    "Poisson": (lambda h: D.Poisson(h.exp()), lambda h: (h * 2 + 2).floor()),
    "StudentT": (lambda h: D.StudentT(h + 3, h, h.exp()), torch.cos),
}
LAWS = WITH_ENTROPY | WITHOUT


def quantities(name):
    make, point = LAWS[name]

    def use(h, w):
        law = make(h)
        found = [law.log_prob(point(h))]
        if name in WITH_ENTROPY:
            others = make(h * w.tanh()), make(w.tanh()).expand(law.batch_shape)
            found += [law.entropy(), *[D.kl_divergence(law, other) for other in others]]
        return found

    return use


@pytest.mark.parametrize("name", LAWS)
def test_matches_the_loop_to_second_order(name):
    assert_use_matches_loop(quantities(name), (WIDTH,), (WIDTH,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["Independent", "Categorical"])
@pytest.mark.scan_only
def test_as_a_kernel(name, dtype):
    assert_use_matches_loop(quantities(name), (WIDTH,), (WIDTH,), backend="cpu", dtype=dtype, order=1)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: D.Normal(x, x).mean,
        lambda x: D.Normal(x.log(), 1).mean,
        lambda x: D.Normal(0, x).rsample(),
        lambda x: D.Categorical(x).entropy(),
        lambda x: D.Categorical(logits=x).log_prob(x[:, 0].long()),
        lambda x: D.Bernoulli(logits=x).log_prob(x),
        lambda x: D.Uniform(0, 2).log_prob(x),
        lambda x: D.MultivariateNormal(x, x.diag_embed()).mean,
    ],
)
def test_a_failed_validation_raises_what_the_loop_raises(use):
    xs = torch.ones(3, 2, WIDTH)
    with anyorder.backend("eager"):
        anyorder.scan(lambda h, x: (h, use(x)), torch.zeros(2), xs)
    xs[2, 1, 0], errors = -1, []
    for run in (loop, anyorder.scan):
        with pytest.raises(ValueError, match="Expected") as caught:
            run(lambda h, x: (h, use(x)), torch.zeros(2), xs)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


def test_a_covariance_that_is_not_symmetric_raises_what_the_loop_raises():
    xs = torch.tensor([[2.0, 1.0], [0.0, 2.0]]).expand(3, 4, 2, 2)
    with pytest.raises(ValueError, match="PositiveDefinite"):
        anyorder.scan(lambda h, x: (D.MultivariateNormal(h, x).mean, None), torch.zeros(4, 2), xs)


def test_the_first_divergence_between_two_classes_is_fused():
    class Prior(D.Normal):
        pass

    with anyorder.backend("eager"):
        final, _ = anyorder.scan(
            lambda h, _: (D.kl_divergence(D.Normal(h, 1), Prior(0, 1)), None), torch.ones(2), steps=1
        )
    assert final.tolist() == [0.5, 0.5]


@pytest.mark.scan_only
def test_an_exported_step_keeps_its_batch_size_free():
    class Filter(torch.nn.Module):
        def forward(self, xs):
            return anyorder.scan(self.step, xs[0], xs)[1]

        def step(self, h, x):
            return h + x, D.MultivariateNormal(h, scale_tril=covariance(h).tril()).log_prob(x)

    model, xs = Filter(), torch.randn(3, 7, WIDTH)
    free = ({1: torch.export.Dim("batch")},)
    with anyorder.backend("eager"):
        exported = torch.export.export(model, (torch.randn(3, 5, WIDTH),), dynamic_shapes=free).module()
        torch.testing.assert_close(exported(xs), loop(model.step, xs[0], xs)[1])
