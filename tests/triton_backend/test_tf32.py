"""Products in TF32 round their factors to the nearest, as PyTorch's do."""

import numpy as np
import pytest
import torch

import anyorder


@pytest.fixture(autouse=True)
def tf32(monkeypatch, fresh_kernels):
    """The interpreter is made to drop the bits that a GPU's `tl.dot` drops."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot = InterpreterBuilder.create_dot

    def truncating(self, a, b, *args):
        a, b = [TensorHandle((x.data.view(np.int32) & -0x2000).view(np.float32), x.dtype) for x in (a, b)]
        return dot(self, a, b, *args)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", truncating)
    setting = torch.backends.cuda.matmul
    before, setting.fp32_precision = setting.fp32_precision, "tf32"
    yield
    setting.fp32_precision = before


def rotated(h, weight, steps):
    with anyorder.backend("triton"):
        return anyorder.scan(lambda h, _: (h @ weight, None), h, steps=steps)[0]


def test_an_orthogonal_recurrence_keeps_its_norm(device):
    weight = torch.linalg.qr(torch.randn(16, 16)).Q.to(device)
    h = torch.randn(2, 16, device=device)
    ratios = rotated(h, weight, 100).norm(dim=1) / h.norm(dim=1)
    assert 1e-5 < (ratios - 1).abs().max() < 0.01  # Truncation loses 7%, and float32 less than 1e-5.


def test_a_nan_with_every_bit_set_stays_one(device):
    h = torch.ones(2, 16, device=device)
    h[0, 0] = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)  # The NaN that a GPU makes.
    found = rotated(h, torch.eye(16, device=device), 2)
    assert found[0].isnan().all()
    assert found[1].eq(1).all()
