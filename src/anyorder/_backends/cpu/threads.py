"""Runs generated code on PyTorch's own thread pool."""

import contextlib
import ctypes
import functools
import glob
import os
from collections.abc import Sequence

import torch

from anyorder._backends import forks
from anyorder._backends.cpu.llvm import INT, INT32, POINTER, Function, Module, Operand, Register
from anyorder._backends.warning import warn_once

# A task is `void task(begin, end, context)`. Tasks may run one after another, so none waits for another.
TASK = (INT, INT, POINTER)


def thread_count() -> int:
    count = torch.get_num_threads()
    if count > 1 and forks.is_child:  # It may inherit a pool whose threads are gone, and using that hangs.
        _warn_of_one_thread(
            "this process was forked. Start it with 'spawn', or call torch.set_num_threads(1) in it"
        )
        return 1
    if count > 1 and parallel_for_address() is None:
        _warn_of_one_thread("this PyTorch has no torch_parallel_for")
        return 1
    return count


def _warn_of_one_thread(reason: str) -> None:
    warn_once(f"anyorder is running its kernels on one thread, because {reason}")


@functools.cache
def parallel_for_address() -> int | None:
    """Of `torch_parallel_for`, in PyTorch's stable C interface."""
    for path in glob.glob(os.path.join(glob.escape(os.path.dirname(torch.__file__)), "lib", "*torch_cpu.*")):
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.cast(ctypes.CDLL(path).torch_parallel_for, ctypes.c_void_p).value
    return None


def task_function(module: Module, name: str) -> Function:
    return module.function(name, TASK, "noinline")


def fork(function: Function, task: Register, count: Register, context: Register) -> None:
    """Runs tasks 0 to `count`, and returns when all are done."""
    with function.when(count.equals(1)):
        function.call(task, [0, 1, context])
    with function.when(count > 1):
        function.call(function.linked(parallel_for_address() or 0), [0, count, 1, task, context], INT32)


def share(total: Operand, task: Register, tasks: Register) -> Register:
    """Where a task's even share of the work starts."""
    return task * total // tasks


def pack_context(function: Function, fields: Sequence[Operand]) -> Register:
    context = function.stack(INT, len(fields))
    for position, field in enumerate(fields):
        (context + 8 * position).store(function.integer(field))
    return context
