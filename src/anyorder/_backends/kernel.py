"""What the bridge asks of a backend."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from anyorder._ir.ops import DType


class Extent(NamedTuple):
    """The sizes that a scan leaves open. With `groups`, every operand and result has that leading axis."""

    steps: int
    batch: int
    groups: int | None = None

    @property
    def group_axis(self) -> tuple[int, ...]:
        return () if self.groups is None else (self.groups,)


Prepared = Callable[[Sequence[Tensor | None]], list[Tensor]]


class Kernel(Protocol):
    """It may also have `prepared(operands, extent, rows_first)`, a quicker call for operands like those.

    That call may lay out the sequences among the first `rows_first` results with time after the rows.
    """

    def __call__(self, operands: Sequence[Tensor | None], extent: Extent) -> list[Tensor]:
        """One fresh tensor for each result, none of them a view.

        The bridge has vetted the operands: each has memory behind it and exactly the shape, dtype and device
        that its input calls for, and no size in `extent` is zero. Strides are arbitrary, and are zero along
        the group axis for an operand that the groups share. None is a carry that starts at zero.
        """


class Unsupported(Exception):
    """A backend cannot run this scan. The message tells the user why."""


class FallbackWarning(UserWarning):
    """A scan ran in a slower way than it should. Its result is right."""


TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.value) for dtype in DType}
