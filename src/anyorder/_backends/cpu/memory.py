"""Memory for kernels. Touching fresh pages costs as much as the arithmetic done on them, so it is reused.

It comes from NumPy, which asks the system for huge pages when an array is large.
"""

import functools
import math
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyorder._backends.cpu.tiles import CACHE_LINE
from anyorder._ir.ops import Shape

# The C library reuses smaller blocks well enough by itself.
_LEAST_POOLED_BYTES = 1 << 20
_MOST_POOLED_BYTES = 128 << 20
_MOST_WORKSPACE_BYTES = 128 << 20

_NUMPY_TYPES: dict[torch.dtype, "np.dtype[Any]"] = {
    torch.bool: np.dtype(np.bool_),
    torch.int64: np.dtype(np.int64),
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}


class Block(NamedTuple):
    array: Any
    address: int
    size: int

    @classmethod
    def allocate(cls, size: int) -> "Block":
        raw = np.empty(size + CACHE_LINE, np.uint8)
        skip = -raw.ctypes.data % CACHE_LINE
        return cls(raw[skip:], raw.ctypes.data + skip, size)


def settle_allocator() -> None:
    """Stops glibc from giving a small heap back to the system after each step, only to fault it in again.

    It keeps free memory up to twice the largest block of under 32 MB that a process has freed. Freeing such a
    block, untouched, puts it in the state that any process reaches once it has dropped a large tensor.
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


class _Lease(np.ndarray[Any, Any]):
    """A tensor's storage holds this, so it dies exactly when the last view of that storage does."""

    block: Block
    returns: deque[Block]

    def __del__(self) -> None:
        # This can run at any moment on any thread, so it takes no lock.
        self.returns.append(self.block)


class _Pool:
    """Owns at most half as much again as was ever in use at once, and never more than a fixed limit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._returned: deque[Block] = deque()
        self._free: dict[int, list[Block]] = defaultdict(list)
        self._owned = self._in_use = self._peak = 0

    def array(self, shape: Shape, strides: Shape, dtype: np.dtype[Any], size: int) -> Any:
        grain = (
            1 << size.bit_length() - 3
        )  # Four sizes to each doubling, so that similar lengths share blocks.
        with self._lock:
            block = self._take(-(-size // grain) * grain)
        if block is None:
            return np.ndarray(shape, dtype, Block.allocate(size).array, strides=strides)
        lease = _Lease(shape, dtype, block.array, strides=strides)
        lease.block, lease.returns = block, self._returned
        return lease

    def _take(self, size: int) -> Block | None:
        while self._returned:
            block = self._returned.popleft()
            self._in_use -= block.size
            self._free[block.size].append(block)
        if self._free[size]:
            block = self._free[size].pop()
        elif self._in_use + size > _MOST_POOLED_BYTES:
            return None
        else:
            limit = min(_MOST_POOLED_BYTES, max(self._peak, self._in_use + size) * 3 // 2)
            for blocks in self._free.values():
                while blocks and self._owned + size > limit:
                    self._owned -= blocks.pop().size
            block = Block.allocate(size)
            self._owned += size
        self._in_use += size
        self._peak = max(self._peak, self._in_use)
        return block


_pool = _Pool()
if hasattr(os, "register_at_fork"):  # Another thread may hold the lock at a fork.
    os.register_at_fork(after_in_child=lambda: setattr(_pool, "_lock", threading.Lock()))


def allocator(shape: Shape, strides: Shape, dtype: torch.dtype) -> Callable[[], Tensor]:
    """Makes uninitialised tensors of a layout that has no gaps."""
    scalar = _NUMPY_TYPES[dtype]
    size = math.prod(shape) * scalar.itemsize
    if size < _LEAST_POOLED_BYTES:
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=torch.device("cpu"))
    in_bytes = tuple(stride * scalar.itemsize for stride in strides)
    return lambda: torch.from_numpy(_pool.array(shape, in_bytes, scalar, size))
