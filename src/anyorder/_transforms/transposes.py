"""Keeps large values in the layout that products give them, such as an image with its channels last.

Each convolution would otherwise transpose its input and its output, and its derivative would do both again.
This runs before a scan is differentiated, so that what is saved has that layout too.
"""

import math

from anyorder._ir.graph import Value
from anyorder._ir.ops import Op, Shape
from anyorder._ir.scan import Scan
from anyorder._ir.signatures import ELEMENTWISE, REDUCTIONS
from anyorder._transforms.rewrite import Rewrite, rewrite
from anyorder._transforms.sweeps import SHORTEST_LINE, is_large_matrix

_ALONG_AN_AXIS = (Op.SLICE, Op.JOIN)


def with_fewer_transposes(scan: Scan) -> Scan:
    """Transposes move towards the results, where they cancel, if fewer numbers are then transposed."""
    nodes, before = scan.nodes, _numbers_transposed(scan)
    # Only images: the length of a line may change from call to call, and the step must keep its form.
    has_images = any(n.op is Op.MATMUL and len(n.shape) > len(nodes[n.args[1]].shape) for n in nodes)
    if not before or not has_images:
        return scan
    moved = rewrite(scan, _moved)
    return moved if _numbers_transposed(moved) < before else scan


def _numbers_transposed(scan: Scan) -> int:
    shapes = [node.shape for node in scan.nodes if node.op is Op.TRANSPOSE]
    return sum(map(math.prod, filter(is_large_matrix, shapes)))


def _moved(work: Rewrite, index: int) -> Value:
    node, args = work.scan.nodes[index], work.args(index)
    op, attrs = node.op, node.attrs
    if op is Op.TRANSPOSE:
        return _transposed(args[0], attrs)
    if op not in ELEMENTWISE and op not in REDUCTIONS and op not in _ALONG_AN_AXIS:
        return work.copy(index)
    order = next((x.node.attrs for x in args if x.node.op is Op.TRANSPOSE and is_large_matrix(x.shape)), None)
    if order is None:
        return work.copy(index)
    back = tuple([order.index(axis) for axis in range(len(order))])
    if op not in REDUCTIONS and node.shape[back[-1]] < SHORTEST_LINE:
        return work.copy(index)
    if op in REDUCTIONS:
        attrs = tuple(sorted(order[axis] for axis in attrs))
    elif op in _ALONG_AN_AXIS:
        attrs = (order[attrs[0]], *attrs[1:])
    return work.graph.add(op, [_transposed(x, back) for x in args], attrs).transpose(order)


def _transposed(x: Value, order: Shape) -> Value:
    """The pieces of a join are transposed apart, since other ops may need the same of them."""
    shape = tuple([x.shape[axis] for axis in order])
    if x.node.op is Op.BROADCAST:
        return x.args[0].transpose(order).broadcast(shape)
    if x.node.op is Op.JOIN and is_large_matrix(shape) and order[-1] == x.node.attrs[0]:
        return x.graph.join([piece.transpose(order) for piece in x.args], len(order) - 1)
    return x.transpose(order)
