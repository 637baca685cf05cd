"""What reverse and forward mode share: growing a derived scan out of a copy of the original's body."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import NamedTuple

from anyorder._ir.graph import Graph, Value
from anyorder._ir.ops import DType, Shape
from anyorder._ir.scan import Role, Scan
from anyorder._transforms.analysis import closure
from anyorder._transforms.presence import Share


class Origin(str, Enum):
    OPERAND = "operand"  # Of the original scan.
    RESULT = "result"  # Of the original scan.
    SEED = "seed"  # The cotangent of one of its results, or the tangent of one of its operands.
    ZERO = "zero"  # A carry that starts at zero.
    ONE = "one"  # A carry of one number, which starts at one or at true.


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
    """Seeds belong to one side of the scan, its inputs or its results, and targets to the other."""

    def __init__(self, scan: Scan, seeded: tuple[bool, ...], is_reverse: bool) -> None:
        self.scan = scan
        self.graph = Graph.of(scan)
        # The nodes that would be inputs of the derived scan, if it turns out to need them.
        self.given = {i: (port.role, Source(Origin.OPERAND, i)) for i, port in enumerate(scan.inputs)}
        self.witnesses = dict(scan.input_witnesses)  # Among those nodes.
        sides = dict(scan.input_witnesses), dict(scan.result_witnesses)
        self._seed_witnesses, self._target_witnesses = sides[::-1] if is_reverse else sides
        self._seeded = seeded
        self._results: list[tuple[Role, Sequence[Value], int]] = []
        self._carries: dict[int, tuple[Value, int | None]] = {}
        self._flags: dict[int, Value] = {}  # For a derivative that is carried, whether it is present.

    def value(self, index: int) -> Value:
        return Value(self.graph, index)

    def input(self, role: Role, shape: Shape, dtype: DType, source: Source) -> Value:
        value = self.graph.input(role, shape, dtype)
        self.given[value.index] = (role, source)
        return value

    def seed(self, role: Role, index: int, position: int) -> Share:
        """The derivative of a node that is given for any role but a carry."""
        value = self._seed_like(role, index, position)
        witness = self._seed_witnesses.get(position)
        if witness is None or not self._seeded[witness]:
            return Share(value)
        flag = self.input(role, (), value.dtype, Source(Origin.SEED, witness))
        self.witnesses[value.index] = flag.index
        return _flagged(value, flag)

    def carried_seeds(
        self, positions: dict[int, int], certain_after: Callable[[Iterable[int]], set[int]]
    ) -> dict[int, Share]:
        """The derivatives of some carries, each given with the position of its seed.

        `certain_after` takes the carries whose derivatives are sure to be present at one step, and gives
        those that then are at the next.
        """
        values = {carry: self._seed_like(Role.CARRY, carry, at) for carry, at in positions.items()}
        if not self.scan.tracks_absence:
            return {carry: Share(value) for carry, value in values.items()}
        plain = {carry: at for carry, at in positions.items() if at not in self._seed_witnesses}
        always = {carry for carry, at in plain.items() if self._seeded[at]}
        while not always <= (certain := certain_after(always)):
            always &= certain
        started = self.input(Role.CARRY, (), DType.BOOL, Source(Origin.ZERO))
        for carry, at in positions.items():
            value, start = values[carry], Source(Origin.ONE if self._seeded[at] else Origin.ZERO)
            if carry not in plain:
                witness = self._seed_witnesses[at]
                start = Source(Origin.SEED, witness) if self._seeded[at] and self._seeded[witness] else start
                self._flags[value.index] = self.input(Role.CARRY, (), value.dtype, start)
                self.witnesses[value.index] = self._flags[value.index].index
            elif carry not in certain:
                self._flags[value.index] = self.input(Role.CARRY, (), DType.BOOL, start)
            elif carry not in always:
                self._flags[value.index] = started
        return {carry: _flagged(value, self._flags.get(value.index)) for carry, value in values.items()}

    def _seed_like(self, role: Role, index: int, position: int) -> Value:
        node = self.scan.nodes[index]
        source = Source(Origin.SEED, position) if self._seeded[position] else Source(Origin.ZERO)
        return self.input(role, node.shape, node.dtype, source)

    def add_result(self, role: Role, terms: Sequence[Share], target: int) -> None:
        self._results.append((role, [term.within() for term in terms], target))
        if target in self._target_witnesses:
            flag = terms[0].is_present().cast(terms[0].value.dtype)
            self._results.append((role, [flag], self._target_witnesses[target]))

    def keep_carry(self, carry: int) -> None:
        self._carries[carry] = (self.value(self.scan.next_value(carry)), None)

    def add_carry(self, seed: Share, following: Share | None, target: int | None) -> None:
        self._carries[seed.value.index] = (following.within() if following else seed.value.full(0), target)
        if flag := self._flags.get(seed.value.index):
            witness = None if target is None else self._target_witnesses.get(target)
            is_present = following.is_present().cast(flag.dtype) if following else flag.full(0)
            self._carries[flag.index] = (is_present, witness)

    def needed(self, stop_at: int = 0, also: Iterable[int] = ()) -> set[int]:
        """The nodes that the targets depend on. Those before `stop_at` are listed but not followed."""

        def sources(index: int) -> tuple[int, ...]:
            witness = (self.witnesses[index],) if index in self.witnesses else ()
            if index in self._carries:
                return (self._carries[index][0].index, *witness)
            return witness if index in self.given or index < stop_at else self.graph.nodes[index].args

        roots = [value.index for _, terms, _ in self._results for value in terms]
        roots += [index for index, (_, target) in self._carries.items() if target is not None]
        return closure([*roots, *also], sources)

    def finish(self, reverse: bool) -> Derivative:
        live = self.scan.live
        needed = sorted(self.needed() | ({live} if live is not None else set()))
        graph, values, sources = Graph(), {}, []
        for index in needed:
            if index in self.given:
                (role, source), node = self.given[index], self.graph.nodes[index]
                values[index] = graph.input(role, node.shape, node.dtype)
                sources.append(source)
        graph.replay(self.graph.nodes, values, needed)
        carries = [
            (Role.CARRY, [x], target) for i, (x, target) in sorted(self._carries.items()) if i in values
        ]
        results = [*carries, *self._results]
        scan = graph.finish_like(
            self.scan,
            [(role, [values[value.index] for value in terms]) for role, terms, _ in results],
            reverse=reverse,
            live=None if live is None else values[live],
        )
        targets = tuple(target for _, _, target in results)
        if self.scan.tracks_absence:
            entering = [(values[a].index, values[b].index) for a, b in self.witnesses.items() if a in values]
            leaving = [(scan.carries[a], scan.carries[b]) for a, b in entering if a in scan.carries]
            at = {target: position for position, (_, _, target) in enumerate(self._results, len(carries))}
            leaving += [(at[a], at[b]) for a, b in self._target_witnesses.items() if a in at]
            scan = dataclasses.replace(
                scan, tracks_absence=True, input_witnesses=tuple(entering), result_witnesses=tuple(leaving)
            )
        return Derivative(scan, tuple(sources), targets)


def _flagged(seed: Value, flag: Value | None) -> Share:
    if flag is None:
        return Share(seed)
    return Share(seed, frozenset({(flag.differs(0) if flag.dtype.is_float else flag).index}), is_zeroed=True)


def without_witnesses(flags: tuple[bool, ...], pairs: Iterable[tuple[int, int]]) -> tuple[bool, ...]:
    """The derivative of a witness does not come from the rules."""
    witnesses = {witness for _, witness in pairs}
    return tuple([flag and position not in witnesses for position, flag in enumerate(flags)])


def positions(flags: tuple[bool, ...]) -> list[int]:
    return [position for position, flag in enumerate(flags) if flag]
