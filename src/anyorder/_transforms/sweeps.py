"""Restates the work on a row's large matrices so that it fuses into few passes over them.

A product with a vector becomes a multiplication and a sum. Transposes and reshapes would force a matrix into
memory, so they move off it, on to the vectors that it is made from and reduced to.
"""

import math
from collections.abc import Callable

from anyorder._ir.graph import Value
from anyorder._ir.ops import Op, Shape
from anyorder._ir.scan import Scan
from anyorder._ir.signatures import ELEMENTWISE, REDUCTIONS
from anyorder._transforms.rewrite import Rewrite, rewrite
from anyorder._transforms.unit_axes import without_unit_axes

_LARGEST_SMALL_VALUE = 512
SHORTEST_LINE = 8  # Shorter ones leave most of a vector empty.
_DEEPEST_MOVE = 6


def is_large_matrix(shape: Shape) -> bool:
    return math.prod(shape) > _LARGEST_SMALL_VALUE and sum(size > 1 for size in shape) > 1


def for_sweeps(scan: Scan) -> Scan:
    users = [node for node in scan.nodes if node.op in ELEMENTWISE or node.op in (*REDUCTIONS, Op.BMM)]
    if not any(is_large_matrix(scan.nodes[arg].shape) for node in users for arg in node.args):
        return scan
    expanded = rewrite(scan, _expanded)
    return rewrite(without_unit_axes(rewrite(without_unit_axes(expanded), _unmoved)), _unmoved)


def _expanded(work: Rewrite, index: int) -> Value:
    node, args = work.scan.nodes[index], work.args(index)
    if node.op is not Op.BMM or 1 not in node.shape[-2:]:
        return work.copy(index)
    (a, b), rank = args, len(node.shape)
    matrix, vector, summed = (b, a.mT, rank - 2) if node.shape[-2] == 1 else (a, b.mT, rank - 1)
    stored = matrix.args[0] if matrix.node.op is Op.TRANSPOSE else matrix
    if not is_large_matrix(matrix.shape) or stored.shape[-1] < SHORTEST_LINE:
        return work.copy(index)
    return (matrix * vector).sum([summed]).reshape(node.shape)


def _unmoved(work: Rewrite, index: int) -> Value:
    node, args = work.scan.nodes[index], work.args(index)
    if not args or not is_large_matrix(args[0].shape):
        return work.copy(index)
    if node.op is Op.TRANSPOSE:
        return _transposed(args[0], node.attrs) or work.copy(index)
    if node.op is Op.RESHAPE and _owners(node.shape, args[0].shape):
        return _reshaped(args[0], node.shape) or work.copy(index)
    for moved in args if node.op in ELEMENTWISE or node.op in REDUCTIONS else ():
        if moved.node.op is Op.TRANSPOSE:
            order = moved.node.attrs
            back = tuple([order.index(axis) for axis in range(len(order))])
            if node.op in REDUCTIONS:
                axes = tuple(sorted(order[axis] for axis in node.attrs))
                return work.graph.add(node.op, moved.args, axes).transpose(order)
            if others := _all([_transposed(arg, back) for arg in args]):
                return work.copy(index, others).transpose(order)
        elif moved.node.op is Op.RESHAPE and (owners := _owners(moved.args[0].shape, moved.shape)):
            if node.op in REDUCTIONS:
                axes = tuple([axis for axis, owner in enumerate(owners) if owner in node.attrs])
                return work.graph.add(node.op, moved.args, axes).reshape(node.shape)
            if others := _all([_reshaped(arg, moved.args[0].shape) for arg in args]):
                return work.copy(index, others).reshape(node.shape)
    return work.copy(index)


def _transposed(x: Value, order: Shape) -> Value | None:
    """None if that would need a transpose of a matrix."""

    def leaf(x: Value) -> Value | None:
        if x.node.op is Op.BROADCAST:
            return x.args[0].transpose(order).broadcast(tuple([x.shape[axis] for axis in order]))
        moved = x.transpose(order)
        return None if moved.node.op is Op.TRANSPOSE else moved

    return _through_elementwise(x, leaf)


def _reshaped(x: Value, shape: Shape) -> Value | None:
    """Into a shape that splits its axes. None if a matrix that is computed would have to be reshaped."""
    owners = _owners(shape, x.shape)

    def leaf(x: Value) -> Value | None:
        if x.node.op is Op.BROADCAST:
            small = [size if x.args[0].shape[at] > 1 else 1 for size, at in zip(shape, owners, strict=True)]
            return x.args[0].reshape(small).broadcast(shape)
        return x.reshape(shape) if x.node.op in (Op.RESHAPE, Op.CONST, Op.INPUT) else None

    return _through_elementwise(x, leaf)


def _through_elementwise(x: Value, leaf: Callable[[Value], Value | None], depth: int = 0) -> Value | None:
    if x.node.op not in ELEMENTWISE:
        return leaf(x)
    args = _all([_through_elementwise(arg, leaf, depth + 1) for arg in x.args if depth < _DEEPEST_MOVE])
    return x.graph.copy(x.node, args) if args else None


def _all(values: list[Value | None]) -> list[Value]:
    present = [value for value in values if value is not None]
    return present if len(present) == len(values) else []


def _owners(fine: Shape, coarse: Shape) -> list[int]:
    """For each axis, the coarse axis that it is split from. Empty unless the one shape splits the other."""
    if 1 in fine or 1 in coarse or len(fine) <= len(coarse):
        return []
    ends = [math.prod(fine[: axis + 1]) for axis in range(len(fine))]
    edges = [math.prod(coarse[: axis + 1]) for axis in range(len(coarse))]
    return [sum(edge < end for edge in edges) for end in ends] if set(edges) <= set(ends) else []
