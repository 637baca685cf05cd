"""Scans run on the eager backend, on the mock device's tensors, unless a test asks for `triton`."""

import pytest
import torch
from support.mock_device import installing

from anyorder._bridge import choice


@pytest.fixture(autouse=True)
def device(monkeypatch):
    monkeypatch.setitem(choice._USUAL, installing.KIND, "eager")
    return torch.device(installing.KIND, 0)


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("about CUDA")
    return device


@pytest.fixture(params=[False, True], ids=["plain", "autocast"])
def autocast(request, device):
    """Its cache of weights would be stale after an optimizer's step within the block."""
    with torch.autocast(device.type, enabled=request.param, cache_enabled=False):
        yield request.param


@pytest.fixture
def triton(cuda, monkeypatch, fresh_kernels):
    """Triton's interpreter, which refuses a tensor of the host's as a launch on a GPU does."""
    pytest.importorskip("triton")
    from anyorder._backends.triton.toolchain import Interpreter

    def build(self, source, build=Interpreter.build):
        launch = build(self, source)

        def on_host(x):
            assert x.device == cuda
            return torch.ops.mock_device.on_host(x.detach())

        return lambda programs, arguments: launch(
            programs, [on_host(x) if isinstance(x, torch.Tensor) else x for x in arguments]
        )

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(choice._USUAL, "cuda", "triton")
    monkeypatch.setattr(Interpreter, "build", build)
    monkeypatch.setattr(
        Interpreter, "queue", lambda _: None if torch.cuda.is_current_stream_capturing() else 0
    )
