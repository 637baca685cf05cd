"""The plain loop does not inherit the higher derivatives that PyTorch gets wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import anyorder

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def positive_definite(x):
    return x @ x.T + torch.eye(3)


NORM = parametrizations.weight_norm(torch.nn.Linear(3, 3)).parametrizations.weight[0]
OPS = {
    "layer_norm": lambda x: torch.layer_norm(x, (3,)),
    "F.layer_norm": lambda x: F.layer_norm(x, (3,), x[0], x[1]),
    "batch_norm": lambda x: torch.batch_norm(x, x[0], x[1], None, None, True, 0.1, 1e-5, False),
    "F.batch_norm": lambda x: F.batch_norm(x, None, None, x[0], training=True),
    "instance_norm": lambda x: torch.instance_norm(x[None], x[0], None, None, None, True, 0.1, 1e-5, False),
    "F.instance_norm": lambda x: F.instance_norm(x[None], weight=x[0]),
    "group_norm": lambda x: F.group_norm(x, 1, x[0], x[1]),
    "weight_norm": lambda x: NORM(x[:, :1] + 2, x),
    "det": torch.linalg.det,
    "logdet": lambda x: positive_definite(x).logdet(),
    "slogdet": lambda x: torch.linalg.slogdet(x).logabsdet,
    "solve": lambda x: torch.linalg.solve(positive_definite(x), x),
    "solve for a vector": lambda x: torch.linalg.solve(positive_definite(x), x[0]),
    "cholesky_inverse": lambda x: torch.linalg.cholesky(positive_definite(x)).cholesky_inverse(),
}


def reverse(f):
    def slope(t):
        t = t if t.requires_grad else t.clone().requires_grad_()
        return torch.autograd.grad(f(t), t, create_graph=True)[0]

    return slope


def forward(f):
    return lambda t: torch.func.jvp(f, (t,), (torch.ones_like(t),))[1]


def test_an_op_that_only_a_later_step_calls_is_corrected_too_and_none_after_the_loop():
    start, direction = torch.randn(2, 3, 3, dtype=torch.float64)

    def step(_, pair):
        x, is_late = pair
        return None, torch.layer_norm(x, (3,)) if is_late else x

    def total(t):
        xs = (start + t * direction).expand(3, 3, 3), torch.arange(3) == 2
        return anyorder.scan(step, None, xs, batched=False)[1].sin().sum()

    zero, second = torch.zeros((), dtype=torch.float64), reverse(reverse(total))
    with pytest.warns(anyorder.FallbackWarning):
        actual, slope = reverse(second)(zero), (second(zero + 1e-6) - second(zero - 1e-6)) / 2e-6
    torch.testing.assert_close(actual, slope, rtol=1e-5, atol=1e-6)
    assert "NativeLayerNorm" in torch.layer_norm(start.requires_grad_(), (3,)).grad_fn.name()


@pytest.mark.parametrize("is_within_the_step", [True, False])
def test_a_corrected_op_may_be_checkpointed(is_within_the_step):
    start, direction = torch.randn(2, 2, 3, 3, dtype=torch.float64)

    def maybe(is_checkpointed, function, x):
        return checkpoint(function, x, use_reentrant=False) if is_checkpointed else function(x)

    def step(_, x):
        x = x if x.sum() < 1e9 else -x
        return None, maybe(is_within_the_step, lambda x: torch.layer_norm(x.sin(), (3,)).exp(), x)

    def total(t):
        scanned = lambda xs: anyorder.scan(step, None, xs, batched=False)[1].sin().sum()  # noqa: E731
        return maybe(not is_within_the_step, scanned, start + t * direction)

    zero, second = torch.zeros((), dtype=torch.float64), reverse(reverse(total))
    with pytest.warns(anyorder.FallbackWarning):
        actual, slope = reverse(second)(zero), (second(zero + 1e-6) - second(zero - 1e-6)) / 2e-6
    torch.testing.assert_close(actual, slope, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("first", [None, 0.5], ids=["from None", "from a tensor"])
@pytest.mark.parametrize("name", ["F.layer_norm", "F.batch_norm", "weight_norm"])
def test_the_steps_that_a_fused_loop_runs_as_written_are_corrected(name, first):
    start, direction = torch.randn(2, 8, 3, 3, dtype=torch.float64, generator=torch.manual_seed(0))

    @anyorder.fuse
    def total(t):
        xs = start + t * direction
        h, weight = None if first is None else xs[0] * first, xs[1]
        for x in xs:
            x = x if h is None else x + 0.3 * h
            h = (x @ OPS[name](weight) if name == "weight_norm" else OPS[name](x)).tanh()
        return h.flatten() @ torch.arange(9, dtype=h.dtype).cos()

    zero, second = torch.zeros((), dtype=torch.float64), reverse(reverse(total))
    with anyorder.backend("eager"):
        actual, slope = reverse(second)(zero), (second(zero + 1e-6) - second(zero - 1e-6)) / 2e-6
    torch.testing.assert_close(actual, slope, rtol=1e-5, atol=1e-6)
    assert "NativeLayerNorm" in torch.layer_norm(start.requires_grad_(), (3,)).grad_fn.name()


@pytest.mark.parametrize("modes", [[reverse] * 3, [forward] * 2], ids=["reverse", "forward"])
@pytest.mark.parametrize("name", OPS)
def test_higher_derivatives_match_finite_differences(name, modes):
    start, direction = torch.randn(2, 3, 3, dtype=torch.float64)

    def step(_, x):
        return None, OPS[name](x if x.sum() < 1e9 else -x)

    def lower(t):
        ys = anyorder.scan(step, None, (start + t * direction)[None], batched=False)[1]
        return ys.flatten() @ torch.arange(ys.numel(), dtype=ys.dtype).cos()

    for differentiate in modes[1:]:
        lower = differentiate(lower)
    zero = torch.zeros((), dtype=torch.float64)
    with pytest.warns(anyorder.FallbackWarning):
        actual, slope = modes[0](lower)(zero), (lower(zero + 1e-6) - lower(zero - 1e-6)) / 2e-6
    torch.testing.assert_close(actual, slope, rtol=1e-5, atol=1e-6)
