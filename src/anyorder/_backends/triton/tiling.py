"""How much of a scan one Triton program takes, and how many warps it has for that."""

from typing import NamedTuple

import torch

from anyorder._backends.kernel import Unsupported
from anyorder._backends.triton.lanes import MAX_ROW_LANES, crosses_lanes
from anyorder._ir.ops import Op
from anyorder._ir.scan import Scan

_WARP = 32
# More threads than this would leave each fewer than the 255 registers that it can address.
_MAX_THREADS = 256
# A loop waits on memory at every step, so it gets a thread for each element, in many small programs.
_LOOP_ELEMENTS = 64
_PARALLEL_ELEMENTS = 256
# The shortest axis that `tl.dot` sums over, and the height of a tensor core's tile.
_DOT_SIDE = 16
# Without tensor cores a product's time grows with its rows, so rows are spread over more of the chip.
_PLAIN_DOT_ROWS = 4


class Precision(NamedTuple):
    dtype: torch.dtype
    tf32: bool = False


class Tiling(NamedTuple):
    rows: int
    lanes: int
    min_lanes: int
    lane_blocks: int  # Programs that share each row, where no op crosses lanes.

    @property
    def warps(self) -> int:
        return min(max(self.rows * self.lanes, _WARP), _MAX_THREADS) // _WARP

    def width(self, length: int) -> int:
        """The lanes of the tile that holds a segment. A single element is broadcast to its readers."""
        return 1 if length == 1 else min(max(_power_of_two(length), self.min_lanes), self.lanes)


def choose_tiling(scan: Scan, longest_segment: int, precision: Precision) -> Tiling:
    lanes = _power_of_two(longest_segment)
    elements = _LOOP_ELEMENTS if scan.carries else _PARALLEL_ELEMENTS
    if not any(crosses_lanes(scan, node) for node in scan.nodes):
        lanes = min(lanes, elements)
        return Tiling(elements // lanes, lanes, 1, -(-longest_segment // lanes))
    if lanes > MAX_ROW_LANES:
        raise Unsupported(f"the step sums over features beside a value of more than {MAX_ROW_LANES} elements")
    if any(node.op is Op.MATMUL for node in scan.nodes):
        tensor_cores = precision.tf32 or precision.dtype is torch.float64
        return Tiling(_DOT_SIDE if tensor_cores else _PLAIN_DOT_ROWS, max(lanes, _DOT_SIDE), _DOT_SIDE, 1)
    return Tiling(max(elements // lanes, 1), lanes, 1, 1)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
