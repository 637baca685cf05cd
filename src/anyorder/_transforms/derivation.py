"""What reverse and forward mode share: growing a derived scan out of a copy of the original's body."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from anyorder._ir.graph import Graph, Value
from anyorder._ir.scan import Role, Scan
from anyorder._transforms.analysis import closure


class Origin(str, Enum):
    OPERAND = "operand"  # Of the original scan.
    RESULT = "result"  # Of the original scan.
    SEED = "seed"  # The cotangent of one of its results, or the tangent of one of its operands.
    ZERO = "zero"  # A carry that starts at zero.


class Source(NamedTuple):
    origin: Origin
    position: int = 0


class Derivative(NamedTuple):
    """A derived scan, where each of its operands comes from, and whose derivative each result is.

    A target is a position among the original's inputs in reverse mode, and among its results in forward mode.
    It is None for a carry that only the derived scan's own work needs.
    """

    scan: Scan
    sources: tuple[Source, ...]
    targets: tuple[int | None, ...]


class Derivation:
    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        self.graph = Graph.of(scan)
        # The nodes that would be inputs of the derived scan, if it turns out to need them.
        self.given = {i: (port.role, Source(Origin.OPERAND, i)) for i, port in enumerate(scan.inputs)}
        self._results: list[tuple[Role, Sequence[Value], int]] = []
        self._carries: dict[int, tuple[Value, int | None]] = {}

    def value(self, index: int) -> Value:
        return Value(self.graph, index)

    def seed(self, role: Role, index: int, position: int, present: bool = True) -> Value:
        """An input with the shape and dtype of a node."""
        node = self.scan.nodes[index]
        value = self.graph.input(role, node.shape, node.dtype)
        self.given[value.index] = (role, Source(Origin.SEED, position) if present else Source(Origin.ZERO))
        return value

    def add_result(self, role: Role, terms: Sequence[Value], target: int) -> None:
        self._results.append((role, terms, target))

    def add_carry(self, carry: Value, following: Value | None, target: int | None) -> None:
        self._carries[carry.index] = (following or carry.full(0), target)

    def needed(self, stop_at: int = 0) -> set[int]:
        """The nodes that the targets depend on. Those before `stop_at` are listed but not followed."""

        def sources(index: int) -> tuple[int, ...]:
            if index in self._carries:
                return (self._carries[index][0].index,)
            return () if index in self.given or index < stop_at else self.graph.nodes[index].args

        roots = [value.index for _, terms, _ in self._results for value in terms]
        roots += [index for index, (_, target) in self._carries.items() if target is not None]
        return closure(roots, sources)

    def finish(self, reverse: bool) -> Derivative:
        live = self.scan.live
        needed = sorted(self.needed() | ({live} if live is not None else set()))
        graph, values, sources = Graph(), {}, []
        for index in needed:
            if index in self.given:
                role, source = self.given[index]
                values[index] = graph.input(
                    role, self.graph.nodes[index].shape, self.graph.nodes[index].dtype
                )
                sources.append(source)
        graph.replay(self.graph.nodes, values, needed)
        carries = [
            (Role.CARRY, [x], target) for i, (x, target) in sorted(self._carries.items()) if i in values
        ]
        results = [*carries, *self._results]
        scan = graph.finish(
            [(role, [values[value.index] for value in terms]) for role, terms, _ in results],
            reverse=reverse,
            live=None if live is None else values[live],
            keep_subnormals=self.scan.keep_subnormals,
        )
        return Derivative(scan, tuple(sources), tuple(target for _, _, target in results))


def positions(flags: tuple[bool, ...]) -> list[int]:
    return [position for position, flag in enumerate(flags) if flag]
