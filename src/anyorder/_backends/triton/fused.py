"""Launches one generated kernel."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anyorder._backends.torch_ops import LEADING
from anyorder._backends.triton.errors import DoesNotFit
from anyorder._backends.triton.source import Layout, generate
from anyorder._backends.triton.toolchain import Toolchain
from anyorder._ir.scan import Role, Scan

# CUDA allows a kernel 4,096 bytes of arguments, and Triton adds a few to ours.
_MAX_ARGUMENTS = 500
# Past this, most kernels spill, and the compiler takes up to half a minute to say so.
_MAX_UNROLLED = 1000


class Sizes(NamedTuple):
    groups: int
    steps: int
    batch: int

    def leading_axes(self, role: Role) -> tuple[int, int, int]:
        """Within this backend every tensor has all three axes, with size 1 where its role has none."""
        steps = self.steps if role is Role.SEQUENCE else 1
        return self.groups, steps, 1 if role is Role.INVARIANT else self.batch


# Reads the operands and fills the results, whose own axes are contiguous.
Runner = Callable[[Sizes, Sequence[Tensor], Sequence[Tensor]], None]


class Target(NamedTuple):
    toolchain: Toolchain
    tf32: bool  # Whether products in float32 may round their factors to it.
    half: torch.dtype | None = None  # What large products in float32 may be computed in.


class Fused:
    """A whole scan in one launch. It can have no totals over the batch."""

    def __init__(self, scan: Scan, target: Target, gated: bool = False, layout: Layout | None = None) -> None:
        source = generate(scan, target.tf32, gated, layout)
        if source.matrix_bytes > target.toolchain.shared_memory:
            raise DoesNotFit("the recurrent weights do not fit on chip")
        if len(source.signature) > _MAX_ARGUMENTS:
            raise DoesNotFit("the step reads and writes more tensors than one kernel can take")
        if source.unrolled > _MAX_UNROLLED and not scan.carries:  # A loop is worth the attempt.
            raise DoesNotFit("each thread would hold too much of the step")
        self._is_recurrent = bool(scan.carries)
        self._tiling = source.tiling
        self._parts = math.prod(layout.parts) if layout else 1
        self._launch = target.toolchain.build(source)

    def __call__(self, sizes: Sizes, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        self.in_chunks(sizes.steps if self._is_recurrent else 1, sizes, operands, results)

    def in_chunks(
        self, span: int, sizes: Sizes, operands: Sequence[Tensor], results: Sequence[Tensor]
    ) -> None:
        """Runs every `span` steps apart. The time axis of carries and row totals then counts those chunks."""
        chunks = math.ceil(sizes.steps / span)
        arguments: list[Tensor | int] = [sizes.steps, span, chunks, sizes.batch]
        for tensor in (*map(with_dense_rows, operands), *results):
            group, time, batch = tensor.stride()[:LEADING]
            arguments += (tensor, group, time if tensor.shape[1] > 1 else 0, batch)
        row_blocks = math.ceil(chunks * sizes.batch / self._tiling.rows)
        self._launch(sizes.groups * row_blocks * self._parts * self._tiling.lane_blocks, arguments)


def with_dense_rows(tensor: Tensor) -> Tensor:
    """Kernels take any strides on the leading axes, but a value's own elements must lie side by side."""
    if tensor.is_contiguous() or tensor[0, 0, 0].is_contiguous():
        return tensor
    return _distinct(tensor).contiguous().expand(tensor.shape)


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """What groups, steps or rows share is converted once."""
    return tensor if tensor.dtype is dtype else _distinct(tensor).to(dtype).expand(tensor.shape)


def _distinct(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:LEADING])]
