"""These tests run on CUDA under `make gpu-check`, and otherwise in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    device = torch.empty(0, device=request.config.getoption("triton_on") or "cpu").device
    if device.type == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    torch.manual_seed(0)
    return device


@pytest.fixture
def small_chip(device, monkeypatch, fresh_kernels):
    """No matrix fits, so that narrow cells take the path of wide ones."""
    from anyorder._backends.triton.toolchain import Interpreter, toolchain_for

    monkeypatch.setattr(Interpreter if device.type == "cpu" else toolchain_for(device), "shared_memory", 1000)


@pytest.fixture
def launches(monkeypatch):
    """The span of steps in each launch of a generated kernel from here on. The guard's are left out."""
    from anyorder._backends.triton import kernel
    from anyorder._backends.triton.fused import Fused

    spans, launch, check = [], Fused.in_chunks, kernel.check_against_eager

    def check_unseen(*args):
        before = len(spans)
        check(*args)
        del spans[before:]

    monkeypatch.setattr(kernel, "check_against_eager", check_unseen)
    monkeypatch.setattr(
        Fused, "in_chunks", lambda self, span, *args: spans.append(span) or launch(self, span, *args)
    )
    return spans


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr("anyorder._backends.triton.chunked.MIN_STEPS", 8)


@pytest.fixture
def without_repair(monkeypatch):
    """The repair would make up for wrong chunks."""
    from anyorder._backends.triton import chunked

    has_gap = chunked._has_gap

    def insist(*args):
        gap = has_gap(*args)
        assert not gap
        return gap

    monkeypatch.setattr(chunked, "_has_gap", insist)
