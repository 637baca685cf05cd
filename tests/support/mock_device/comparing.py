"""Holds `fuse` to the function as written, on a device."""

import torch
from support.fusing import leaves

import anyorder


def collect(head, x):
    h, ys = x[0], []
    for t in range(len(x)):
        h = 0.5 * h + x[t]
        ys.append(head(h, t))
    return torch.stack(ys)


def assert_equal(found, expected, tolerance):
    """With the same dtypes and devices."""
    found, expected = dict(leaves(found)), dict(leaves(expected))
    assert found.keys() == expected.keys()
    for name, y in expected.items():
        x = found[name]
        if isinstance(y, torch.Tensor):
            assert (x.dtype, x.device, x.shape) == (y.dtype, y.device, y.shape), name
            x, y = x.detach().cpu(), y.detach().cpu()
        if isinstance(y, float) or (isinstance(y, torch.Tensor) and y.numel()):
            scale = float(torch.as_tensor(y, device="cpu").cdouble().abs().nan_to_num(0, 0, 0).max())
            with torch.device("cpu"):
                torch.testing.assert_close(x, y, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
        elif not isinstance(y, torch.Tensor):
            assert x == y, name


def with_gradients(result, inputs):
    floats = [x for _, x in leaves(result) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not floats or not inputs:
        return result
    loss = sum(x.float().sin().sum().cpu() for x in floats)
    return result, torch.autograd.grad(loss, inputs, materialize_grads=True)


def assert_as_written(function, *args, tolerance=1e-4, is_fused=True):
    """Results and first derivatives, of a cold call and a warm one. `is_fused` is None if either will do."""
    inputs = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]

    def observe(function):
        torch.manual_seed(0)
        return with_gradients(function(*args), inputs), torch.rand(1, device="cpu")

    expected, fused = observe(function), anyorder.fuse(function)
    for _ in range(2):
        with anyorder.backend("eager" if is_fused else "native"):  # The second forces nothing.
            account = anyorder.explain(observe, fused)
        assert_equal(account.result, expected, tolerance)
    was_fused = any(launch.backend != "loop" for launch in account.launches)
    assert is_fused in (None, was_fused), account
    return account
