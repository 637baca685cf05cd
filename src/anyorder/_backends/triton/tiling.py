"""How much of a scan one Triton program takes, and how many warps it has for that."""

from typing import NamedTuple

from anyorder._backends.triton.lanes import crosses_lanes, longest_line, works_on_lines
from anyorder._ir.ops import Op
from anyorder._ir.scan import Scan

_WARP = 32
# More threads than this would leave each fewer than the 255 registers that it can address.
_MAX_THREADS = 256
# A loop waits on memory at every step, so it gets a thread for each element, in many small programs.
_LOOP_ELEMENTS = 64
_PARALLEL_ELEMENTS = 256
# The shortest axis that `tl.dot` sums over.
_DOT_DEPTH = 16
# Few rows spread a batch over more of the chip. With 16, an LSTM of width 64 spills registers.
_DOT_ROWS = 4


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

    def share(self, length: int) -> int:
        """How many of a segment's elements each thread holds."""
        return -(-self.rows * self.width(length) // (self.warps * _WARP))

    def shape(self, length: int) -> tuple[int, int]:
        return self.rows, self.width(length)


def choose_tiling(scan: Scan, longest_segment: int) -> Tiling:
    lines = [longest_line(scan, node) for node in scan.nodes if works_on_lines(scan, node)]
    lanes = _power_of_two(max([longest_segment, *lines]))
    elements = _LOOP_ELEMENTS if scan.carries else _PARALLEL_ELEMENTS
    if not any(crosses_lanes(scan, node) for node in scan.nodes):
        lanes = min(lanes, elements)
        return Tiling(elements // lanes, lanes, 1, -(-longest_segment // lanes))
    if any(node.op is Op.MATMUL for node in scan.nodes):
        return Tiling(_DOT_ROWS, max(lanes, _DOT_DEPTH), _DOT_DEPTH, 1)
    return Tiling(max(elements // lanes, 1), lanes, 1, 1)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
