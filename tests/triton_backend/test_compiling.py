"""Every kind of kernel, built for real GPUs. Triton's compiler needs none to be present."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from support.bodies import (
    CARRY,
    SEQUENCE,
    WEIGHT,
    Body,
    counted,
    derivatives,
    gated,
    stateless,
    two_precisions,
)
from support.layer_loops import make_layer
from support.machine import only_in_full

import anyorder
from anyorder._backends.kernel import Extent
from anyorder._backends.triton.kernel import TritonKernel
from anyorder._backends.triton.toolchain import Gpu, Interpreter, stack_bytes
from anyorder._bridge import execute, launch
from anyorder._ir.ops import DType, Op
from anyorder._ir.signatures import ELEMENTWISE, SIGNATURES
from anyorder._transforms.schedule import schedule
from anyorder.bench._examples import EXAMPLES
from anyorder.bench._torch_jobs import job_step

pytestmark = pytest.mark.cpu_only  # A GPU's time is better spent.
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
    scans = []
    with pytest.MonkeyPatch.context() as patch, anyorder.backend("eager"):
        patch.setattr(
            launch, "execute", lambda call, xs: scans.append(call.scan) or execute.execute(call, xs)
        )
        derivatives(lambda xs: [function(*xs)], operands, order)
    return list(dict.fromkeys(scans))


def layer_scans(kind, width, order, dtype=torch.float32, **options):
    layer = make_layer(kind, dtype, width, width, **options)
    return scans_of(lambda x: layer(x, lengths=[2, 1])[0], [torch.randn(2, 2, width, dtype=dtype)], order)


def loops_of(scans, gpu):
    kernels = [TritonKernel(schedule(scan), CPU, gpu, guarded=False) for scan in scans]
    return {type(kernel.plan().loop).__name__ for kernel in kernels}


def spilled_bytes(report):
    spills = [int(count) for count in re.findall(r"(\d+) bytes spill stores", report)]
    assert spills
    return max(spills)


# Compiling is slow, so a kind leaves out scans whose kernels are smaller forms of its others.
KINDS = {
    "elementwise": (lambda: layer_scans("SRU", 300, 1), {"Fused", "Chunked"}),
    "over time": (
        lambda: scans_of(lambda x: anyorder.cumprod(x, 0), [torch.rand(2).double()], 1)[-1:],
        {"Chunked"},
    ),
    "persistent": (lambda: layer_scans("LSTM", 50, 2)[-2:], {"Fused"}),
    "persistent in float64": (lambda: layer_scans("GRU", 64, 1, torch.float64)[-1:], {"Fused"}),
    "normalised, in heads": (
        lambda: layer_scans("sLSTM", 64, 0, num_heads=2) + layer_scans("LayerNormLSTM", 24, 0),
        {"Fused"},
    ),
    "both floats": (lambda: [two_precisions().scan(masked=True)], {"Fused"}),
    "lines": (lambda: [counted(9).scan(dtype=torch.float32)], {"Fused"}),
    "stepwise": (lambda: layer_scans("LSTM", 500, 1), {"Stepwise", "Rotated"}),
}


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("kind", KINDS)
def test_it_compiles_within_the_hardwares_limits(kind, capability, capsys):
    make_scans, loops = KINDS[kind]
    gpu = Watched(capability)
    assert loops_of(make_scans(), gpu) == loops
    for kernel in gpu.built:
        assert kernel.asm["cubin"] and f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability]
        assert not re.search(r"\b(atom|red)\.|\.tf32", kernel.asm["ptx"])
    assert spilled_bytes(capsys.readouterr().out) <= MAX_SPILLED_BYTES


def dnc():
    model = anyorder.nn.DNC(8, 64, memory_slots=64, slot_size=16, read_heads=2)
    return model, torch.randn(40, 16, 8)


MODELS = {name: example.build for name, example in EXAMPLES.items()} | {"DNC": dnc}


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("name", ["delta-rule", *only_in_full(*[x for x in MODELS if x != "delta-rule"])])
def test_each_example_compiles_to_second_order_at_its_full_size(name, capability, monkeypatch):
    """The tensors have no memory, so nothing runs."""
    model, x = [part.to("meta") for part in MODELS[name]()]
    calls, run = {}, execute._execute_all
    monkeypatch.setattr(
        execute, "_execute_all", lambda call, xs: calls.update({call.scan: call}) or run(call, xs)
    )
    job_step("hvp", model, x, None if name == "DNC" else model)()
    assert max(call.order for call in calls.values()) == 2
    loops = loops_of(calls, gpu := Watched(capability))
    if name in ("mamba", "delta-rule"):
        assert loops == {"Parted"}
    for kernel in gpu.built:
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability]
        assert stack_bytes(kernel.asm["cubin"]) <= 256
        assert not re.search(r"\b(atom|red)\.|div\.full|sqrt\.approx", kernel.asm["ptx"])


def ptx_of(build, dtype, results):
    gpu = Watched(80)
    loops_of([Body([(WEIGHT, (5,)), (CARRY, (5,))], [CARRY, *results], build, None).scan(dtype=dtype)], gpu)
    return gpu.built[0].asm["ptx"]


@pytest.mark.parametrize("dtype", DType, ids=lambda dtype: dtype.value)
def test_every_op_compiles_and_keeps_subnormals(dtype):
    ops = sorted(ELEMENTWISE - {Op.DETACH, Op.ALIAS, Op.CAST, Op.WHERE})
    ops = [op for op in ops if dtype in SIGNATURES[op].domain]

    def build(w, a):
        values = [a.graph.add(op, [a, w][: len(SIGNATURES[op].takes)]) for op in ops]
        if dtype is DType.BOOL:
            return [a.where(w, ~a), *values, *map(a.cast, DType)]
        small, large = (1e-40, torch.inf) if dtype.is_float else (-(2**63), 2**63 - 1)
        ones = a.full(1)
        state = (a < w).where(a.max([0]) * small + large, -0.0) + a.sum([0]) * ones.recur(ones)
        return [state, *values, *map(a.cast, DType)]

    ptx = ptx_of(build, dtype, [SEQUENCE] * (len(ops) + len(DType)))
    assert not re.search(r"\b(add|sub|mul|div|sqrt)\.[\w.]*ftz", ptx)


@pytest.mark.parametrize(("dtype", "suffix"), [(DType.FLOAT32, "f32"), (DType.FLOAT64, "f64")])
def test_division_and_roots_round_to_the_nearest_float(dtype, suffix):
    ptx = ptx_of(
        lambda w, a: [a.apply(Op.SIGMOID), a / w, a / 3, 1 / a, a.apply(Op.SQRT)], dtype, [SEQUENCE] * 4
    )
    found = set(re.findall(r"\b(?:div|sqrt|rsqrt|rcp)\.[\w.]*f\d\d", ptx))
    assert found == {f"{name}.rn.{suffix}" for name in ("div", "rcp", "sqrt")}


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_tf32_is_used_where_pytorch_allows_it(capability, tf32, capsys):
    gpu = Watched(capability)
    assert loops_of([gated(64).scan(dtype=torch.float32)], gpu) == {"Fused"}
    assert ".tf32" in gpu.built[-1].asm["ptx"]
    assert spilled_bytes(capsys.readouterr().out) <= MAX_SPILLED_BYTES


@pytest.mark.parametrize(("shared_memory", "loop"), [(40_000, "Stepwise"), (60_000, "Fused")])
def test_the_chip_decides_what_is_wide(shared_memory, loop):
    assert loops_of(layer_scans("GRU", 64, 0), Watched(90, shared_memory)) == {loop}


def test_a_loop_that_would_spill_badly_runs_a_step_at_a_time(capsys):
    """Each thread would hold 32 elements of each of 12 states."""

    def build(*states):
        total = sum(states[1:], states[0]).sum([0])
        return [state * total for state in states]

    body, gpu = Body([(CARRY, (8192,))] * 12, [CARRY] * 12, build, None), Watched(80)
    assert loops_of([body.scan(dtype=torch.float32)], gpu) != {"Fused"}
    assert spilled_bytes(capsys.readouterr().out) > 1000
    assert max(stack_bytes(kernel.asm["cubin"]) for kernel in gpu.built) <= 256


def test_the_compiler_has_the_last_word_on_what_fits():
    weights = 4 * 16 * 16 * 4
    assert loops_of([gated(16).scan(dtype=torch.float32)], Watched(80, weights)) == {"Stepwise"}


@pytest.mark.parametrize("shared_memory", [1000, SHARED_MEMORY[80]], ids=["stepwise", "persistent"])
def test_new_sizes_build_nothing(shared_memory, monkeypatch):
    body, toolchain = gated(3, 2), Interpreter()
    toolchain.shared_memory = shared_memory
    kernel = TritonKernel(schedule(body.scan()), CPU, toolchain, guarded=False)
    monkeypatch.delattr(Interpreter, "build")
    for steps, batch in [(1, 1), (5, 2), (2, 16)]:
        operands = body.operands(steps, batch)
        torch.testing.assert_close(kernel(operands, Extent(steps, batch)), body.loop(operands, steps, batch))


def test_a_kernel_builds_with_a_home_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # Not even root can make a folder inside a file.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "home" / "cache"))
    with triton.knobs.cache.scope():
        loops_of([stateless().scan()], gpu := Watched(80))
        assert list(Path(triton.knobs.cache.dir).glob("*/*.cubin"))
    assert gpu.built


def test_graphs_of_a_stream_share_a_pool_that_goes_with_the_last_of_them(monkeypatch):
    """Otherwise dropping one would free the cuBLAS workspace that the others use. CUDA is mocked."""
    cuda, worked_on = mock.MagicMock(), []
    cuda.CUDAGraph.side_effect = graphs = [mock.Mock() for _ in range(4)]
    cuda.current_stream.side_effect = [first := mock.Mock(), first, mock.Mock(), first]
    cuda.ExternalStream.side_effect = sides = [mock.Mock() for _ in range(2)]
    gpu = Gpu(80, 0)

    def work():
        worked_on.append(cuda.stream.return_value.__enter__.call_count)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        patch.setattr("ctypes.CDLL", lambda _: mock.Mock(cuStreamCreate=lambda *_: 0))
        replays = [gpu.record(work) for _ in range(3)]
        del replays[:2]
        gpu.record(work)
    pools = [graph.capture_begin.call_args.args[0] for graph in graphs]
    assert pools == [None, graphs[0].pool(), None, None]
    assert [call.args[0] for call in cuda.stream.call_args_list] == [sides[0], *sides, sides[0]]
    # Each trial run comes before the stream that records is entered.
    assert worked_on == [0, 1, 1, 2, 2, 3, 3, 4]
