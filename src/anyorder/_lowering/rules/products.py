"""Matrix products. One with a weight is a MATMUL, and one between a row's own values a BMM."""

import math

from anyorder._ir.graph import Value, broadcast_shapes
from anyorder._ir.ops import Shape
from anyorder._lowering.axes import Labels
from anyorder._lowering.rows import Operand, Site
from anyorder._lowering.table import rule
from anyorder._lowering.terms import Application


def _multiplied(application: Application) -> list[Labels]:
    left, right = [len(term.shape) for term in application.operands]
    rows, columns = ["row"][: left - 1], ["column"][: right - 1]
    stacks, other_stacks = range(2 - left, 0), range(2 - right, 0)
    whole = max(stacks, other_stacks, key=len)
    return [[*stacks, *rows, None], [*other_stacks, None, *columns], [*whole, *rows, *columns]]


@rule("matmul", "mm", "bmm", "mv", "dot", axes=_multiplied, lazy=True, costly=True)
def matmul(
    site: Site,
    x: Operand,
    other: Operand | None = None,
    mat2: Operand | None = None,
    vec: Operand | None = None,
    tensor: Operand | None = None,
) -> Value:
    right = other or mat2 or vec or tensor
    assert right is not None
    left_shape = x.shape if len(x.shape) > 1 else (1, *x.shape)
    right_shape = right.shape if len(right.shape) > 1 else (*right.shape, 1)
    if _is_matrix(site, right, right_shape):
        return _by_weight(site, x.value.reshape(left_shape), right, right_shape, transposed=False)
    if _is_matrix(site, x, left_shape):
        return _by_weight(site, right.value.reshape(right_shape).mT, x, left_shape, transposed=True).mT
    return _of_own_values(x.value.reshape(left_shape), right.value.reshape(right_shape))


def _linear(application: Application) -> list[Labels]:
    stacks = range(1 - len(application.operands[0].shape), 0)
    return [[*stacks, None], ["column", None], [*stacks, "column"]]


@rule("linear", axes=_linear, lazy=True, costly=True)
def linear(site: Site, x: Operand, weight: Operand) -> Value:
    """It has a rule, so that no weight is transposed before the launch."""
    left = x.value.reshape((1, *x.shape))
    if _is_matrix(site, weight, weight.shape):
        return _by_weight(site, left, weight, weight.shape, transposed=True)
    return _of_own_values(left, weight.value.mT)


def _is_matrix(site: Site, x: Operand, shape: Shape) -> bool:
    return x.is_weight and site.dtype.is_float and min(shape[-2:]) > 1


def _by_weight(site: Site, x: Value, weight: Operand, shape: Shape, transposed: bool) -> Value:
    """The axes on which the weight is a stack of matrices become heads."""
    site.rows.product_dtypes.add(site.application.results[0].dtype)
    stacks = broadcast_shapes([x.shape[:-2], shape[:-2]])
    heads = [
        axis
        for axis in range(len(stacks))
        if len(stacks) - axis <= len(shape) - 2 and shape[axis - len(stacks) - 2] > 1
    ]
    x = x.broadcast(stacks + x.shape[-2:])
    if not heads:
        return x.matmul(weight.as_input(shape[-2:]), transposed)
    order = heads + [axis for axis in range(len(x.shape)) if axis not in heads]
    by_head, count = x.transpose(order), math.prod(shape[:-2])
    lines = by_head.reshape((count, *by_head.shape[len(heads) :]))
    product = lines.matmul(weight.as_input((count, *shape[-2:])), transposed)
    apart = product.reshape((*by_head.shape[:-1], product.shape[-1]))
    return apart.transpose([order.index(axis) for axis in range(len(order))])


def _of_own_values(a: Value, b: Value) -> Value:
    stacks = broadcast_shapes([a.shape[:-2], b.shape[:-2]])
    a, b = a.broadcast(stacks + a.shape[-2:]), b.broadcast(stacks + b.shape[-2:])
    if a.dtype.is_float and a.shape[-2] * b.shape[-1] > 1:
        return a @ b
    terms = a.reshape((*a.shape, 1)) * b.reshape((*stacks, 1, *b.shape[-2:]))
    return terms.sum([len(stacks) + 1]).reshape((*stacks, a.shape[-2], b.shape[-1]))
