"""The register tile of the matrix product, for each kind of processor and each dtype."""

from typing import NamedTuple

from anyorder._backends.cpu.llvm import BYTE, DOUBLE, FLOAT, INT, Type
from anyorder._backends.cpu.target import Target
from anyorder._ir.ops import DType

CACHE_LINE = 64
# Multiply-adds that a core keeps in flight: two units, four cycles each.
IN_FLIGHT = 8
# How each dtype lies in memory. In a register, a boolean is one bit.
STORED = {DType.BOOL: BYTE, DType.INT64: INT, DType.FLOAT32: FLOAT, DType.FLOAT64: DOUBLE}

# (rows, vectors), by the number of vector registers. A tile holds rows × vectors sums, one register for each
# vector of weights, and a broadcast.
_SHAPES = {32: (6, 4), 16: (6, 2)}


class Tile(NamedTuple):
    vector: Type
    rows: int
    vectors: int

    @classmethod
    def of(cls, target: Target, dtype: DType) -> "Tile":
        """Booleans take as many lanes as the floats whose comparisons they mostly are."""
        scalar = STORED[dtype]
        return cls(scalar.times(target.vector_bits // max(scalar.bits, 32)), *_SHAPES[target.registers])

    @property
    def lanes(self) -> int:
        return self.vector.lanes

    @property
    def scalar(self) -> Type:
        return self.vector.times(1)

    @property
    def itemsize(self) -> int:
        return self.vector.bits // 8

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def panel_width(self, width: int) -> int:
        """A matrix is packed as panels of this many columns, each contiguous and padded with zeros."""
        return min(self.columns, round_up(width, self.lanes))

    def packed_size(self, depth: int, width: int) -> int:
        return depth * round_up(width, self.panel_width(width))


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
