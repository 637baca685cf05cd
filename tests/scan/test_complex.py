"""Complex numbers in a step and in the linear scans, against plain loops."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.steps import loop, randn
from torch.utils._pytree import tree_leaves

import anyorder
from anyorder._lowering import program


def crandn(*shape, dtype=torch.cdouble, scale=0.5):
    return (torch.randn(shape, dtype=dtype) * scale).requires_grad_()


def assert_same(actual, expected, inputs, order=2):
    """Each order differentiates a fixed random mix of both parts of the one before."""
    tolerance = 3e-4 if any(x.dtype in (torch.cfloat, torch.float) for x in inputs) else 1e-9
    levels = [tree_leaves(actual), tree_leaves(expected)]
    for level in range(order + 1):
        torch.testing.assert_close(
            *levels, rtol=tolerance, atol=tolerance, msg=lambda s, n=level: f"order {n}: {s}"
        )
        mixes = [torch.randn_like(y) if y.requires_grad else 0 for y in levels[1]]
        totals = [sum((y * mix).real.sum() for y, mix in zip(ys, mixes, strict=True)) for ys in levels]
        if level == order or not totals[1].requires_grad:
            return
        levels = [torch.autograd.grad(y, inputs, create_graph=True, materialize_grads=True) for y in totals]


def written(z, x, w):
    y = z * 2
    y[:, 1:3] = x[:, :2].conj()
    y[:, 0] *= 1j
    y += x.real
    return y


OPS = {
    "arithmetic": lambda z, x, w: (
        (z * x - 0.3) / (x + 2j) + (1 - 2j) * z / 1.5 - 2 / z + (3 - z) / x.real.exp()
    ),
    "scaled": lambda z, x, w: z.add(x, alpha=2j).sub(0.5, alpha=3).addcmul(z, x, value=0.5).lerp(x, 0.2),
    "parts": lambda z, x, w: (z.conj() * x.imag + z.real, torch.complex(z.imag, x.real[:, :1])),
    "polar": lambda z, x, w: (torch.polar(z.abs(), x.angle()), z.sgn(), z.norm(dim=-1)),
    "exp and log": lambda z, x, w: (z.exp(), z.log(), z.expm1(), z.log1p(), torch.exp(1j * x.real)),
    "powers": lambda z, x, w: (z**2, z**5, z**-1, z.sqrt(), z.rsqrt(), z**1.5, z**x, 2**z, z.square()),
    "trigonometry": lambda z, x, w: (z.sin(), z.cos(), z.tan(), z.sinh(), z.cosh(), z.tanh(), z.sigmoid()),
    "as real": lambda z, x, w: torch.view_as_complex(torch.view_as_real(z).flip(-1).tanh()),
    "products": lambda z, x, w: (z @ w, z @ w.mH, F.linear(z, w, w[0]), z @ w[1], z.real.to(w.dtype) @ w),
    "own products": lambda z, x, w: (
        torch.einsum("bi,bj->bij", z, x) @ z[..., None],
        torch.linalg.vecdot(z, x),
    ),
    "sums": lambda z, x, w: (z.sum(-1), z.mean(1, keepdim=True), z.cumsum(1), z.cumprod(1), z.prod(1)),
    "over the batch": lambda z, x, w: z - z.mean(0),
    "selection": lambda z, x, w: (torch.where(z.real > 0, z, 1j), z.masked_fill(x.imag > 0, 2 - 1j), z == x),
    "movement": lambda z, x, w: (
        torch.cat([z, x.real], 1).roll(1, 1).flip(1),
        F.pad(z, (1, 0)).view(3, 5, 1).mT,
    ),
    "indexing": lambda z, x, w: (z.gather(1, x.real.argsort(1)), z[:, [2, 0]], w[x.real.argmax(1)]),
    "creation": lambda z, x, w: (
        torch.zeros_like(z) + z.new_ones(4),
        z * torch.tensor([1j, 2, 3, 4]),
        z.real.cdouble(),
    ),
    "writes": written,
    "linear_scan": lambda z, x, w: anyorder.linear_scan(z, x, 1, init=w[0, 0], reverse=True),
    "cumprod": lambda z, x, w: anyorder.cumprod(z, 1, exclusive=True),
    "inner gradient": lambda z, x, w: torch.func.grad(lambda a: (z * a).exp().abs().sum())(x.real),
}


@pytest.mark.parametrize("name", OPS)
def test_ops(name):
    h, xs, w = crandn(3, 4), crandn(2, 3, 4), crandn(4, 4)

    def step(z, x):
        return z * x + 0.5, OPS[name](z, x, w)

    with anyorder.backend("eager"):
        assert_same(anyorder.scan(step, h, xs), loop(step, h, xs), [h, xs, w])


@pytest.mark.parametrize("start", [0.1, 0.1j])
def test_a_number_starts_the_carry_at_full_precision(start):
    xs = crandn(3, 2, 4)

    def step(z, x):
        return 0.9j * z + x, None

    with anyorder.backend("eager"):
        final, _ = anyorder.scan(step, start, xs)
    torch.testing.assert_close(final, loop(step, start, xs)[0], rtol=1e-13, atol=1e-13)


def test_slopes_at_zero():
    xs = torch.zeros(2, 2, 3, dtype=torch.cdouble, requires_grad=True)

    def step(h, x):
        return h, (x.abs(), x.angle(), x.sgn(), x**2, x**2.5)

    with anyorder.backend("eager"):
        assert_same(
            anyorder.scan(step, torch.zeros(2), xs)[1], loop(step, torch.zeros(2), xs)[1], [xs], order=1
        )


def lru(nu, theta, b, c):
    def step(h, u):
        decay = torch.exp(-nu.exp() + 1j * theta.exp())
        h = decay * h + (u.to(b.dtype) @ b.T) * torch.sqrt(1 - decay.abs() ** 2)
        return h, (h @ c.T).real + u

    return step


@pytest.mark.parametrize("dtype", [torch.cfloat, torch.cdouble])
def test_lru_on_kernels(dtype):
    real = dtype.to_real()
    weights = [
        randn(5, dtype=real, scale=0.5),
        randn(5, dtype=real, scale=0.5),
        crandn(5, 3, dtype=dtype),
        crandn(3, 5, dtype=dtype),
    ]
    h, xs = crandn(2, 5, dtype=dtype), randn(6, 2, 3, dtype=real)
    with anyorder.backend("cpu"):
        assert_same(anyorder.scan(lru(*weights), h, xs), loop(lru(*weights), h, xs), [*weights, h, xs])


def test_forward_mode_lengths_and_lazy_conjugates():
    h, xs, w = crandn(2, 4).conj(), crandn(3, 2, 4).conj(), crandn(4, 4).mH

    def stepper(w):
        return lambda z, x: ((z @ w + x).tanh(), z.abs())

    def tangents(run):
        return torch.func.jvp(lambda h, w: run(stepper(w), h, xs), (h.clone(), w.clone()), (h.sin(), w.cos()))

    with anyorder.backend("eager"):
        torch.testing.assert_close(tangents(anyorder.scan), tangents(loop))
        final, _ = anyorder.scan(stepper(w), h, xs, lengths=[3, 1])
    torch.testing.assert_close(final[1:], loop(stepper(w), h[1:], xs[:1, 1:])[0])


def test_noise_has_unit_variance_and_independent_parts():
    with anyorder.backend("eager"):
        _, ys = anyorder.scan(
            lambda z, _: (z, torch.randn_like(z)), torch.zeros(50, 50, dtype=torch.cfloat), steps=8
        )
    torch.testing.assert_close(
        torch.view_as_real(ys).view(-1, 2).T.cov(), torch.eye(2) / 2, atol=0.03, rtol=0
    )


def test_an_op_with_no_formula_gives_the_loop():
    h, xs = crandn(2, 3), crandn(2, 2, 3)

    def step(z, x):
        return z.asinh() + x, z

    with pytest.warns(anyorder.FallbackWarning, match="asinh on complex"):
        assert_same(anyorder.scan(step, h, xs), loop(step, h, xs), [h, xs], order=1)


@pytest.mark.parametrize("dtype", [torch.cfloat, torch.cdouble])
def test_linear_scan(dtype):
    a, b, init = crandn(4, dtype=dtype), randn(5, 2, 4, dtype=dtype.to_real()), crandn(2, 4, dtype=dtype)
    expected = loop(lambda h, x: (a * h + x,) * 2, init, b)[1]
    with anyorder.backend("cpu"):
        assert_same(anyorder.linear_scan(a, b, 0, init=init), expected, [a, b, init])
        from_zero = loop(lambda h, x: (0.5j * h + x,) * 2, torch.zeros_like(init), b)[1]
        torch.testing.assert_close(anyorder.linear_scan(0.5j, b, 0), from_zero)


def test_cumprod():
    x = crandn(3, 5)
    with anyorder.backend("eager"):
        assert_same(anyorder.cumprod(x, 1), x.cumprod(1), [x], order=3)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_layers_give_torchs_numbers(kind):
    stock, ours = [getattr(module, kind)(2, 3, dtype=torch.cdouble) for module in (torch.nn, anyorder.nn)]
    ours.load_state_dict(stock.state_dict())
    x = crandn(3, 2, 2, scale=0.3)
    with anyorder.backend("eager"):
        actual = torch.func.functional_call(ours, dict(stock.named_parameters()), x)
        assert_same(actual, stock(x), [x, *stock.parameters()])


@pytest.mark.parametrize("dtype", [torch.cfloat, torch.cdouble])
@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.conj(), lambda x: x.mT.contiguous().mT])
def test_a_kernel_reads_and_writes_complex_sequences_where_they_lie(dtype, layout):
    decay, init, xs = crandn(19, dtype=dtype), crandn(3, 19, dtype=dtype), crandn(4, 3, 19, dtype=dtype)

    def step(z, x):
        z = decay * z + x
        return z, (z, z.T * 2, z.sum(-1))

    with anyorder.backend("cpu"), mock.patch.object(program, "launch", wraps=program.launch) as launch:
        actual = anyorder.scan(step, init, layout(xs))
    is_read_in_place = xs.data_ptr() in [operand.data_ptr() for operand in launch.call_args.args[1]]
    assert is_read_in_place == (layout(xs) is xs)
    assert launch.call_args.args[0].result_shapes(4, 3)[2] == (4, 3, 19, 2)
    assert all(y.is_contiguous() and not y._is_view() for y in actual[1])
    assert_same(actual, loop(step, init, layout(xs)), [decay, init, xs])
