"""Writes out products of per-row matrices, so that small ones fuse with the work around them."""

from collections.abc import Callable

from anyorder._ir.graph import Value
from anyorder._ir.ops import Op
from anyorder._ir.scan import Scan
from anyorder._transforms.rewrite import Rewrite, rewrite


def expand_products(scan: Scan, is_small: Callable[[Value, Value], bool]) -> Scan:
    """Each BMM whose two factors are small becomes a broadcast, a multiplication and a sum."""

    def rule(work: Rewrite, index: int) -> Value:
        node, args = scan.nodes[index], work.args(index)
        if node.op is not Op.BMM or not is_small(*args):
            return work.copy(index)
        a, b = args
        terms = a.reshape((*a.shape, 1)) * b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
        return terms.sum([len(a.shape) - 1]).reshape(node.shape)

    return rewrite(scan, rule)
