"""The ops of a scan's body, and the shape that each one gives.

Every value is a small floating-point tensor that belongs to one batch row at one step. Truth values are 0 and
1, and indices are whole numbers, so one dtype serves a whole scan.
"""

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Op(str, Enum):
    """The comment beside an op gives its arguments, then its attributes."""

    INPUT = "input"  # ; position among the scan's inputs
    CONST = "const"  # ; the value's repr, so that NaN equals itself and -0.0 differs from 0.0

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
    ERF = "erf"
    DETACH = "detach"

    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    DIV = "div"
    POW = "pow"
    MAXIMUM = "maximum"  # NaN if either is
    MINIMUM = "minimum"  # NaN if either is
    LT = "lt"
    LE = "le"
    EQ = "eq"
    NE = "ne"
    WHERE = "where"  # condition (non-zero is true), if true, if false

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
    # a (..., K) and b (..., N) give (K, N), summed over the other axes; 1 if a first axis of heads is kept.
    # It feeds only totals, directly or through ADD.
    OUTER = "outer"

    # These work along the last axis.
    ARGSORT = "argsort"  # x. Stable and ascending, with NaN last
    GATHER = "gather"  # x, index
    SCATTER = "scatter"  # x, index; the result's width. Adds x into zeros
    RECUR = "recur"  # a, b; 1 to run from the end. h[i] = a[i] h[i-1] + b[i], with h[0] = b[0]


UNARY = frozenset(
    {Op.NEG, Op.ABS, Op.SIGN, Op.FLOOR, Op.SQRT, Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P}
    | {Op.TANH, Op.SIGMOID, Op.SIN, Op.COS, Op.ERF, Op.DETACH}
)
COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE})
BINARY = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.POW, Op.MAXIMUM, Op.MINIMUM}) | COMPARISONS
ELEMENTWISE = UNARY | BINARY | {Op.WHERE}
VIEWS = frozenset({Op.BROADCAST, Op.RESHAPE, Op.TRANSPOSE, Op.SLICE})
REDUCTIONS = frozenset({Op.SUM, Op.MAX})
PRODUCTS = frozenset({Op.MATMUL, Op.OUTER})
ALONG_LAST_AXIS = frozenset({Op.ARGSORT, Op.GATHER, Op.SCATTER, Op.RECUR})


class Node(NamedTuple):
    """One op. `args` are the positions of earlier nodes."""

    op: Op
    args: tuple[int, ...]
    shape: Shape
    attrs: tuple[Any, ...] = ()


class MalformedScan(ValueError):
    """A scan, or one op in it, breaks the rules of the IR."""


def result_shape(op: Op, shapes: Sequence[Shape], attrs: tuple[int, ...]) -> Shape:
    """The shape of any op but a leaf. Kernels trust these checks to keep them inside their buffers."""
    try:
        shape = _shape_if_valid(op, shapes, attrs)
    except (ValueError, IndexError):  # The wrong number of arguments, attributes or axes.
        shape = None
    if shape is None or (shape and min(shape) < 1):
        raise MalformedScan(f"{op.value} cannot take shapes {list(shapes)} with attributes {attrs}")
    return shape


def _shape_if_valid(op: Op, shapes: Sequence[Shape], attrs: tuple[int, ...]) -> Shape | None:
    first = shapes[0]
    if op in ELEMENTWISE:
        arity = 1 if op in UNARY else 2 if op in BINARY else 3
        return first if list(shapes) == [first] * arity and not attrs else None
    if attrs and min(attrs) < 0:
        return None
    if op is Op.JOIN:
        (axis,) = attrs
        size = sum([shape[axis] for shape in shapes])
        joined = [with_size(shape, axis, size) for shape in shapes]
        return joined[0] if joined == [joined[0]] * len(joined) else None
    if op in PRODUCTS:
        return _product_shape(op, shapes, attrs)
    if op in ALONG_LAST_AXIS:
        return _last_axis_shape(op, shapes, attrs) if first else None
    (x,) = shapes
    if op is Op.BROADCAST:
        return attrs if all(old in (1, new) for old, new in zip(x, attrs, strict=True)) else None
    if op is Op.RESHAPE:
        return attrs if math.prod(attrs) == math.prod(x) else None
    if op is Op.TRANSPOSE:
        return tuple([x[axis] for axis in attrs]) if sorted(attrs) == list(range(len(x))) else None
    if op is Op.SLICE:
        axis, start, stop, step = attrs
        return with_size(x, axis, len(range(start, stop, step))) if stop <= x[axis] else None
    if op in REDUCTIONS and list(attrs) == sorted(set(attrs)) and attrs[-1] < len(x):
        return tuple([1 if axis in attrs else size for axis, size in enumerate(x)])
    return None


def _product_shape(op: Op, shapes: Sequence[Shape], attrs: tuple[int, ...]) -> Shape | None:
    (a, b), (flag,) = shapes, attrs
    if flag > 1:
        return None
    if op is Op.OUTER:
        return (*a[:flag], a[-1], b[-1]) if a[:-1] == b[:-1] and len(a) > flag else None
    inner, outer = (b[-1], b[-2]) if flag else (b[-2], b[-1])
    heads_match = len(b) == 2 or (len(b) == 3 and len(a) > 1 and a[0] == b[0])
    return (*a[:-1], outer) if heads_match and a[-1] == inner else None


def _last_axis_shape(op: Op, shapes: Sequence[Shape], attrs: tuple[int, ...]) -> Shape | None:
    if op is Op.ARGSORT:
        (x,) = shapes
        return None if attrs else x
    a, b = shapes
    if op is Op.GATHER:
        return b if b and a[:-1] == b[:-1] and not attrs else None
    (attr,) = attrs
    if a != b:
        return None
    if op is Op.SCATTER:
        return (*a[:-1], attr)
    return a if attr <= 1 else None


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
