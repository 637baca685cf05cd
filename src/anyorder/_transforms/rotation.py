"""Moves the work that follows a step's last product to the start of the next step.

A backward step computes gates, multiplies them by the weights, then adds to the product or masks it. Run a
step at a time, that is two fused kernels around the product. Rotated, it is one.
"""

from typing import NamedTuple

from anyorder._ir.graph import Graph
from anyorder._ir.ops import DType, Op
from anyorder._ir.scan import Role, Scan
from anyorder._ir.signatures import VIEWS
from anyorder._transforms.analysis import closure
from anyorder._transforms.excerpts import Part, cut_out


class Rotation(NamedTuple):
    """The moved work is the tail. Those of its arguments that change from step to step become carries.

    Attributes:
        loop: takes the scan's operands, then zeros for the new carries. It gives the results that are not
            delayed, then the new carries. The last of those says whether a step has yet been taken.
        tail: gives the delayed results, from operands of the scan and last values of the new carries.
        carried: the node that each new carry but the last holds.
        delayed: the positions of the results, all of them carries, that the tail computes.
    """

    loop: Scan
    tail: Part
    carried: list[int]
    delayed: list[int]


def find_rotation(scan: Scan, calls: set[int]) -> Rotation | None:
    """`calls` are the nodes that nothing fuses with. None unless there is work on both sides of them."""
    nodes = scan.nodes
    head = closure(calls, lambda index: nodes[index].args)
    last_calls = calls - {arg for index in head for arg in nodes[index].args}
    tail: set[int] = set()
    for index, node in enumerate(nodes):
        if any(arg in tail or arg in last_calls for arg in node.args):
            tail.add(index)
    starts_with_work = any(nodes[index].args and index < min(calls) for index in head)
    ends_with_carries = {result.role for result in scan.results if result.node in tail} == {Role.CARRY}
    return _rotate(scan, tail) if starts_with_work and ends_with_carries else None


def _rotate(scan: Scan, moved: set[int]) -> Rotation:
    nodes = scan.nodes

    def is_redone(index: int) -> bool:  # A view is cheaper to repeat than to carry.
        return index in moved or nodes[index].op in VIEWS or nodes[index].op is Op.CONST

    read = closure(moved, lambda index: nodes[index].args if is_redone(index) else ())
    fixed = {i: port.role for i, port in enumerate(scan.inputs) if port.role in (Role.INVARIANT, Role.ROW)}
    carried = sorted(index for index in read if not is_redone(index) and index not in fixed)
    delayed = {carry: at for carry, at in scan.carries.items() if scan.next_value(carry) in moved}
    states = [(Role.SEQUENCE, scan.next_value(carry)) for carry in delayed]
    tail = cut_out(scan, fixed | dict.fromkeys(carried, Role.ROW), states)

    graph = Graph()
    values = {
        index: graph.input(Role.ROW if index in delayed else role, shape, dtype)
        for index, (role, shape, dtype) in enumerate(scan.inputs)
    }
    before = values | {i: graph.input(Role.CARRY, nodes[i].shape, nodes[i].dtype) for i in carried}
    has_started = graph.input(Role.CARRY, (), DType.BOOL)
    for carry, state in zip(delayed, graph.inline(tail.scan, [before[i] for i in tail.reads]), strict=True):
        values[carry] = has_started.where(state, values[carry])
    graph.replay(nodes, values, range(len(nodes)))
    results = [(x.role, values[x.node]) for at, x in enumerate(scan.results) if at not in delayed.values()]
    results += [(Role.CARRY, value) for value in (*map(values.__getitem__, carried), has_started.full(True))]
    loop = graph.finish_like(scan, results)
    return Rotation(loop, tail, carried, list(delayed.values()))
