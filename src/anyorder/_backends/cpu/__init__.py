"""The CPU backend: explicit vector code for this machine, generated through llvmlite."""

import dataclasses
import functools

import llvmlite.binding

from anyorder._backends.cpu.interrupts import off_main_thread
from anyorder._backends.cpu.launcher import CpuKernel
from anyorder._backends.cpu.limits import check_limits
from anyorder._backends.cpu.memory import settle_allocator
from anyorder._backends.cpu.target import current_target
from anyorder._backends.cpu.variants import Variants
from anyorder._backends.kernel import Kernel, Unsupported
from anyorder._transforms.schedule import Schedule

_compile = functools.lru_cache(maxsize=64)(Variants)


def compile_kernel(scheduled: Schedule) -> Kernel:
    """An exception between two of llvmlite's calls could leave its lock held, or free an object twice."""
    return off_main_thread(lambda: _kernel(scheduled))


def _kernel(scheduled: Schedule) -> Kernel:
    check_limits(scheduled.scan)
    _require_executable_memory()
    settle_allocator()
    target = current_target()
    is_known = target.is_x86 or (target.is_arm and not target.is_windows)
    if "-sse4.1" in target.features.split(",") or not is_known:
        # LLVM would call the C library by name, and the loader resolves no names.
        raise Unsupported(f"there is no kernel for this processor ({target.cpu}, {target.triple})")
    # The direction of time is only the sign of a stride.
    forwards = dataclasses.replace(scheduled.scan, reverse=False)
    return CpuKernel(scheduled.scan, _compile(forwards, target))


def _require_executable_memory() -> None:
    try:
        llvmlite.binding.check_jit_execution()
    except OSError as error:
        raise Unsupported(f"this system forbids executable memory ({error})") from error
