"""The CPU backend: explicit vector code for this machine, generated through llvmlite."""

import dataclasses
import functools

import llvmlite.binding
import torch

from anyorder._backends.cpu.driver import kernel_module
from anyorder._backends.cpu.interrupts import off_main_thread
from anyorder._backends.cpu.launcher import CpuKernel
from anyorder._backends.cpu.limits import check_limits
from anyorder._backends.cpu.llvm import DOUBLE, FLOAT
from anyorder._backends.cpu.lowering import lower
from anyorder._backends.cpu.memory import settle_allocator
from anyorder._backends.cpu.program import Program
from anyorder._backends.cpu.runtime import load_runtime
from anyorder._backends.cpu.scalar_scan import is_scalar_scan, scalar_module
from anyorder._backends.cpu.target import MachineCode, Target, current_target
from anyorder._backends.cpu.tiles import Tile
from anyorder._backends.kernel import Kernel, Unsupported
from anyorder._ir.scan import Scan
from anyorder._transforms.schedule import Schedule, schedule
from anyorder._transforms.slices import push_slices


def compile_kernel(scheduled: Schedule, dtype: torch.dtype) -> Kernel:
    """An exception between two of llvmlite's calls could leave its lock held, or free an object twice."""
    return off_main_thread(lambda: _kernel(scheduled, dtype))


def _kernel(scheduled: Schedule, dtype: torch.dtype) -> Kernel:
    check_limits(scheduled.scan)
    _require_executable_memory()
    settle_allocator()
    target = current_target()
    if "-sse4.1" in target.features.split(",") or not (target.is_x86 or target.is_arm):
        # LLVM would call the C library by name, and the loader resolves no names.
        raise Unsupported(f"there is no kernel for this processor ({target.cpu}, {target.triple})")
    tile = Tile.of(target, FLOAT if dtype is torch.float32 else DOUBLE)
    # The direction of time is only the sign of a stride.
    forwards = dataclasses.replace(scheduled.scan, reverse=False)
    return CpuKernel(scheduled.scan, *_compile(forwards, target, tile), tile, dtype)


@functools.lru_cache(maxsize=64)
def _compile(scan: Scan, target: Target, tile: Tile) -> tuple[Program | None, MachineCode]:
    if is_scalar_scan(scan):
        return None, MachineCode(target, scalar_module(scan, target, tile))
    program = lower(schedule(push_slices(scan)), tile)
    return program, MachineCode(target, kernel_module(program, target, tile, load_runtime(target, tile)))


def _require_executable_memory() -> None:
    try:
        llvmlite.binding.check_jit_execution()
    except OSError as error:
        raise Unsupported(f"this system forbids executable memory ({error})") from error
