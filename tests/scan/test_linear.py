"""`linear_scan`, `cumprod` and `allocation_weights`, against plain multiplications."""

import itertools

import pytest
import torch
from support.steps import assert_same_derivatives, randn

import anyorder
from anyorder._bridge.choice import choose

DTYPES = [torch.float32, torch.float64]


@pytest.fixture(autouse=True)
def on_kernels():
    with anyorder.backend("cpu"):
        yield


def plain_linear_scan(a, b, dim, init=0, reverse=False):
    pairs = list(zip(*[x.unbind(dim) for x in torch.broadcast_tensors(a, b)], strict=True))
    h, states = init, []
    for factor, term in pairs[::-1] if reverse else pairs:
        h = factor * h + term
        states.append(h)
    return torch.stack(states[::-1] if reverse else states, dim)


def plain_cumprod(x, dim, exclusive=False, reverse=False):
    factors = list(x.unbind(dim))[:: -1 if reverse else 1]
    products = list(itertools.accumulate(factors, torch.mul, initial=torch.ones_like(factors[0])))
    return torch.stack((products[:-1] if exclusive else products[1:])[:: -1 if reverse else 1], dim)


def plain_allocation(usage):
    rows = []
    for row in usage:
        rank = sorted(range(len(row)), key=lambda slot, row=row: row[slot].item())
        weights = (1 - row[rank]) * plain_cumprod(row[rank], 0, exclusive=True)
        rows.append(torch.stack([weights[rank.index(slot)] for slot in range(len(row))]))
    return torch.stack(rows)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_linear_scan_on_any_axis_with_broadcasting(dim, reverse, dtype):
    a, b = randn(3, 1, 5, dtype=dtype, scale=0.5), randn(19, 5, dtype=dtype)
    init = randn(*torch.empty(3, 19, 5).select(dim, 0).shape, dtype=dtype)
    actual = anyorder.linear_scan(a, b, dim, init=init, reverse=reverse)
    assert_same_derivatives(actual, plain_linear_scan(a, b, dim, init, reverse), [a, b, init], order=3)


def test_linear_scan_of_numbers_and_inits_that_broadcast():
    b, init = randn(2, 4, 3), randn(2, 1, 3)
    half = torch.tensor(0.5)
    torch.testing.assert_close(anyorder.linear_scan(0.5, b, 1), plain_linear_scan(half, b, 1))
    torch.testing.assert_close(anyorder.linear_scan(b, 0.5, 0, init=2), plain_linear_scan(b, half, 0, 2))
    for start in (init, init[:, 0], init[0, 0]):
        expected = plain_linear_scan(half, b[:1], 1, start.squeeze())
        torch.testing.assert_close(anyorder.linear_scan(half, b[:1], 1, init=start), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("dim", "exclusive", "reverse"), [(0, 0, 0), (1, 1, 0), (-1, 0, 1), (-2, 1, 1)])
def test_cumprod_with_zeros_and_negative_values(dim, exclusive, reverse, dtype):
    x = (torch.randn(5, 7, dtype=dtype) * (torch.rand(5, 7) < 0.8)).requires_grad_()
    actual = anyorder.cumprod(x, dim, exclusive=exclusive, reverse=reverse)
    assert_same_derivatives(actual, plain_cumprod(x, dim, exclusive, reverse), [x], order=3)


def test_the_gradient_past_a_zero():
    x = torch.tensor([3.0, 0, 2, 5], requires_grad=True)
    assert torch.autograd.grad(anyorder.cumprod(x, 0).sum(), x)[0].tolist() == [1, 39, 0, 0]


def test_derivatives_at_a_zero_in_every_mix_of_modes():
    def total(t):
        return anyorder.cumprod(torch.stack([t - 1, t + 2, 3 * t]), 0).sum()

    for order, expected in enumerate([0, 13, 26, 18]):
        for modes in itertools.product([torch.func.jacrev, torch.func.jacfwd], repeat=order):
            function = total
            for mode in modes:
                function = mode(function)
            assert function(torch.tensor(1.0, dtype=torch.float64)) == expected


@pytest.mark.parametrize("in_step", [False, True])
@pytest.mark.parametrize(
    "values", [[1e-30] * 2, [1e-20] * 2, [1e-6] * 16, [1e-30, 1e-30, 0.5, 0.7], [0, 0, 0.5, 0.7]]
)
def test_tiny_factors_are_exact_to_third_order(values, in_step):
    def inside(x, dim):
        return anyorder.scan(lambda _, row: (None, anyorder.cumprod(row, dim)), None, x[None], batched=False)[
            1
        ][0]

    x = torch.tensor(values, requires_grad=True)
    actual, expected = (inside if in_step else anyorder.cumprod)(x, 0), plain_cumprod(x, 0)
    for _ in range(4):
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-44)
        if not expected.requires_grad:
            break
        mix = torch.arange(1.0, len(x) + 1)
        actual, expected = [torch.autograd.grad(y @ mix, x, create_graph=True)[0] for y in (actual, expected)]


def test_allocation_of_a_worked_example_and_of_ties():
    weights = anyorder.allocation_weights(
        torch.tensor([[0.4, 0.8, 0.1], [0, 0, 0], [1, 1, 1], [0.5, 1, 0.5]])
    )
    expected = [[0.06, 0.008, 0.9], [1, 0, 0], [0, 0, 0], [0.5, 0, 0.25]]
    torch.testing.assert_close(weights, torch.tensor(expected))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("in_step", [False, True])
def test_allocation_and_its_derivatives(dtype, in_step):
    usage = torch.rand(3, 19, dtype=dtype)
    usage[0, 3], usage[0, 7], usage[1, 2], usage[2, 5] = 0, 0, 1, usage[2, 9]
    usage.requires_grad_()
    if in_step:
        weights = anyorder.scan(lambda u, _: (anyorder.allocation_weights(u), None), usage, steps=1)[0]
    else:
        weights = anyorder.allocation_weights(usage)
    torch.testing.assert_close(weights.sum(1), 1 - usage.prod(1))
    assert_same_derivatives(weights, plain_allocation(usage), [usage])


def test_no_size_compiles_anything_and_results_may_be_changed_in_place():
    compiled = []
    for shape, dim in [((4, 3), 0), ((9, 2), 0), ((2, 5, 3), 1), ((3, 40), 1), ((7,), 0)]:
        x = randn(*shape)
        assert_same_derivatives(anyorder.cumprod(x, dim).relu_(), plain_cumprod(x, dim).relu(), [x], order=1)
        compiled.append(choose.cache_info().misses)
    assert len(set(compiled)) == 1


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (2, 0, 3)])
def test_empty_tensors(shape):
    x = torch.ones(shape)
    for result in (
        anyorder.cumprod(x, 1),
        anyorder.linear_scan(x, x, 1, init=1),
        anyorder.allocation_weights(x),
    ):
        assert result.shape == shape


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: anyorder.cumprod(x, 2), IndexError, r"dim: .*\(2, 3\), got 2"),
        (lambda x: anyorder.cumprod(x, 1.0), TypeError, "dim: expected an integer"),
        (lambda x: anyorder.cumprod(x.long(), 0), TypeError, "x: .*floating-point.*int64"),
        (lambda x: anyorder.cumprod([1.0], 0), TypeError, "x: expected a tensor"),
        (lambda x: anyorder.linear_scan(x, x.T, 0), ValueError, r"a and b: .*\(2, 3\) and \(3, 2\)"),
        (lambda x: anyorder.linear_scan(x, x, 0, init=x[:, 0]), ValueError, r"init: .*\(3,\), got \(2,\)"),
        (lambda x: anyorder.linear_scan(x, x, 0, init=x), ValueError, "init: "),
        (lambda x: anyorder.linear_scan(x, x.to("meta"), 0), ValueError, "b: expected device cpu"),
        (lambda x: anyorder.allocation_weights(x * 1j), TypeError, "complex"),
        (lambda x: anyorder.linear_scan(x, None, 0), TypeError, "b: expected a tensor or a number"),
        (lambda x: anyorder.allocation_weights(x[0, 0]), ValueError, "usage: "),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.ones(2, 3))
