"""Turns generated source into something to launch, on a GPU or in Triton's interpreter.

This is the only file that imports Triton, and the only one with code that needs a GPU to run.
"""

import ctypes
import functools
import itertools
import linecache
import os
import re
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from anyorder._backends.kernel import Unsupported
from anyorder._backends.triton.errors import DoesNotFit
from anyorder._backends.triton.source import KERNEL_NAME, Source

# Takes the number of programs and the kernel's arguments.
Launcher = Callable[[int, Sequence[Tensor | int]], None]
Work = Callable[[], None]

# Triton's interpreter patches its own modules while it runs, and a stream records one graph at a time.
_exclusive = threading.RLock()
_serial_numbers = itertools.count()
# A thread has 1,020 bytes of registers. ptxas spills a few by choice, and `sin` keeps a table on the stack.
_MAX_STACK_BYTES = 256
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: recording on it does not involve the default stream.


class Toolchain(Protocol):
    shared_memory: int  # The bytes that one program may use.

    def build(self, source: Source) -> Launcher:
        """Raises DoesNotFit, or Unsupported if the kernel does not compile."""

    def selected(self) -> AbstractContextManager[object]:
        """Launches and library calls belong inside this context."""

    def queue(self) -> int | None:
        """Names the stream that work now goes to. None while the caller is recording a graph."""

    def record(self, work: Work) -> Work:
        """Returns a cheap way to repeat `work`, on the same memory and the present stream."""


@dataclass
class _Pool:
    """Where the graphs of one stream are recorded. It lasts as long as any of them."""

    side: torch.cuda.Stream
    first: torch.cuda.CUDAGraph

    def replay(self, graph: torch.cuda.CUDAGraph) -> None:
        graph.replay()


@functools.cache
def _private_stream_beside(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """`torch.cuda.Stream()` hands out 32 streams in turn, so others would come to work on it too."""
    handle = ctypes.c_void_p()
    if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        raise Unsupported(f"CUDA could not make a stream (error {status})")
    return torch.cuda.ExternalStream(handle.value, stream.device)


class Gpu:
    """Compiling needs no device, so a kernel for any architecture can be built anywhere."""

    def __init__(self, capability: int, shared_memory: int, device: int = 0) -> None:
        self.shared_memory = shared_memory
        self._target = GPUTarget("cuda", capability, 32)
        self._device = device
        self._pools: weakref.WeakValueDictionary[torch.cuda.Stream, _Pool] = weakref.WeakValueDictionary()
        # Keeps the binaries of kernels that several scans share, as a layer's steps often do.
        self.compile = functools.lru_cache(maxsize=256)(self._compile)

    def build(self, source: Source) -> Launcher:
        kernel = self.compile(source)
        if kernel.metadata.shared > self.shared_memory:
            raise DoesNotFit(f"a kernel needs {kernel.metadata.shared} bytes of shared memory")
        if (stack := stack_bytes(kernel.asm["cubin"])) > _MAX_STACK_BYTES:
            raise DoesNotFit(f"a kernel spills {stack} bytes of registers a thread")
        return lambda programs, arguments: kernel[programs, 1, 1](*arguments)

    def _compile(self, source: Source) -> Any:
        """The signature is explicit, so Triton never specialises on a size, a stride or an address."""
        options = {
            "num_warps": source.tiling.warps,
            "num_stages": 1,
            # A value that a backward recomputes must equal the first, so neither may round differently.
            "enable_fp_fusion": False,
            "enable_reflect_ftz": False,
        }
        try:
            _ensure_writable_cache()
            function = _define(source, triton.JITFunction, libdevice)[KERNEL_NAME]
            return triton.compile(ASTSource(function, dict(source.signature)), self._target, options)
        except Exception as error:
            raise Unsupported(f"Triton could not build a kernel ({describe(error)})") from error

    def selected(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self._device)

    def queue(self) -> int | None:
        return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream().cuda_stream

    def record(self, work: Work) -> Work:
        """Unlike `torch.cuda.graph`, this does not synchronise the device.

        Graphs recorded on one stream share cuBLAS's workspace, which PyTorch frees along with any of them. So
        each stream has another to record on, where nothing else runs. The workspace is then made during a
        recording, in a pool that only these graphs use, and that the first of them keeps alive.
        """
        work()  # Kernels are loaded on first use, which cannot be recorded.
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        with _exclusive:
            pool = self._pools.get(current) or _Pool(_private_stream_beside(current), graph)
            side, first = pool.side, pool.first
            side.wait_stream(current)
            with torch.cuda.stream(side):
                graph.capture_begin(
                    None if graph is first else first.pool(), capture_error_mode="thread_local"
                )
                try:
                    work()
                finally:
                    graph.capture_end()
            current.wait_stream(side)
            self._pools[current] = pool
        return functools.partial(pool.replay, graph)


class Interpreter:
    """Runs the same source with NumPy, and plans as for an A100."""

    shared_memory = 163 * 1024

    def build(self, source: Source) -> Launcher:
        from triton.runtime.interpreter import InterpretedFunction

        names = _define(source, InterpretedFunction, _HostLibdevice())
        names["add"] = tl.standard._sum_combine  # The only sum that the interpreter runs on whole arrays.

        def launch(programs: int, arguments: Sequence[Tensor | int]) -> None:
            with _exclusive:
                names[KERNEL_NAME][programs,](*arguments)

        return launch

    def selected(self) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")  # Spare lanes divide by zero freely.

    def queue(self) -> int | None:
        return 0

    def record(self, work: Work) -> Work:
        return work


class _HostLibdevice:
    """The interpreter has no libdevice, so PyTorch's functions of the same names stand in."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = torch.reciprocal if name == "rcp_rn" else getattr(torch, name.removesuffix("_rn"))

        def call(*args: Any) -> Any:
            data = function(*[torch.from_numpy(arg.handle.data.copy()) for arg in args]).numpy()
            handle = type(args[0].handle)(data, args[0].handle.dtype)
            return tl.tensor(handle, tl.block_type(args[0].dtype, list(data.shape)))

        return call


def toolchain_for(device: torch.device) -> Toolchain:
    if triton.knobs.runtime.interpret and device.type in ("cpu", "cuda"):
        return Interpreter()
    if device.type != "cuda":
        raise Unsupported(
            f"Triton needs CUDA tensors, or TRITON_INTERPRET=1, but the device is '{device.type}'"
        )
    if torch.version.hip:
        raise Unsupported("the Triton backend generates code for NVIDIA GPUs only")
    return _gpu(device.index)


@functools.cache
def _gpu(device: int) -> Gpu:
    properties: Any = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.shared_memory_per_block_optin, device)


def stack_bytes(binary: bytes) -> int:
    """The memory in which each thread keeps what its registers cannot. Triton asks a device for this."""
    try:
        with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
            file.write(binary)
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return max(map(int, re.findall(r"STACK:(\d+)", report)))
    except (OSError, RuntimeError, ValueError, subprocess.CalledProcessError) as error:
        raise Unsupported(f"Triton could not build a kernel ({describe(error)})") from error


def describe(error: Exception) -> str:
    """Triton's messages quote source first and give the cause last."""
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1]}"


def _define(source: Source, jit: Callable[..., Any], functions: Any) -> dict[str, Any]:
    """Triton reads a kernel's text back through `inspect`, which finds it in `linecache` with no file."""
    filename = f"<anyorder kernel {next(_serial_numbers)}>"
    linecache.cache[filename] = (len(source.text), None, source.text.splitlines(keepends=True), filename)
    names = {"__name__": "anyorder_generated", "jit": jit, "tl": tl, "libdevice": functions}
    exec(compile(source.text, filename, "exec", dont_inherit=True), names)
    weakref.finalize(names[KERNEL_NAME], linecache.cache.pop, filename, None)
    return names


def _ensure_writable_cache() -> None:
    """Triton passes each binary through its cache folder, which is under the home folder unless set."""
    with _exclusive:
        try:
            os.makedirs(triton.knobs.cache.dir, exist_ok=True)
            tempfile.TemporaryFile(dir=triton.knobs.cache.dir).close()
        except OSError:
            triton.knobs.cache.dir = _private_folder().name


@functools.cache
def _private_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="anyorder-triton-")
