"""Every kind of kernel, built for real GPUs. Triton's compiler needs none to be present."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from support.bodies import SEQUENCE, WEIGHT, Body, derivatives, gated
from support.layer_loops import make_layer

import anyorder
from anyorder._backends.kernel import Extent
from anyorder._backends.triton.kernel import TritonKernel
from anyorder._backends.triton.toolchain import Gpu, Interpreter
from anyorder._bridge import launch
from anyorder._ir.ops import ELEMENTWISE, UNARY, Op
from anyorder._transforms.schedule import schedule

# The shared memory that one block may ask for, from the CUDA programming guide.
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}
# ptxas may spill a few of a thread's registers by choice, to fit more programs on the chip.
MAX_SPILLED_BYTES = 32
CPU = torch.device("cpu")


class Watched(Gpu):
    def __init__(self, capability, shared_memory=None):
        super().__init__(capability, shared_memory or SHARED_MEMORY[capability])
        self.built = []

    def build(self, source):
        launcher = super().build(source)
        self.built.append(self.compile(source))
        return launcher


@pytest.fixture(autouse=True)
def compiler_reports(monkeypatch, tmp_path):
    """With an empty cache, ptxas runs and prints its report for each kernel."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TRITON_DUMP_PTXAS_LOG", "1")


@pytest.fixture
def tf32():
    setting = torch.backends.cuda.matmul
    before, setting.fp32_precision = setting.fp32_precision, "tf32"
    yield
    setting.fp32_precision = before


def scans_of(function, operands, order):
    scans, execute = [], launch.execute
    with pytest.MonkeyPatch.context() as patch, anyorder.backend("eager"):
        patch.setattr(launch, "execute", lambda call, xs: scans.append(call.scan) or execute(call, xs))
        derivatives(lambda xs: [function(*xs)], operands, order)
    return list(dict.fromkeys(scans))


def layer_scans(kind, width, order, **options):
    layer = make_layer(kind, torch.float32, width, width, **options)
    return scans_of(lambda x: layer(x, lengths=[2, 1])[0], [torch.randn(2, 2, width)], order)


def loops_of(scans, gpu, dtype=torch.float32):
    kernels = [TritonKernel(schedule(scan), dtype, CPU, gpu, guarded=False) for scan in scans]
    return {type(kernel.plan().loop).__name__ for kernel in kernels}


def spilled_bytes(report):
    spills = [int(count) for count in re.findall(r"(\d+) bytes spill stores", report)]
    assert spills
    return max(spills)


KINDS = {
    "elementwise": (lambda: layer_scans("SRU", 300, 1), torch.float32, {"Fused", "Chunked"}),
    "over time": (
        lambda: scans_of(lambda x: anyorder.cumprod(x, 0), [torch.rand(2)], 2),
        torch.float64,
        {"Chunked"},
    ),
    "persistent": (lambda: layer_scans("LSTM", 50, 2), torch.float32, {"Fused"}),
    "persistent in float64": (lambda: layer_scans("GRU", 64, 1), torch.float64, {"Fused"}),
    "normalised, in heads": (
        lambda: layer_scans("sLSTM", 64, 0, num_heads=2) + layer_scans("LayerNormLSTM", 24, 1),
        torch.float32,
        {"Fused"},
    ),
    "stepwise": (lambda: layer_scans("LSTM", 500, 1), torch.float32, {"Stepwise", "Rotated"}),
}


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("kind", KINDS)
def test_it_compiles_within_the_hardwares_limits(kind, capability, capsys):
    make_scans, dtype, loops = KINDS[kind]
    gpu = Watched(capability)
    assert loops_of(make_scans(), gpu, dtype) == loops
    for kernel in gpu.built:
        assert kernel.asm["cubin"] and f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability]
        assert not re.search(r"\b(atom|red)\.|\.tf32", kernel.asm["ptx"])
    assert spilled_bytes(capsys.readouterr().out) <= MAX_SPILLED_BYTES


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_op_compiles_and_keeps_subnormals(dtype):
    def build(w, a):
        ops = sorted(ELEMENTWISE - {Op.DETACH})
        values = [a.apply(op, *([] if op in UNARY else [w, -0.0] if op is Op.WHERE else [w])) for op in ops]
        return [sum(values, a.max([0]) * 1e-40 + torch.inf)]

    gpu = Watched(80)
    loops_of([Body([(WEIGHT, (5,)), (SEQUENCE, (5,))], [SEQUENCE], build, None).scan()], gpu, dtype)
    (kernel,) = gpu.built
    assert not re.search(r"\b(add|sub|mul|div|sqrt)\.[\w.]*ftz", kernel.asm["ptx"])


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_tf32_is_used_where_pytorch_allows_it(capability, tf32, capsys):
    gpu = Watched(capability)
    assert loops_of([gated(64).scan()], gpu) == {"Fused"}
    assert ".tf32" in gpu.built[-1].asm["ptx"]
    assert spilled_bytes(capsys.readouterr().out) <= MAX_SPILLED_BYTES


@pytest.mark.parametrize(("capability", "loop"), [(80, "Stepwise"), (90, "Fused")])
def test_the_chip_decides_what_is_wide(capability, loop):
    assert loops_of(layer_scans("GRU", 128, 0), Watched(capability)) == {loop}


def test_the_compiler_has_the_last_word_on_what_fits():
    weights = 4 * 16 * 16 * 4
    assert loops_of([gated(16).scan()], Watched(80, weights)) == {"Stepwise"}


@pytest.mark.parametrize("shared_memory", [1000, SHARED_MEMORY[80]], ids=["stepwise", "persistent"])
def test_new_sizes_build_nothing(shared_memory, monkeypatch):
    body, toolchain = gated(3, 2), Interpreter()
    toolchain.shared_memory = shared_memory
    kernel = TritonKernel(schedule(body.scan()), torch.float64, CPU, toolchain, guarded=False)
    monkeypatch.delattr(Interpreter, "build")
    for steps, batch in [(1, 1), (5, 2), (2, 16)]:
        operands = body.operands(steps, batch)
        torch.testing.assert_close(kernel(operands, Extent(steps, batch)), body.loop(operands, steps, batch))


def test_processes_build_at_once_with_a_home_that_cannot_be_written(tmp_path):
    script = """
import sys, torch, anyorder
assert "triton" not in sys.modules
from anyorder._backends.triton.kernel import TritonKernel
from anyorder._backends.triton.toolchain import Gpu
from anyorder._transforms.schedule import schedule
from support.bodies import stateless
TritonKernel(schedule(stateless().scan()), torch.float32, torch.device("cpu"), Gpu(80, 1000), False)
"""
    (tmp_path / "home").touch()  # Not even root can make a folder inside a file.
    folders = [
        Path(anyorder.__file__).parents[1],
        Path(__file__).parents[1],
        Path(triton.__file__).parents[1],
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    environment |= {"HOME": str(tmp_path / "home"), "PYTHONPATH": os.pathsep.join(map(str, folders))}
    processes = [subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
