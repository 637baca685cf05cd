"""Memory stays flat and nothing compiles again. `make test-full` runs these at full length."""

import gc
import itertools
import random
import sys
import weakref
from pathlib import Path

import pytest
import torch
from support.machine import FULL_LENGTH, forgetting_kernels
from support.nesting import fused
from support.steps import loop

import anyorder
from anyorder._backends import cpu
from anyorder._backends.cpu import variants
from anyorder._backends.cpu.target import Target
from anyorder._bridge import warm
from anyorder._bridge.choice import choose
from anyorder._lowering.sizes.history import forget_histories

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def no_cycle_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


def growth(work, settle, count):
    """Of resident megabytes and of Python's allocations, once the caches have had time to fill."""
    marks = []
    for numbers in (range(settle), range(settle, count)):
        for number in numbers:
            work(number)
        assert len(warm.known) <= 1024
        warm.known.clear()  # It empties itself when it is full, so its size would be a matter of luck.
        marks.append((resident_megabytes(), sys.getallocatedblocks()))
    print(f"after {settle} and {count}: {marks}")
    return [after - before for before, after in zip(*marks, strict=True)]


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
def test_memory_is_flat_over_thousands_of_cells(monkeypatch):
    """The cells all differ, but later ones are no larger, so full caches stay the same size."""
    ops = (torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum, torch.rsub)
    cells = random.Random(0).sample(list(itertools.product(ops, ops, range(1, 101))), 3000)
    loads, load = itertools.count(), variants.MachineCode
    monkeypatch.setattr(variants, "MachineCode", lambda *args: (next(loads), load(*args))[1])

    def run(number):
        inner, outer, width = cells[number]
        x = torch.ones(2, 1, width)
        forget_histories()  # Or the widths would share their kernels.
        anyorder.scan(lambda h, x: (outer(h.sin(), inner(h, x)), None), x[0], x)  # `loads` shows the kernels.

    megabytes, _ = growth(run, 1000, len(cells))
    assert next(loads) >= len(cells)
    assert megabytes < 16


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
