import contextlib

import pytest
import torch
from support.stored import stored_calls
from torch._subclasses import FakeTensorMode

import anyorder

CALLS = stored_calls()


@pytest.mark.parametrize("name", CALLS)
def test_the_first_releases_scans_give_its_results_and_gradients(name):
    text, operands, flags, extent, results, gradients = CALLS[name]
    operands = [
        x if x is None else x.clone().requires_grad_(flag) for x, flag in zip(operands, flags, strict=True)
    ]
    slow = pytest.warns(anyorder.FallbackWarning, match="export it again")
    with slow if "complex" in name else contextlib.nullcontext():
        got = torch.ops.anyorder.scan(text, operands, extent)
    torch.testing.assert_close(got, results)
    leaves = [x for x, flag in zip(operands, flags, strict=True) if flag]
    loss = sum(y.sin().real.sum() for y in got)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves, materialize_grads=True), gradients)

    with FakeTensorMode() as mode, torch.inference_mode():
        fake = torch.ops.anyorder.scan(
            text, [x if x is None else mode.from_tensor(x) for x in operands], extent
        )
    assert [(y.shape, y.dtype) for y in fake] == [(y.shape, y.dtype) for y in results]


def test_half_precision_operands_give_half_precision_results():
    text, operands, _, extent, results, _ = CALLS["float32 LSTM 0"]
    got = torch.ops.anyorder.scan(text, [x if x is None else x.half() for x in operands], extent)
    torch.testing.assert_close(got, [y.half() for y in results], rtol=0, atol=2e-3)


def test_operands_of_two_dtypes_are_refused():
    text, operands, _, extent, *_ = CALLS["float32 LSTM 0"]
    with pytest.raises(RuntimeError, match="expected one floating-point dtype"):
        torch.ops.anyorder.scan(text, [*operands, torch.ones(1).double()], extent)
