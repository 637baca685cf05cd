"""Memory stays flat and nothing compiles again. `make test-full` runs these at full length."""

import gc
import os
import random
import subprocess
import sys
import weakref

import pytest
import torch
from support.growth import growth
from support.machine import FULL_LENGTH, forgetting_kernels
from support.nesting import fused
from support.steps import loop

import anyorder
from anyorder._backends import cpu
from anyorder._backends.cpu import variants
from anyorder._backends.cpu.target import Target
from anyorder._bridge.choice import choose

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def no_cycle_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@needs_proc
def test_memory_is_flat_over_training_steps_of_changing_size(no_cycle_collector):
    layer, sizes = anyorder.nn.GRU(16, 16), random.Random(0)

    def train(_):
        x = torch.randn(sizes.randint(1, 60), sizes.randint(1, 12), 16, requires_grad=True)
        (slope,) = torch.autograd.grad(layer(x)[0].square().mean(), x, create_graph=True)
        slope.square().sum().backward()
        for weight in layer.parameters():
            weight.data -= 0.01 * weight.grad
        layer.zero_grad()

    fused(train, 0)
    megabytes, allocations = growth(train, *(4000, 20_000) if FULL_LENGTH else (500, 1000))
    assert megabytes < 16 and allocations < 10_000


@needs_proc
@pytest.mark.full_length
def test_memory_is_flat_over_thousands_of_cells(tmp_path):
    environment = os.environ | {
        # At any moment glibc may give the compiling threads another heap, and keep the old one's pages.
        "MALLOC_ARENA_MAX": "1",
        # If the first cells were on disk, LLVM's own code would be paged in only after them.
        "ANYORDER_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-m", "support.growth"]
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    megabytes, compiled = map(float, printed.split()[-2:])
    assert compiled >= 3000 and megabytes < 16, printed


def test_a_kernel_that_leaves_the_caches_is_freed(no_cycle_collector, monkeypatch):
    loaded, load = weakref.WeakSet(), variants.MachineCode
    monkeypatch.setattr(variants, "MachineCode", lambda *args: loaded.add(code := load(*args)) or code)
    with forgetting_kernels():
        anyorder.nn.RNN(3, 3)(torch.ones(2, 2, 3))[0].sum().backward()
        assert len(loaded) == 2
    assert not loaded
    assert all(cache.cache_info().maxsize for cache in (choose, cpu._compile))


@pytest.mark.parametrize("order", [0, 1, 2])
@pytest.mark.parametrize("make", [anyorder.nn.LSTM, anyorder.nn.LayerNormLSTM, anyorder.nn.SRU])
def test_graphs_are_freed_without_the_cycle_collector(make, order, no_cycle_collector):
    layer, x, saved = make(5, 5), torch.ones(4, 3, 5, requires_grad=True), []

    def pack(tensor):
        alias = tensor.detach()
        saved.append(weakref.ref(alias))
        return alias

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda alias: alias):
        y = layer(x)[0]
        for _ in range(order):
            (y,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    references = [*saved, *map(weakref.ref, (x, y, layer, *layer.parameters()))]
    assert saved and saved[0]() is not None
    del x, y, layer
    assert [reference() for reference in references] == [None] * len(references)


def test_an_annealed_number_compiles_once(monkeypatch):
    def run(scan, rate):
        def step(h, x):
            h = torch.lerp(h * rate, (x / rate).softmax(1), rate).clamp(max=rate) + (x * x + 1) ** rate
            return h, torch.nn.functional.leaky_relu(h - 2, rate)

        xs = torch.linspace(-1, 1, 24).view(4, 2, 3).requires_grad_()
        _, ys = scan(step, torch.zeros(2, 3), xs)
        return ys, torch.autograd.grad(ys.sum(), xs)

    run(anyorder.scan, 0.99)
    monkeypatch.setattr(Target, "emit_object", lambda *_: pytest.fail("compiled again"))
    for call in range(2, 30):
        torch.testing.assert_close(fused(run, anyorder.scan, 0.99**call), run(loop, 0.99**call))
