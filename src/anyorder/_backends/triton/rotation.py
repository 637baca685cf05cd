"""Moves the work that follows a step's last product to the start of the next step.

A backward step computes gates, multiplies them by the weights, then adds to the product or masks it. Run a
step at a time, that is two fused kernels around the product. Rotated, it is one.
"""

from collections.abc import Sequence

from torch import Tensor

from anyorder._backends.triton.fused import Fused, Runner, Sizes, Target
from anyorder._backends.triton.plan import needs_library
from anyorder._backends.triton.stepwise import Stepwise
from anyorder._ir.graph import Graph, Value
from anyorder._ir.ops import VIEWS, Op
from anyorder._ir.scan import Role, Scan
from anyorder._transforms.analysis import closure


def step_by_step(scan: Scan, target: Target) -> Runner:
    calls = {index for index, node in enumerate(scan.nodes) if needs_library(scan, node)}
    head = closure(calls, lambda index: scan.nodes[index].args)
    tail: set[int] = set()
    last_calls = calls - {arg for index in head for arg in scan.nodes[index].args}
    for index, node in enumerate(scan.nodes):
        if any(arg in tail or arg in last_calls for arg in node.args):
            tail.add(index)
    starts_with_kernel = any(scan.nodes[index].args and index < min(calls) for index in head)
    ends_with_carries = {role for role, node in scan.results if node in tail} == {Role.CARRY}
    return Rotated(scan, tail, target) if starts_with_kernel and ends_with_carries else Stepwise(scan, target)


class Rotated:
    """The tail's arguments become carries. One more carry says whether a step has yet been taken."""

    def __init__(self, scan: Scan, tail: set[int], target: Target) -> None:
        self._scan = scan
        nodes = scan.nodes
        # A view is cheaper to repeat than to carry.
        read = closure(tail, lambda i: nodes[i].args if i in tail or nodes[i].op in VIEWS else ())
        self._tail = sorted(i for i in read if i in tail or nodes[i].op in VIEWS or nodes[i].op is Op.CONST)
        self._fixed = [
            i for i, (role, _) in enumerate(scan.inputs) if i in read and role in (Role.INVARIANT, Role.ROW)
        ]
        self._carried = sorted(read - {*self._tail, *self._fixed})
        self._delayed = {carry: at for carry, at in scan.carries.items() if scan.next_value(carry) in tail}
        self._loop = Stepwise(self._rotated(), target)
        self._finish = Fused(self._last_tail(), target)

    def __call__(self, sizes: Sizes, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        shapes = [*(self._scan.nodes[index].shape for index in self._carried), ()]
        first = [results[0].new_zeros(sizes.leading_axes(Role.CARRY) + shape) for shape in shapes]
        last = [tensor.new_empty(tensor.shape) for tensor in first]
        prompt = [result for at, result in enumerate(results) if at not in self._delayed.values()]
        self._loop(sizes, [*operands, *first], [*prompt, *last])
        reads = [*(operands[index] for index in self._fixed), *last[:-1]]
        self._finish(sizes._replace(steps=1), reads, [results[at] for at in self._delayed.values()])

    def _rotated(self) -> Scan:
        scan, graph = self._scan, Graph()
        values = [
            graph.input(Role.ROW if i in self._delayed else role, shape)
            for i, (role, shape) in enumerate(scan.inputs)
        ]
        states = self._run_tail(graph, Role.CARRY, {index: values[index] for index in self._fixed})
        has_started = graph.input(Role.CARRY, ())
        for carry, state in zip(self._delayed, states, strict=True):
            values[carry] = has_started.where(state, values[carry])
        for node in scan.nodes[len(values) :]:
            values.append(graph.copy(node, [values[arg] for arg in node.args]))
        results = [
            (role, values[node])
            for at, (role, node) in enumerate(scan.results)
            if at not in self._delayed.values()
        ]
        results += [(Role.CARRY, values[index]) for index in self._carried]
        return graph.finish([*results, (Role.CARRY, graph.const(1))], reverse=scan.reverse)

    def _last_tail(self) -> Scan:
        graph = Graph()
        fixed = {index: graph.input(*self._scan.inputs[index]) for index in self._fixed}
        return graph.finish([(Role.SEQUENCE, state) for state in self._run_tail(graph, Role.ROW, fixed)])

    def _run_tail(self, graph: Graph, role: Role, fixed: dict[int, Value]) -> list[Value]:
        """Adds an input for each carried value, and returns the states that the tail makes of them."""
        nodes = self._scan.nodes
        values = fixed | {index: graph.input(role, nodes[index].shape) for index in self._carried}
        for index in self._tail:
            values[index] = graph.copy(nodes[index], [values[arg] for arg in nodes[index].args])
        return [values[self._scan.next_value(carry)] for carry in self._delayed]
