"""Puts several rows side by side in one, so that a body of narrow values still fills a vector."""

import functools
import operator

from anyorder._ir.graph import Graph, Value
from anyorder._ir.ops import DType, Node, Op
from anyorder._ir.scan import Role, Scan
from anyorder._ir.signatures import ELEMENTWISE, REDUCTIONS, VIEWS
from anyorder._transforms.unrolling import unroll

_OPS = ELEMENTWISE | VIEWS | REDUCTIONS | {Op.INPUT, Op.CONST, Op.JOIN, Op.MATMUL, Op.OUTER}


def bundle(scan: Scan, rows: int) -> Scan | None:
    """The scan whose one row is a bundle of a scheduled scan's rows, or None if an op has no such form.

    All but the invariant inputs gain a last axis of `rows`. So do the results, even the totals, which are
    left for the caller to sum over that axis. One more input, the last, tells which rows count in them.
    """
    scan = unroll(scan)
    if any(node.op not in _OPS for node in scan.nodes):
        return None
    graph = Graph()
    values = [
        graph.input(role, shape if role is Role.INVARIANT else (*shape, rows), dtype)
        for role, shape, dtype in scan.inputs
    ]
    counts = graph.input(Role.ROW, (rows,), DType.BOOL)
    for index in scan.positions[Role.INVARIANT]:
        shape = values[index].shape
        values[index] = values[index].reshape((*shape, 1)).broadcast((*shape, rows))
    for node in scan.nodes[len(scan.inputs) :]:
        values.append(_bundled(graph, node, [values[arg] for arg in node.args], rows))
    results = []
    for role, terms in scan.results:
        value = functools.reduce(operator.add, [values[term] for term in terms])
        results.append((role, counts.where(value, 0) if role is Role.INVARIANT else value))
    return graph.finish_like(scan, results)


def _bundled(graph: Graph, node: Node, args: list[Value], rows: int) -> Value:
    shape = (*node.shape, rows)
    if node.op is Op.CONST:
        return graph.const(node.number, shape, node.dtype)
    if node.op in (Op.BROADCAST, Op.RESHAPE):
        return graph.add(node.op, args, shape)
    if node.op is Op.TRANSPOSE:
        return args[0].transpose((*node.attrs, len(node.shape)))
    if node.op is Op.MATMUL:
        x, matrix = args[0], graph.inputs[node.args[1]]
        matrix = matrix if node.attrs[0] else matrix.mT
        heads, sizes = matrix.shape[:-2], matrix.shape[-2:]
        others = (1,) * (len(x.shape) - len(matrix.shape))
        return matrix.reshape((*heads, *others, *sizes)).broadcast((*x.shape[:-2], *sizes)) @ x
    if node.op is Op.OUTER:
        a, b = args
        products = a.reshape((*a.shape[:-1], 1, rows)) * b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
        return products.sum(range(node.attrs[0], len(a.shape) - 2)).reshape(shape)
    return graph.copy(node, args)
