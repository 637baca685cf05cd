"""Checks a scan that this library did not just build. One that passes is safe to compile and run."""

import math

from anyorder._ir.limits import MOST_COMPILED_OPS
from anyorder._ir.ops import MalformedScan, Node, Op, result_shape
from anyorder._ir.scan import Input, Role, Scan, sums_of_outers

MOST_AXES = 16
MOST_ELEMENTS = 1 << 31  # Of one value, for one row at one step.


def verify(scan: Scan) -> Scan:
    _require(0 < len(scan.inputs) <= len(scan.nodes), "a scan starts with one or more inputs")
    for index, node in enumerate(scan.nodes):
        _verify_node(scan, index, node)
    _require(all(0 <= node < len(scan.nodes) for _, node in scan.results), "a result names no node")

    entering = [shape for role, shape in scan.inputs if role is Role.CARRY]
    leaving = [scan.nodes[node].shape for role, node in scan.results if role is Role.CARRY]
    _require(entering == leaving, f"carries enter with shapes {entering} but leave with {leaving}")
    if scan.live is not None:
        is_mask = 0 <= scan.live < len(scan.inputs) and scan.inputs[scan.live] == Input(Role.SEQUENCE, ())
        _require(is_mask, "the live steps must be an input sequence of scalars")

    sums = sums_of_outers(scan.nodes)
    only_totals = sums | {index for index, node in enumerate(scan.nodes) if node.op is Op.OUTER}
    readers = [arg for index, node in enumerate(scan.nodes) if index not in sums for arg in node.args]
    readers += [node for role, node in scan.results if role is not Role.INVARIANT]
    _require(only_totals.isdisjoint(readers), "an outer product may feed only totals")
    terms: dict[int, int] = {}
    for index in sorted(sums):  # A sum that is added to itself doubles its terms, and backends list them all.
        terms[index] = sum(terms.get(arg, 1) for arg in scan.nodes[index].args)
        _require(terms[index] <= MOST_COMPILED_OPS, f"%{index} adds up too many outer products")
    return scan


def _verify_node(scan: Scan, index: int, node: Node) -> None:
    shape = node.shape
    fits = len(shape) <= MOST_AXES and min(shape, default=1) > 0 and math.prod(shape) <= MOST_ELEMENTS
    _require(fits, f"%{index} has the unusable shape {shape}")
    if index < len(scan.inputs):
        _require(node == Node(Op.INPUT, (), scan.inputs[index].shape, (index,)), f"%{index} must be an input")
    elif node.op is Op.CONST:
        _require(not node.args and len(node.attrs) == 1, f"%{index} must have one value and no argument")
    else:
        _require(all(0 <= arg < index for arg in node.args), f"%{index} reads a node that is not before it")
        actual = result_shape(node.op, [scan.nodes[arg].shape for arg in node.args], node.attrs)
        _require(actual == shape, f"%{index} gives shape {actual}, not {shape}")
        if node.op is Op.MATMUL:
            matrix = node.args[1]
            is_invariant = matrix < len(scan.inputs) and scan.inputs[matrix].role is Role.INVARIANT
            _require(is_invariant, f"the matrix of %{index} must be an invariant input")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise MalformedScan(message)
