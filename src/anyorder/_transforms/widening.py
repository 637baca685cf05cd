"""The same scan in float64, against which rounding can be measured."""

import dataclasses

from anyorder._ir.ops import DType, Node, Op
from anyorder._ir.scan import Scan


def widened(scan: Scan) -> Scan:
    """Every node keeps its position, so a schedule of the original suits the result."""

    def wide(node: Node) -> Node:
        attrs = (DType.FLOAT64,) if node.op is Op.CAST else node.attrs
        return node._replace(dtype=DType.FLOAT64, attrs=attrs) if node.dtype.is_float else node

    nodes = tuple(map(wide, scan.nodes))
    inputs = [port._replace(dtype=node.dtype) for port, node in zip(scan.inputs, nodes, strict=False)]
    return dataclasses.replace(scan, nodes=nodes, inputs=tuple(inputs))
