"""Memory for kernels. Touching fresh pages costs as much as the arithmetic done on them, so it is reused."""

import threading
from typing import Any

import numpy as np

from anyorder._backends.cpu.tiles import CACHE_LINE

# A larger workspace is given back after each launch.
_MOST_KEPT_BYTES = 128 << 20

_local = threading.local()


def workspace(size: int) -> tuple[Any, int]:
    """An owner, to hold during the launch, and the aligned address of at least `size` bytes."""
    kept: tuple[Any, int] | None = getattr(_local, "workspace", None)
    if kept is not None and len(kept[0]) >= size + CACHE_LINE:
        return kept
    _local.workspace = kept = None  # Freed before the larger one is made.
    owner = np.empty(size + CACHE_LINE, np.uint8)
    fresh = owner, owner.ctypes.data + -owner.ctypes.data % CACHE_LINE
    if size <= _MOST_KEPT_BYTES:
        _local.workspace = fresh
    return fresh
