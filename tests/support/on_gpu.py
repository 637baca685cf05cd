"""The plugin behind `--triton-on`: every scan that would run as CPU code runs as Triton kernels on a device.

The tests keep their tensors and their oracles on the CPU. A launch copies its operands, strides and all.
"""

import time

import pytest
import torch

from anyorder._backends import triton
from anyorder._backends.kernel import Unsupported
from anyorder._bridge.choice import Choice

# These test the CPU's code generator, or use it in processes of their own.
CPU_ONLY = {"bench", "cpu", "demo", "robustness", "test_data_loader", "test_distributed", "test_package"}
# A run may be cut short, so these go first, and in full: what most users meet, then what only a GPU can show.
FIRST = [
    "nn/test_native",
    "triton_backend/test_waiting",
    "triton_backend/test_graphs",
    "triton_backend/test_half_products",
    "triton_backend/test_random_cells",
    "triton_backend/test_recurrences",
]


def file_of(item):
    return f"{item.path.parent.name}/{item.path.stem}"


def rank(item):
    name = file_of(item)
    if name in FIRST:
        return FIRST.index(name)
    return len(FIRST) + (not name.startswith("triton_backend/"))


def moved(tensor, device):
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).to(device, copy=True).as_strided(tensor.shape, tensor.stride())


def kernel_on(device, schedule):
    """A fallback fails the test."""
    try:
        kernel = triton.compile_kernel(schedule, device)
    except Unsupported as error:
        pytest.fail(str(error))

    def run(operands, extent):
        try:
            results = kernel([x if x is None else moved(x, device) for x in operands], extent)
        except Unsupported as error:
            pytest.fail(str(error))
        return [result.cpu() for result in results]

    return run


def skip_if_absent(error):
    """A stock GPU image lacks most of the test extra."""
    if isinstance(error, ModuleNotFoundError) and not error.name.startswith(("anyorder", "support")):
        pytest.skip(f"{error.name} is not installed", allow_module_level=True)


class ModuleThatMaySkip(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            skip_if_absent(error.__cause__)
            raise


class OnGpu:
    def __init__(self, config):
        self.shard, self.shards = map(int, config.getoption("shard").split("/"))
        self.deadline = time.monotonic() + (config.getoption("seconds") or float("inf"))
        target, compile_natively = (
            torch.empty(0, device=config.getoption("triton_on")).device,
            Choice._compile,
        )

        def compile_on_target(choice, device):
            if device.type != "cpu" or choice.backend == "eager":
                return compile_natively(choice, device)
            return kernel_on(target, choice._schedule)

        patch = pytest.MonkeyPatch()
        patch.setattr(Choice, "_compile", compile_on_target)
        config.add_cleanup(patch.undo)

    def pytest_pycollect_makemodule(self, module_path, parent):
        return ModuleThatMaySkip.from_parent(parent, path=module_path)

    def pytest_collection_modifyitems(self, items):
        """Every shard collects the same tests, so dealing them in turn spreads the first ones evenly."""
        items.sort(key=lambda item: (rank(item), item.nodeid))
        items[:] = items[self.shard - 1 :: self.shards]
        for item in items:
            if file_of(item) in FIRST:
                item.own_markers = [mark for mark in item.own_markers if mark.name != "full_length"]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item):
        if {item.path.parent.name, item.path.stem} & CPU_ONLY or item.get_closest_marker("cpu_only"):
            item.add_marker(pytest.mark.skip("about the CPU backend"))
        elif time.monotonic() > self.deadline:
            item.add_marker(pytest.mark.skip("NOT RUN: out of time"))
        return (yield from self.pytest_runtest_call())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        try:
            return (yield)
        except ModuleNotFoundError as error:
            skip_if_absent(error)
            raise
