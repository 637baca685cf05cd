"""Checks a scan that this library did not just build. One that passes is safe to compile and run."""

import math
from collections.abc import Sequence

from anyorder._ir.ops import LARGEST_FLOAT32, DType, MalformedScan, Node, Op
from anyorder._ir.scan import Input, Role, Scan
from anyorder._ir.signatures import INVARIANT_ARGUMENT, TERMS, result_type

MOST_AXES = 16
MOST_ELEMENTS = 1 << 31  # Of one value, for one row at one step.


def verify(scan: Scan) -> Scan:
    _require(0 < len(scan.inputs) <= len(scan.nodes), "a scan starts with one or more inputs")
    for index, node in enumerate(scan.nodes):
        _verify_node(scan, index, node)
    for role, terms in scan.results:
        _require(all(0 <= term < len(scan.nodes) for term in terms), "a result names no node")
        types = {_type(scan.nodes[term]) for term in terms}
        _require(len(types) == 1, "the terms of a total must have one shape and dtype")
        is_plain = len(terms) == 1 and scan.nodes[terms[0]].op not in TERMS
        _require(is_plain or role is Role.INVARIANT, "only a total over time and batch has terms")
        is_total = role in (Role.INVARIANT, Role.ROW)
        _require(scan.nodes[terms[0]].dtype.is_float or not is_total, "a total must be of floats")

    entering = [_type(port) for port in scan.inputs if port.role is Role.CARRY]
    leaving = [_type(scan.nodes[result.node]) for result in scan.results if result.role is Role.CARRY]
    _require(entering == leaving, f"carries enter as {entering} but leave as {leaving}")
    if scan.live is not None:
        mask = Input(Role.SEQUENCE, (), DType.BOOL)
        is_mask = 0 <= scan.live < len(scan.inputs) and scan.inputs[scan.live] == mask
        _require(is_mask, "the live steps must be an input sequence of booleans")
    _verify_witnesses(scan)
    return scan


def _verify_witnesses(scan: Scan) -> None:
    def verify_side(ports: Sequence[Input], pairs: Sequence[tuple[int, int]]) -> None:
        paired = [position for pair in pairs for position in pair]
        are_distinct = len(set(paired)) == len(paired) and max(paired, default=-1) < len(ports)
        _require(are_distinct and (scan.tracks_absence or not pairs), "these ports cannot have witnesses")
        for value, witness in pairs:
            role, _, dtype = ports[value]
            may_have_one = role in (Role.SEQUENCE, Role.CARRY) and dtype.is_float
            _require(may_have_one and ports[witness] == (role, (), dtype), "a witness does not fit its value")

    nodes = [(result.role, scan.nodes[result.node]) for result in scan.results]
    verify_side(scan.inputs, scan.input_witnesses)
    verify_side([Input(role, node.shape, node.dtype) for role, node in nodes], scan.result_witnesses)
    entering = {(scan.carries[a], scan.carries[b]) for a, b in scan.input_witnesses if a in scan.carries}
    leaving = {(a, b) for a, b in scan.result_witnesses if scan.results[a].role is Role.CARRY}
    _require(entering == leaving, "a carry must enter and leave with the same witness")


def _type(value: Node | Input) -> str:
    return f"{value.dtype.value}{list(value.shape)}"


def _verify_node(scan: Scan, index: int, node: Node) -> None:
    shape = node.shape
    fits = len(shape) <= MOST_AXES and min(shape, default=1) > 0 and math.prod(shape) <= MOST_ELEMENTS
    _require(fits, f"%{index} has the unusable shape {shape}")
    if index < len(scan.inputs):
        _require(node == Node(Op.INPUT, (), *scan.inputs[index][1:], (index,)), f"%{index} must be an input")
    elif node.op is Op.CONST:
        _require(not node.args and len(node.attrs) == 1, f"%{index} must have one value and no argument")
        least, most = (0, 1) if node.dtype is DType.BOOL else (-(2**63), 2**63 - 1)
        overflows = node.dtype is DType.FLOAT32 and LARGEST_FLOAT32 < abs(node.number) < math.inf
        fits = not overflows if node.dtype.is_float else least <= node.number <= most
        _require(fits, f"%{index} does not fit its dtype")
    else:
        _require(all(0 <= arg < index for arg in node.args), f"%{index} reads a node that is not before it")
        args = [scan.nodes[arg] for arg in node.args]
        _require(all(arg.op not in TERMS for arg in args), f"%{index} reads a term of a total")
        actual, dtype = result_type(node.op, args, node.attrs)
        _require(actual == shape, f"%{index} gives shape {actual}, not {shape}")
        _require(dtype is node.dtype, f"%{index} gives {dtype.value}, not {node.dtype.value}")
        if node.op in INVARIANT_ARGUMENT:
            is_invariant = _is_invariant(scan, node.args[INVARIANT_ARGUMENT[node.op]])
            _require(is_invariant, f"the matrix of %{index} must be an invariant input")
        if node.op is Op.CUSTOM:
            _verify_backward(scan, index, node)


def _verify_backward(scan: Scan, index: int, node: Node) -> None:
    body, count = node.attrs
    given = [index, index, *node.args[1:]]
    fits = (
        isinstance(body, Scan)
        and list(map(_type, verify(body).inputs)) == [_type(scan.nodes[arg]) for arg in given]
        and all(
            port.role is Role.ROW or (port.role is Role.INVARIANT and _is_invariant(scan, arg))
            for port, arg in zip(body.inputs, given, strict=True)
        )
        and 0 <= count < len(node.args)
        and [(result.role, _type(body.nodes[result.node])) for result in body.results]
        == [(Role.ROW, _type(scan.nodes[arg])) for arg in node.args[1 : 1 + count]]
    )
    _require(fits, f"the backward of %{index} does not fit its arguments")


def _is_invariant(scan: Scan, index: int) -> bool:
    return index < len(scan.inputs) and scan.inputs[index].role is Role.INVARIANT


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise MalformedScan(message)
