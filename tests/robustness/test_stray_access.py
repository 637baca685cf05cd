"""Kernels touch nothing outside their tensors, and write all of each result."""

import faulthandler
import signal

import pytest
import torch
import torch.nn.functional as F
from support import bodies
from support.children import exit_code_of
from support.guarded import SIDES, guard_pages
from support.machine import cpu_settings, forgetting_kernels, other_variants, using_threads
from support.nesting import fused
from support.steps import assert_matches_loop, randn

import anyorder
from anyorder._backends.cpu import arithmetic
from anyorder._backends.cpu.target import host


def check_cell(width, dtype, steps, batch):
    """Each kind of access: products both ways, reductions, strides, indices, and every kind of total."""
    torch.manual_seed(width)
    matrix, gain = randn(width, width, dtype=dtype, scale=width**-0.5), randn(width, dtype=dtype)
    context = randn(batch, width, dtype=dtype)

    def step(h, x):
        h = torch.tanh(F.linear(h, matrix) * gain + x.flip(1) - x.amax(1, keepdim=True) * context)
        return h, h[:, ::2]

    init, xs = randn(batch, width, dtype=dtype), randn(steps, batch, width, dtype=dtype)
    assert_matches_loop(step, init, xs, [matrix, gain, context], order=1, reverse=width % 2 == 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bits", [128, 256, 512])
def test_every_width_to_past_two_vectors(bits, dtype):
    if bits > host().vector_bits:
        pytest.skip("this processor's vectors are narrower")
    with cpu_settings(bits, threads=2, split_axis="rows"), other_variants(always=False):
        for width in range(1, 2 * bits // (8 * dtype.itemsize) + 2):
            for side in SIDES:
                with guard_pages(side):
                    for steps, batch in ((2, 2), (3, 11)):  # A short call reads its matrices in place.
                        check_cell(width, dtype, steps, batch)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("name", ["counted", "looked_up", "attending", "solving", "spiking", "addressed"])
def test_integers_lookups_products_of_rows_linear_algebra_and_custom_backwards(name, side):
    with guard_pages(side):
        bodies.assert_matches_loop(getattr(bodies, name)(), "cpu", torch.float64, steps=2, order=1)


@pytest.mark.parametrize("side", SIDES)
def test_windows_that_reach_past_the_edges_and_complex_numbers(side):
    kernel, poles = randn(3, 3, 3, 3, scale=0.2), torch.randn(5, dtype=torch.complex128, requires_grad=True)

    def step(h, x):
        h = F.conv2d(h + x, kernel, padding=2, dilation=2).tanh()
        return h, (F.max_pool2d(h, 3, 2, 1), torch.view_as_real(torch.complex(h, x) * poles))

    with guard_pages(side):
        assert_matches_loop(step, randn(2, 3, 4, 5), randn(2, 2, 3, 4, 5), [kernel, poles], order=1)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("invert", [torch.linalg.inv, torch.linalg.cholesky])
def test_a_singular_matrix_raises_and_touches_nothing(invert, side):
    matrices = torch.eye(3).repeat(2, 2, 1, 1)
    matrices[1, 0, 2, 2] = 0
    with guard_pages(side), pytest.raises(torch.linalg.LinAlgError):
        fused(anyorder.scan, lambda _, x: (None, invert(x)), None, matrices)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("token", [-(2**40), 5])
def test_an_index_out_of_range_raises_and_touches_nothing(token, side):
    table, tokens = torch.randn(5, 3), torch.tensor([[0, 4], [token, 1]])
    with guard_pages(side), pytest.raises((IndexError, RuntimeError), match="out of"):
        fused(anyorder.scan, lambda h, t: (h + F.embedding(t, table), None), torch.zeros(2, 3), tokens)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("side", SIDES)
def test_scans_of_single_numbers_at_every_number_of_rows(side, dim):
    for rows in range(1, 35):
        x = torch.rand(3, rows).movedim(0, dim).contiguous().add(0.5).requires_grad_()
        with guard_pages(side), other_variants():
            product = fused(anyorder.cumprod, x, dim)
            actual = product, torch.autograd.grad(product, x, product)
        product = x.cumprod(dim)
        torch.testing.assert_close(actual, (product, torch.autograd.grad(product, x, product)))


@pytest.mark.parametrize("planted", [False, True])
def test_the_guards_notice_a_mask_that_is_one_lane_too_long(planted, monkeypatch):
    right = arithmetic.first_lanes
    monkeypatch.setattr(
        arithmetic, "first_lanes", lambda function, n, lanes: right(function, n + planted, lanes)
    )

    def run():
        faulthandler.disable()
        with using_threads(1), forgetting_kernels(), guard_pages("end"):
            anyorder.scan(lambda h, x: (h + x, None), torch.ones(2, 3), torch.ones(2, 2, 3))

    assert exit_code_of(run) in ((-signal.SIGSEGV, -signal.SIGBUS) if planted else (0,))


@pytest.mark.full_length  # It needs 9 GB.
@pytest.mark.parametrize("reverse", [False, True])
def test_a_tensor_of_more_than_two_to_the_31_elements(reverse):
    steps, batch, width = 2**13 + 3, 2**10, 2**8
    init, counts = torch.zeros(batch, width), torch.arange(1.0, steps + 1)
    rates = (torch.arange(batch * width) % 251 + 1.0).view(batch, width)
    _, ys = fused(anyorder.scan, lambda h, _: (h + rates, h + rates), init, steps=steps, reverse=reverse)
    assert ys.numel() > 2**31
    assert all(
        torch.equal(y, n * rates) for y, n in zip(ys, counts.flip(0) if reverse else counts, strict=True)
    )
    total, _ = fused(anyorder.scan, lambda h, y: (h + (y > 4000 * rates), None), init, ys, reverse=reverse)
    assert total.eq(steps - 4000).all()
