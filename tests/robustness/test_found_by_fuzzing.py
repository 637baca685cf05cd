"""Each fault that random cells or damaged scans have shown, cut down to a small test."""

import pytest
import torch
from support.nesting import fused
from support.steps import loop

import anyorder


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
def test_a_scalar_whose_tangent_pytorch_has_widened(outer):
    def last_state(scan):
        def function(rate):
            decay = 0.3 * rate.sin()  # Its tangent is float64.
            return scan(lambda h, x: ((h * decay + x).sin(), None), torch.ones(2), torch.ones(3, 2))[0]

        return outer(torch.func.jacfwd(function))

    rate = torch.tensor(0.7)
    actual = fused(last_state(anyorder.scan), rate)
    torch.testing.assert_close(actual, last_state(loop)(rate), check_dtype=False, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_sum_of_strided_quotients_that_fills_no_vector(dtype):
    def step(_, x):
        return None, (x[0][..., 0] / x[1][..., 0]).sum(1)

    a, b = torch.rand(2, 2, 1, 3, 2, dtype=dtype) + 1
    torch.testing.assert_close(fused(anyorder.scan, step, None, (a, b))[1], (a / b)[..., 0].sum(2))
