"""Strides and Python numbers that a kernel does not see. Each program runs under default settings."""

import pytest
import torch
import torch.nn.functional as F

import anyorder

pytestmark = pytest.mark.filterwarnings("ignore::anyorder.FallbackWarning")


def inputs(*shape):
    torch.manual_seed(0)
    return torch.randn(100, *shape, dtype=torch.float64, requires_grad=True)


def same(program, x, *series):
    fused = anyorder.fuse(program)
    for k in series or [None]:
        results = []
        for each in (program, fused):
            torch.manual_seed(1)
            y = each(x, k)
            (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
            results.append([y, first, *torch.autograd.grad(first.square().sum(), x)])
        torch.testing.assert_close(results[1], results[0])


@pytest.mark.parametrize(
    "noise", [lambda h: F.dropout(h, 0.3), lambda h: h + torch.randn_like(h)], ids=["dropout", "randn_like"]
)
def test_draws_like_a_channels_last_state(noise):
    def program(x, _):
        h = x[0].contiguous(memory_format=torch.channels_last)
        for u in x:
            h = noise((0.5 * h + u).tanh())
        return h

    same(program, inputs(2, 3, 2, 2))


def test_dropout_of_a_transposed_value():
    def program(x, _):
        h = x[0]
        for u in x:
            h = F.dropout((0.5 * h + u).tanh().t(), 0.3).t().contiguous()
        return h

    same(program, inputs(3, 4))


def test_dropout_of_permuted_inputs():
    def program(x, _):
        h = x[0].contiguous()
        for u in x.transpose(1, 2):
            h = (0.5 * h + F.dropout(u, 0.3)).tanh()
        return h

    same(program, inputs(4, 4))


@pytest.mark.parametrize("kind", ["dropout", "view"])
def test_mapped_outputs_keep_their_strides(kind):
    def dropout(x, _):
        h, ys = x[0], []
        for u in x:
            h = (0.5 * h + u).tanh()
            ys.append(h.t())
        return torch.stack([F.dropout(y, 0.5) for y in ys])

    def view(x, _):
        h, ys = x[0], []
        for u in x:
            h = (0.5 * h + u).tanh()
            ys.append(h.t())
        return torch.stack([y.t().view(-1) for y in ys])

    same(locals()[kind], inputs(3, 4))


def test_lifted_exponent_of_zero():
    def program(x, k):
        h = x[0]
        for u in x:
            h = (0.5 * h + u).tanh()
            h = h + h.relu() ** k
        return h

    with anyorder.backend("eager"):  # So that it cannot pass by running as written.
        same(program, inputs(3, 4), 2, 3, 4, 0)


def test_index_as_exponent():
    def polynomial(x, _):
        total = x[0]
        for t, c in enumerate(x):
            total = total + c * x[1].tanh().relu() ** (t % 3)
        return total

    with anyorder.backend("eager"):
        same(polynomial, inputs(3, 4))


def test_identity_of_the_index():
    def program(x, k):
        h = x[0]
        for t, u in enumerate(x):
            h = (0.5 * h + u).tanh()
            if t is k:
                h = h * 2
        return h

    same(program, inputs(3, 4), 95)


def test_identity_of_a_lifted_number():
    def program(x, k):
        h, special = x[0], 3
        for u in x:
            h = (0.5 * h + u).tanh()
            if k is special:
                h = h * 2
        return h

    same(program, inputs(3, 4), 1, 2, 4, 3)


def test_requires_grad_of_mapped_items():
    def program(x, _):
        h, ys = x[0], []
        for t, u in enumerate(x):
            h = (0.5 * h + u).tanh()
            ys.append(h.detach() if t % 3 == 0 else h)
        return torch.stack([y * y.requires_grad for y in ys])

    same(program, inputs(3, 4))


def test_a_scan_draws_as_its_loop_does_for_permuted_inputs():
    def step(h, u):
        return 0.5 * h + F.dropout(u, 0.3), None

    xs = inputs(4, 4).transpose(1, 2)
    expected = start = torch.zeros(4, 4, dtype=xs.dtype)
    torch.manual_seed(1)
    for u in xs:
        expected, _ = step(expected, u)
    torch.manual_seed(1)
    torch.testing.assert_close(anyorder.scan(step, start, xs)[0], expected)
