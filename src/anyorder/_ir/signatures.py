"""One row for each op: what it takes, what it gives, and where its derivative goes.

Kernels trust these checks to keep them inside their buffers.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anyorder._ir.ops import DType, Form, MalformedScan, Node, Op, Shape, with_size

Attrs = tuple[Any, ...]
# Gives None, or raises ValueError or IndexError, for shapes or attributes that the op cannot take.
ShapeRule = Callable[[Sequence[Shape], Attrs], Shape | None]


def _same(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    return shapes[0] if shapes.count(shapes[0]) == len(shapes) else None


def _first(shapes: Sequence[Shape], attrs: Attrs) -> Shape:
    return shapes[0]


def _guard(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    x, condition = shapes
    return None if condition else x


def _broadcast(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    return attrs if all(old in (1, new) for old, new in zip(shapes[0], attrs, strict=True)) else None


def _reshape(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    return attrs if math.prod(attrs) == math.prod(shapes[0]) else None


def _transpose(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    (x,) = shapes
    return tuple([x[axis] for axis in attrs]) if sorted(attrs) == list(range(len(x))) else None


def _slice(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    (x,), (axis, start, stop, step) = shapes, attrs
    return with_size(x, axis, len(range(start, stop, step))) if stop <= x[axis] else None


def _join(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    (axis,) = attrs
    size = sum([shape[axis] for shape in shapes])
    return _same([with_size(shape, axis, size) for shape in shapes], ())


def _reduction(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    (x,) = shapes
    is_valid = list(attrs) == sorted(set(attrs)) and attrs[-1] < len(x)
    return tuple([1 if axis in attrs else size for axis, size in enumerate(x)]) if is_valid else None


def _matmul(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    (a, b), (flag,) = shapes, attrs
    inner, outer = (b[-1], b[-2]) if flag else (b[-2], b[-1])
    heads_match = len(b) == 2 or (len(b) == 3 and len(a) > 1 and a[0] == b[0])
    return (*a[:-1], outer) if flag <= 1 and heads_match and a[-1] == inner else None


def _outer(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    (a, b), (flag,) = shapes, attrs
    return (*a[:flag], a[-1], b[-1]) if flag <= 1 and a[:-1] == b[:-1] and len(a) > flag else None


def _take(shapes: Sequence[Shape], attrs: Attrs) -> Shape:
    (_, width), index = shapes
    return (*index, width)


def _put(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    x, index = shapes
    return (attrs[0], x[-1]) if x[:-1] == index else None


def _lines(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    return _same(shapes, ()) if shapes[0] and max(attrs, default=0) <= 1 else None


def _gather(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    x, index = shapes
    return index if x and index and x[:-1] == index[:-1] else None


def _scatter(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    x, index = shapes
    return (*x[:-1], attrs[0]) if x and x == index else None


def _overwrite(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    x, index, values = shapes
    return x if _gather((x, index), ()) == values else None


def _bmm(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    a, b = shapes
    return (*a[:-2], a[-2], b[-1]) if a[:-2] == b[:-2] and a[-1] == b[-2] else None


def _solve(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    return _bmm(shapes, ()) if _square(shapes, ()) and attrs[0] <= Form.UPPER else None


def _square(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    return shapes[0] if shapes[0][-1] == shapes[0][-2] else None


def _of_square(shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    return (*shapes[0][:-2], 1, 1) if _square(shapes, ()) else None


_ANY = frozenset(DType)
_FLOATS = frozenset({DType.FLOAT32, DType.FLOAT64})
_NUMBERS = _FLOATS | {DType.INT64}
_BITS = _ANY - _FLOATS
_FIXED = {"b": DType.BOOL, "i": DType.INT64}


class Signature(NamedTuple):
    """`takes` has a letter for each argument. Those marked x or c share one dtype from `domain`.

    A derivative passes through an x, and not through a c. b is boolean, and i an integer.
    """

    takes: str
    domain: frozenset[DType]
    shape: ShapeRule = _same
    attrs: int | None = 0  # How many, if that is fixed.
    gives: DType | None = None  # Otherwise the shared dtype.


_FUNCTIONS = (Op.SQRT, Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.TANH, Op.SIGMOID, Op.SIN, Op.COS, Op.ATAN)
_ELEMENTWISE = {
    Op.CAST: Signature("x", _ANY, attrs=1),
    **dict.fromkeys((Op.NEG, Op.ABS), Signature("x", _NUMBERS)),
    Op.SIGN: Signature("c", _NUMBERS),
    Op.FLOOR: Signature("c", _FLOATS),
    **dict.fromkeys((*_FUNCTIONS, Op.ERF, Op.ERFC), Signature("x", _FLOATS)),
    **dict.fromkeys((Op.ADD, Op.SUB, Op.MUL, Op.FMOD, Op.MAXIMUM, Op.MINIMUM), Signature("xx", _NUMBERS)),
    **dict.fromkeys((Op.DIV, Op.POW), Signature("xx", _FLOATS)),
    Op.QUOTIENT: Signature("cc", frozenset({DType.INT64})),
    **dict.fromkeys((Op.AND, Op.OR, Op.XOR), Signature("cc", _BITS)),
    **dict.fromkeys((Op.LT, Op.LE, Op.EQ, Op.NE), Signature("cc", _NUMBERS, gives=DType.BOOL)),
    Op.WHERE: Signature("bxx", _ANY),
    Op.DETACH: Signature("c", _FLOATS),
    Op.ALIAS: Signature("x", _FLOATS, attrs=1),
}
_VIEWS = {
    Op.BROADCAST: Signature("x", _ANY, _broadcast, None),
    Op.RESHAPE: Signature("x", _ANY, _reshape, None),
    Op.TRANSPOSE: Signature("x", _ANY, _transpose, None),
    Op.SLICE: Signature("x", _ANY, _slice, 4),
}
_REDUCTIONS = dict.fromkeys((Op.SUM, Op.MAX), Signature("x", _NUMBERS, _reduction, None))
_ON_INVARIANTS = {Op.MATMUL: Signature("xx", _FLOATS, _matmul, 1), Op.TAKE: Signature("xi", _ANY, _take)}
_TERMS = {Op.OUTER: Signature("xx", _FLOATS, _outer, 1), Op.PUT: Signature("xi", _FLOATS, _put, 1)}
_ALONG_LAST_AXIS = {
    Op.ARGSORT: Signature("c", _NUMBERS, _lines, gives=DType.INT64),
    Op.GATHER: Signature("xi", _ANY, _gather),
    Op.SCATTER: Signature("xi", _NUMBERS, _scatter, 1),
    Op.OVERWRITE: Signature("xix", _NUMBERS, _overwrite),
    Op.RECUR: Signature("xx", _NUMBERS, _lines, 1),
}
_ON_MATRICES = {
    Op.BMM: Signature("xx", _FLOATS, _bmm),
    Op.SOLVE: Signature("xx", _FLOATS, _solve, 1),
    Op.CHOLESKY: Signature("x", _FLOATS, _square),
    Op.LOGDET: Signature("x", _FLOATS, _of_square),
    Op.DETSIGN: Signature("c", _FLOATS, _of_square),
}
# These take any number of arguments, which `_letters` spells out.
_VARIADIC = {Op.JOIN: Signature("x", _ANY, _join, 1), Op.CUSTOM: Signature("c", _FLOATS, _first, 2)}

SIGNATURES = (
    _ELEMENTWISE
    | _VIEWS
    | _REDUCTIONS
    | _ON_INVARIANTS
    | _TERMS
    | _ALONG_LAST_AXIS
    | _ON_MATRICES
    | _VARIADIC
    | {Op.GUARD: Signature("xb", _FLOATS, _guard)}
)
ELEMENTWISE, VIEWS, REDUCTIONS, TERMS, ALONG_LAST_AXIS, ON_MATRICES = map(
    frozenset, (_ELEMENTWISE, _VIEWS, _REDUCTIONS, _TERMS, _ALONG_LAST_AXIS, _ON_MATRICES)
)
# The ops whose derivatives read no value.
LINEAR = VIEWS | {Op.INPUT, Op.CONST, Op.CAST, Op.NEG, Op.ADD, Op.SUB, Op.JOIN, Op.SUM, Op.ALIAS, Op.DETACH}
# The argument that must be an invariant input.
INVARIANT_ARGUMENT = {Op.MATMUL: 1, Op.TAKE: 0}


def _letters(op: Op, count: int) -> str:
    takes = SIGNATURES[op].takes
    return takes * count if op is Op.JOIN else takes + "?" * (count - 1) if op is Op.CUSTOM else takes


def result_type(op: Op, args: Sequence[Node], attrs: Attrs) -> tuple[Shape, DType]:
    """The shape and dtype of any op but a leaf."""
    shapes, dtypes = [arg.shape for arg in args], [arg.dtype for arg in args]
    try:
        shape, dtype = _shape(op, shapes, attrs), _dtype(op, dtypes, attrs)
    except (ValueError, IndexError, KeyError, TypeError):  # The wrong arguments, attributes or axes.
        shape = dtype = None
    if shape is None or dtype is None or (shape and min(shape) < 1):
        given = [f"{dtype.value}{list(shape)}" for dtype, shape in zip(dtypes, shapes, strict=True)]
        raise MalformedScan(f"{op.value} cannot take {', '.join(given)} with attributes {attrs}")
    return shape, dtype


def _shape(op: Op, shapes: Sequence[Shape], attrs: Attrs) -> Shape | None:
    signature = SIGNATURES[op]
    are_natural = op in (Op.CAST, Op.CUSTOM) or min(attrs, default=0) >= 0
    return signature.shape(shapes, attrs) if are_natural and signature.attrs in (None, len(attrs)) else None


def _dtype(op: Op, dtypes: Sequence[DType], attrs: Attrs) -> DType | None:
    signature, shared = SIGNATURES[op], None
    for letter, dtype in zip(_letters(op, len(dtypes)), dtypes, strict=True):
        if letter in "xc":
            shared = shared or dtype
        if letter != "?" and dtype is not _FIXED.get(letter, shared):
            return None
    if shared not in signature.domain:
        return None
    return DType(attrs[0]) if op is Op.CAST else signature.gives or shared


def differentiable_positions(node: Node) -> Sequence[int]:
    """Which of a node's arguments its derivative passes through, if they are floats."""
    if not node.args or not node.dtype.is_float:
        return ()
    if node.op is Op.CUSTOM:
        return range(1, 1 + node.attrs[1])
    return [at for at, letter in enumerate(_letters(node.op, len(node.args))) if letter == "x"]
