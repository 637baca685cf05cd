"""The ops of a scan's body. Every value is a small typed tensor that belongs to one batch row at one step."""

from enum import Enum
from typing import Any, NamedTuple

Shape = tuple[int, ...]

LARGEST_FLOAT32 = (2 - 2**-23) * 2.0**127


class DType(str, Enum):
    """Narrower types are only ways to store these, and complex numbers are pairs of floats."""

    BOOL = "bool"
    INT64 = "int64"  # Wraps round on overflow.
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    @property
    def is_float(self) -> bool:
        """Only floats have derivatives."""
        return self is DType.FLOAT32 or self is DType.FLOAT64


class Op(str, Enum):
    """The comment beside an op gives its arguments, then its attributes. `signatures` has its types."""

    INPUT = "input"  # ; position among the scan's inputs
    CONST = "const"  # ; the value's repr, so that NaN equals itself and -0.0 differs from 0.0

    CAST = "cast"  # x; the DType. Rounds to an integer towards zero, and to some integer if none is near
    NEG = "neg"
    ABS = "abs"
    SIGN = "sign"  # 0 at zero and at NaN
    FLOOR = "floor"
    SQRT = "sqrt"
    EXP = "exp"
    EXPM1 = "expm1"
    LOG = "log"
    LOG1P = "log1p"
    TANH = "tanh"
    SIGMOID = "sigmoid"
    SIN = "sin"
    COS = "cos"
    ATAN = "atan"
    ERF = "erf"
    ERFC = "erfc"

    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    DIV = "div"
    POW = "pow"
    QUOTIENT = "quotient"  # Of integers, rounded towards zero. Some integer if the divisor is zero
    FMOD = "fmod"  # The exact remainder, with the sign of the dividend. For integers, what QUOTIENT leaves
    MAXIMUM = "maximum"  # NaN if either is
    MINIMUM = "minimum"  # NaN if either is
    AND = "and"
    OR = "or"
    XOR = "xor"
    LT = "lt"
    LE = "le"
    EQ = "eq"
    NE = "ne"
    WHERE = "where"  # condition, if true, if false

    # These give their first argument, and only shape derivatives. No backend sees them.
    DETACH = "detach"
    ALIAS = "alias"  # x; a number that tells it from equal values, so that a gradient by it is its own
    # x, n sources, anything else; a Scan, n. The cotangent goes to the sources, and not to x. That scan has
    # no carry, takes the cotangent, this node and the arguments after x, and returns the sources' shares.
    CUSTOM = "custom"
    # x, one boolean. Where that is false it gives zero, and has no derivative at all. No backend sees it.
    GUARD = "guard"

    BROADCAST = "broadcast"  # x, of the same rank; the new shape
    RESHAPE = "reshape"  # x; the new shape
    TRANSPOSE = "transpose"  # x; the permutation
    SLICE = "slice"  # x; axis, start, stop, step
    JOIN = "join"  # pieces; axis

    SUM = "sum"  # x; axes, which stay with size 1
    MAX = "max"  # x; axes, which stay with size 1

    # x (..., K) and an invariant input (K, N), or x (heads, ..., K) and (heads, K, N);
    # 1 if the matrix is stored as (N, K)
    MATMUL = "matmul"
    TAKE = "take"  # An invariant input (V, N), index (...). Gives those rows, (..., N)

    # These two have no value at any one step. They are only ever terms of a total over time and batch.
    # a (..., K) and b (..., N) give (K, N), summed over the other axes; 1 if a first axis of heads is kept
    OUTER = "outer"
    PUT = "put"  # x (..., N), index (...); V. Adds x into those rows of (V, N) zeros, in a fixed order

    # These work along the last axis. Here and above, an index out of range counts as the nearest in range.
    ARGSORT = "argsort"  # x. Stable and ascending, with NaN last
    GATHER = "gather"  # x, index
    SCATTER = "scatter"  # x, index; the result's width. Adds x into zeros
    OVERWRITE = "overwrite"  # x, index, values. Of several writes to one place, the last stays
    RECUR = "recur"  # a, b; 1 to run from the end. h[i] = a[i] h[i-1] + b[i], with h[0] = b[0]

    # These work on the last two axes. A matrix that does not suit gives NaN or infinity.
    BMM = "bmm"  # a (..., M, K), b (..., K, N)
    SOLVE = "solve"  # a (..., N, N), b (..., N, K); a's `Form`. Gives x, where a x = b
    CHOLESKY = "cholesky"  # a, of which it reads the lower triangle. Lower triangular, with zeros above
    LOGDET = "logdet"  # a. The logarithm of the determinant's size, as (..., 1, 1)
    DETSIGN = "detsign"  # a. The determinant's sign, as (..., 1, 1): 0 if pivoting finds it singular


class Form:
    """What SOLVE may assume of its matrix. A general one is solved with partial pivoting."""

    GENERAL, LOWER, UPPER = range(3)


class Node(NamedTuple):
    """One op. `args` are the positions of earlier nodes."""

    op: Op
    args: tuple[int, ...]
    shape: Shape
    dtype: DType
    attrs: tuple[Any, ...] = ()

    @property
    def number(self) -> float:
        """A constant's value."""
        return float(self.attrs[0]) if self.dtype.is_float else int(self.attrs[0])


class MalformedScan(ValueError):
    """A scan, or one op in it, breaks the rules of the IR."""


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
