"""Memory for kernels. Touching fresh pages costs as much as the arithmetic done on them, so it is reused.

Large blocks ask the system for huge pages, which NumPy does by itself for workspaces.
"""

import ctypes
import functools
import math
import mmap
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from anyorder import _torch
from anyorder._backends.cpu.tiles import CACHE_LINE
from anyorder._ir.ops import Shape

# The C library reuses smaller blocks well enough by itself.
_LEAST_POOLED_BYTES = 1 << 20
_MOST_POOLED_BYTES = 128 << 20
_MOST_WORKSPACE_BYTES = 128 << 20
_LEAST_HUGE_PAGED_BYTES = 4 << 20

_CPU = torch.device("cpu")


class Block(NamedTuple):
    array: Any
    address: int
    size: int

    @classmethod
    def allocate(cls, size: int) -> "Block":
        raw = np.empty(size + CACHE_LINE, np.uint8)
        skip = -raw.ctypes.data % CACHE_LINE
        return cls(raw[skip:], raw.ctypes.data + skip, size)


@functools.cache
def settle_allocator() -> None:
    """Stops glibc from giving a small heap back to the system after each step, only to fault it in again.

    It keeps free memory up to twice the largest block of under 32 MB that a process has freed. Freeing such a
    block, untouched, puts it in the state that any process reaches once it has dropped a large tensor.
    Only the first block is mapped by itself. Later ones would lie in the heap, and spread it over more pages.
    """
    np.empty(30 << 20, np.uint8)


_local = threading.local()


def workspace(size: int) -> Block:
    """Each thread keeps its largest, within a limit. Hold the block for as long as the kernel runs."""
    kept: Block | None = getattr(_local, "workspace", None)
    if kept is not None and kept.size >= size:
        return kept
    _local.workspace = kept = None  # Freed before the larger one is made.
    fresh = Block.allocate(size)
    if size <= _MOST_WORKSPACE_BYTES:
        _local.workspace = fresh
    return fresh


class _Pool:
    """Owns at most half as much again as was ever in use at once, and never more than a fixed limit.

    Its storages are PyTorch's own and fit exactly, so a result can be resized and saved like any other.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: list[_Kept] = []  # The least recently lent comes first.
        self._peak = 0

    def tensor(self, shape: Shape, strides: Shape, dtype: torch.dtype, size: int) -> Tensor:
        with self._lock:  # Held until the tensor exists, since only that marks the storage as in use.
            return torch.empty(0, dtype=dtype, device=_CPU).set_(self._take(size), 0, shape, strides)

    def _take(self, size: int) -> UntypedStorage:
        for kept in reversed(self._kept):
            if kept.size == size and kept.is_free() and kept.is_intact():
                self._kept.remove(kept)
                self._kept.append(kept)
                return kept.storage
        self._kept = [kept for kept in self._kept if kept.is_intact()]
        free = [kept for kept in self._kept if kept.is_free()]
        needed = size + sum(kept.size for kept in self._kept) - sum(kept.size for kept in free)
        if needed > _MOST_POOLED_BYTES:
            return _fresh_storage(size)
        self._peak = max(self._peak, needed)
        spare = min(_MOST_POOLED_BYTES, self._peak * 3 // 2) - needed
        while sum(kept.size for kept in free) > spare:
            self._kept.remove(free.pop(0))
        self._kept.append(_Kept(size))
        return self._kept[-1].storage


class _Kept:
    def __init__(self, size: int) -> None:
        self.storage = _fresh_storage(size)
        self.size, self._address, self._holders = size, self.storage.data_ptr(), self._count_holders()

    def is_intact(self) -> bool:
        """False once its user has resized it, or given it to NumPy or to another process."""
        storage = self.storage
        return storage.nbytes() == self.size and storage.resizable() and storage.data_ptr() == self._address

    def is_free(self) -> bool:
        return self._count_holders() == self._holders

    def _count_holders(self) -> tuple[int, int]:
        """Tensors hold the storage in C++, and `untyped_storage()` hands out this very Python object."""
        return _torch.count_holders(self.storage), sys.getrefcount(self.storage)


def _fresh_storage(size: int) -> UntypedStorage:
    try:
        storage = UntypedStorage(size, device=_CPU)
    except RuntimeError as error:
        raise MemoryError(f"a scan's result needs {size:,} bytes") from error
    if size >= _LEAST_HUGE_PAGED_BYTES and sys.platform == "linux":
        skip = -storage.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(storage.data_ptr() + skip), ctypes.c_size_t(size - skip)
        _c_library().madvise(start, length, mmap.MADV_HUGEPAGE)
    return storage


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


_pool = _Pool()
if hasattr(os, "register_at_fork"):  # Another thread may hold the lock at a fork.
    os.register_at_fork(after_in_child=lambda: setattr(_pool, "_lock", threading.Lock()))


def allocator(shape: Shape, strides: Shape, dtype: torch.dtype) -> Callable[[], Tensor]:
    """Makes uninitialised tensors of a layout that has no gaps."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_POOLED_BYTES or not _torch.COUNTS_HOLDERS:
        return functools.partial(_torch.empty_on_cpu, shape, strides, dtype)
    return functools.partial(_pool.tensor, shape, strides, dtype, size)
