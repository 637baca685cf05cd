"""Shared fixtures, and the options of `make gpu-check`, which change nothing unless they are given."""

import gc
from unittest import mock

import pytest
import torch
from support.machine import FULL_LENGTH
from support.strictness import no_unseen_fallback  # noqa: F401

from anyorder._bridge import warm
from anyorder._bridge.choice import choose
from anyorder._ir.graph import Graph
from anyorder._ir.verify import verify
from anyorder._lowering.sizes.history import forget_histories
from anyorder._tracing.cache import forget_all


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def exact_sizes():
    """Otherwise the widths of one test would be padded because of another's."""
    forget_histories()


@pytest.fixture(autouse=True)
def cold_steps():
    """A test may patch the front end, or read what it says, for a step that another test has run."""
    forget_all()


@pytest.fixture(autouse=True)
def validating_distributions():
    """`torch.compile` switches this off for the whole process."""
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture(autouse=True, scope="session")
def verified_passes():
    """Every pass ends in `Graph.finish`."""
    finish = Graph.finish

    def verified(*args, **kwargs):
        scan = finish(*args, **kwargs)
        # An empty derivative is never launched, and a part that only writes constants has no input.
        return verify(scan) if scan.results and scan.inputs else scan

    with mock.patch.object(Graph, "finish", verified):
        yield


@pytest.fixture(scope="session")
def sru():
    """The package that SRU replaces. Its first import compiles C++."""
    return pytest.importorskip("sru")


@pytest.fixture
def fresh_kernels():
    """For a test that changes how kernels are built, or that watches them being built."""
    choose.cache_clear()
    warm.known.clear()
    yield
    choose.cache_clear()
    warm.known.clear()


def pytest_runtest_setup(item):
    if item.get_closest_marker("full_length") and not FULL_LENGTH:
        pytest.skip("too long for every run; `make test-full` runs it")


def pytest_collection_finish():
    """The cycle collector would otherwise walk all of PyTorch's modules many thousands of times."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_sessionfinish():
    gc.unfreeze()  # Triton reports what is still alive at exit as a leak.


def pytest_addoption(parser):
    group = parser.getgroup("anyorder")
    group.addoption("--triton-on", metavar="DEVICE", help="run every test's scans with Triton on this device")
    group.addoption("--shard", default="1/1", metavar="I/N", help="with --triton-on: run one of N parts")
    group.addoption("--seconds", type=float, help="with --triton-on: skip the tests not begun by then")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: about the CPU backend itself, so --triton-on skips it")
    config.addinivalue_line(
        "markers", "scan_only: about what only `scan` promises, so not run through `fuse`"
    )
    config.addinivalue_line("markers", "full_length: takes too much time or memory for `make test`")
    if config.getoption("triton_on"):
        from support.on_gpu import OnGpu

        config.pluginmanager.register(OnGpu(config))
