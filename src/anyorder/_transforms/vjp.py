"""Reverse mode."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from anyorder._ir.graph import Value
from anyorder._ir.ops import Op, with_size
from anyorder._ir.scan import Role, Scan
from anyorder._ir.signatures import TERMS
from anyorder._transforms.analysis import closure, differentiable_reads, downstream, result_roots, upstream
from anyorder._transforms.derivation import Derivation, Derivative, Origin, Source, positions
from anyorder._transforms.rules import REVERSE, spread


def vjp(scan: Scan, visible: int, seeded: tuple[bool, ...], wanted: tuple[bool, ...]) -> Derivative | None:
    """(h, x) -> (h_next, y, saved) becomes (dh_next, dy, x, saved) -> (dh, dx), with time turned round.

    The results from `visible` on are the saved ones. `seeded` marks the results that have a cotangent, and
    `wanted` the inputs that need one. Returns None if the scan does not save enough for that.
    """
    work = backward_body(scan, visible, seeded, wanted)
    if any(index in scan.carries and work.given[index][0] is Role.CARRY for index in work.needed()):
        return None
    return work.finish(not scan.reverse)


def backward_body(scan: Scan, visible: int, seeded: tuple[bool, ...], wanted: tuple[bool, ...]) -> Derivation:
    work = Derivation(scan)
    for position in range(visible, len(scan.results)):
        work.given[scan.results[position].node] = (Role.SEQUENCE, Source(Origin.RESULT, position))

    carry_at = {position: carry for carry, position in scan.carries.items()}
    active = downstream(scan, positions(wanted), differentiable_reads)
    active &= upstream(scan, result_roots(scan, seeded), differentiable_reads)

    cotangents = _Cotangents(active)
    carried = {}
    for position, (role, terms) in enumerate(scan.results):
        if role is Role.CARRY:
            if carry_at[position] in active:
                carried[carry_at[position]] = seed = work.seed(role, terms[0], position, seeded[position])
                cotangents.add(terms[0], seed)
        elif seeded[position]:
            seed = work.seed(role, terms[0], position)
            for term in terms:
                if scan.nodes[term].op in TERMS:  # Their rules need the seed as an input, not a sum of seeds.
                    cotangents.pass_back(work.value(term), seed)
                else:
                    cotangents.add(term, seed)

    for index in sorted(active, reverse=True):
        value = work.value(index)
        total = cotangents.total(value)
        if index in carried:
            work.add_carry(carried[index], total, index if wanted[index] else None)
        elif value.node.op is Op.INPUT:
            terms = cotangents.terms[index] + ([] if total is None else [total])
            if terms:
                work.add_result(scan.inputs[index].role, terms, index)
        elif total is not None:
            cotangents.pass_back(value, total)
    return work


def gradients(seeds: Sequence[tuple[Value, Value]], sources: Sequence[Value]) -> list[Value | None]:
    """Within one step: the cotangents of some ALIAS nodes, given pairs of a value and its cotangent."""
    graph, wanted = sources[0].graph, {source.index for source in sources}
    behind = closure([value.index for value, _ in seeds], lambda i: differentiable_reads(graph.nodes[i]))
    active: set[int] = set()
    for index in sorted(behind):
        if index in wanted or not active.isdisjoint(differentiable_reads(graph.nodes[index])):
            active.add(index)
    cotangents, totals = _Cotangents(active), {}
    for value, seed in seeds:
        cotangents.add(value.index, seed)
    for index in sorted(active, reverse=True):
        total = totals[index] = cotangents.total(Value(graph, index))
        if total is not None:
            cotangents.pass_back(Value(graph, index), total)
    return [totals.get(source.index) for source in sources]


class _Cotangents:
    """The shares that have reached each node. Shares of slices are joined, never padded and added."""

    def __init__(self, active: set[int]) -> None:
        self._active = active
        self.terms: dict[int, list[Value]] = defaultdict(list)  # The shares that are not values.
        self._whole: dict[int, list[Value]] = defaultdict(list)
        self._parts: dict[int, dict[int, list[tuple[int, Value]]]] = defaultdict(lambda: defaultdict(list))

    def add(self, index: int, share: Value) -> None:
        (self.terms if share.node.op in TERMS else self._whole)[index].append(share)

    def pass_back(self, out: Value, seed: Value) -> None:
        op, args, attrs = out.node.op, out.args, out.node.attrs
        if op is Op.SLICE:
            axis, start, _, step = attrs
            self._parts[args[0].index][axis].append((start, spread(seed, axis, step)))
        elif op is Op.JOIN:
            (axis,), start = attrs, 0
            for piece in args:
                self.add(piece.index, seed.slice(axis, start, start + piece.shape[axis]))
                start += piece.shape[axis]
        elif op is Op.CUSTOM:
            for source, share in zip(
                args[1:], out.graph.inline(attrs[0], [seed, out, *args[1:]]), strict=False
            ):
                self.add(source.index, share)
        else:
            for position, rule in REVERSE[op].items():
                if args[position].index in self._active:
                    self.add(args[position].index, rule(seed, out, *args))

    def total(self, value: Value) -> Value | None:
        whole = self._whole[value.index]
        total = sum(whole[1:], whole[0]) if whole else None
        for axis, parts in self._parts[value.index].items():
            total = _join_parts(value, axis, parts if total is None else [*parts, (0, total)])
        return total


def _join_parts(value: Value, axis: int, parts: list[tuple[int, Value]]) -> Value:
    """The sum of parts that each cover a range of one axis, from the given start."""
    edges = {0, value.shape[axis]}
    for start, part in parts:
        edges |= {start, start + part.shape[axis]}
    pieces = []
    for low, high in itertools.pairwise(sorted(edges)):
        piece = value.graph.const(0, with_size(value.shape, axis, high - low), value.dtype)
        for start, part in parts:
            if start <= low and high <= start + part.shape[axis]:
                piece = piece + part.slice(axis, low - start, high - start)
        pieces.append(piece)
    return value.graph.join(pieces, axis)
