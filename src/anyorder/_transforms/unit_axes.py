"""Drops axes of size one, so that neighbouring ops have one shape, and fuse, however a step spelled them."""

from collections.abc import Sequence

from anyorder._ir.graph import Value
from anyorder._ir.ops import Op, Shape
from anyorder._ir.scan import Scan
from anyorder._ir.signatures import ALONG_LAST_AXIS, ELEMENTWISE, ON_MATRICES, REDUCTIONS
from anyorder._transforms.rewrite import Rewrite, rewrite


def without_unit_axes(scan: Scan) -> Scan:
    """Each op is wrapped in reshapes, which cancel against its neighbours'."""
    return rewrite(scan, _squeezed)


def _squeezed(work: Rewrite, index: int) -> Value:
    node, args = work.scan.nodes[index], work.args(index)
    op, attrs, rank = node.op, node.attrs, len(node.shape)
    if op is Op.TRANSPOSE:
        kept = _long_axes([args[0].shape], ())
        order = [kept.index(axis) for axis in attrs if axis in kept]
        return _only(args[0], kept).transpose(order).reshape(node.shape)
    if op is Op.MATMUL:
        heads = [0] * (len(args[1].shape) - 2)
        return work.copy(
            index, [_only(args[0], _long_axes([node.shape], [*heads, rank - 1])), args[1]]
        ).reshape(node.shape)
    if op in ALONG_LAST_AXIS or op in ON_MATRICES:
        own: Sequence[int] = range(rank - 1 - (op in ON_MATRICES), rank)
    elif op in (Op.SLICE, Op.JOIN):
        own = attrs[:1]
    elif op in ELEMENTWISE or op in REDUCTIONS or op is Op.BROADCAST:
        own = ()
    else:
        return work.copy(index)
    kept = _long_axes([node.shape, *[arg.shape for arg in args]], own)
    if op in (Op.SLICE, Op.JOIN):
        attrs = (kept.index(attrs[0]), *attrs[1:])
    elif op in REDUCTIONS:
        attrs = tuple([kept.index(axis) for axis in attrs if axis in kept])
    elif op is Op.BROADCAST:
        attrs = tuple([attrs[axis] for axis in kept])
    return work.graph.add(op, [_only(arg, kept) for arg in args], attrs).reshape(node.shape)


def _long_axes(shapes: Sequence[Shape], also: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(shapes[0])) if axis in also or any(s[axis] > 1 for s in shapes)]


def _only(value: Value, axes: Sequence[int]) -> Value:
    return value.reshape([value.shape[axis] for axis in axes])
