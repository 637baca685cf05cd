"""Puts all that a CPU kernel touches against unreadable pages, so that a stray access ends the process."""

import contextlib
import ctypes
import mmap
from unittest import mock

import numpy as np
import torch

from anyorder._backends.cpu import launcher, memory
from anyorder._backends.cpu.tiles import CACHE_LINE
from anyorder._bridge import warm

SIDES = ("start", "end")
_NO_ACCESS = 0
_NAN_BYTE = 0xFF  # In float32 and in float64.

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def guarded_bytes(size, side):
    """Memory full of NaN, whose start or end touches a page that can be neither read nor written."""
    page = mmap.PAGESIZE
    room = -(-size // page) * page
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    whole[page:-page] = _NAN_BYTE
    for offset in (0, page + room):
        assert _mprotect(whole.ctypes.data + offset, page, _NO_ACCESS) == 0
    first = page if side == "start" else page + room - size
    return whole[first : first + size]


def span(shape, strides):
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def guarded_tensor(shape, strides, dtype, side):
    scalar = np.dtype(str(dtype).removeprefix("torch."))
    raw = guarded_bytes(span(shape, strides) * scalar.itemsize, side)
    return torch.from_numpy(np.ndarray(shape, scalar, raw, strides=[n * scalar.itemsize for n in strides]))


def _bits(tensor):
    """All the memory from the first element to the last."""
    size = span(tensor.shape, tensor.stride()) * tensor.dtype.itemsize
    return ctypes.string_at(tensor.data_ptr(), size)


@contextlib.contextmanager
def guard_pages(side):
    """Guards each launch's operands, results and workspace, and checks that it leaves the operands alone.

    Results and workspace start as NaN, so whatever is read or returned without being written shows.
    """
    run = launcher.CpuKernel.__call__

    def guarded_copy(operand):
        copy, bits = guarded_tensor(operand.shape, operand.stride(), operand.dtype, side), _bits(operand)
        ctypes.memmove(copy.data_ptr(), bits, len(bits))
        return copy

    def run_guarded(kernel, operands, extent):
        copies = [None if operand is None else guarded_copy(operand) for operand in operands]
        results = run(kernel, copies, extent)
        pairs = [pair for pair in zip(operands, copies, strict=True) if pair[0] is not None]
        assert all(_bits(operand) == _bits(copy) for operand, copy in pairs), "a kernel wrote to an operand"
        return results

    def allocator(shape, strides, dtype):
        return lambda: guarded_tensor(shape, strides, dtype, side)

    def workspace(size):
        array = guarded_bytes(max(-(-size // CACHE_LINE), 1) * CACHE_LINE, side)
        return memory.Block(array, array.ctypes.data, size)

    with (
        mock.patch.multiple(launcher.CpuKernel, __call__=run_guarded, prepared=None),
        mock.patch.object(warm, "known", {}),
        mock.patch.multiple(memory, allocator=allocator, workspace=workspace),
    ):
        yield
