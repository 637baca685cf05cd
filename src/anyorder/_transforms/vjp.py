"""Reverse mode."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from anyorder._ir.graph import Value
from anyorder._ir.ops import Op, with_size
from anyorder._ir.scan import Role, Scan
from anyorder._ir.signatures import TERMS
from anyorder._transforms.analysis import (
    closure,
    differentiable_reads,
    downstream,
    result_roots,
    unguarded_reads,
    upstream,
)
from anyorder._transforms.derivation import (
    Derivation,
    Derivative,
    Origin,
    Source,
    positions,
    without_witnesses,
)
from anyorder._transforms.presence import Share, any_present, sum_of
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
    work = Derivation(scan, seeded, is_reverse=True)
    _offer_saved(work, visible)
    seeded = without_witnesses(seeded, scan.result_witnesses)
    wanted = without_witnesses(wanted, scan.input_witnesses)
    active = downstream(scan, positions(wanted), differentiable_reads)
    active &= upstream(scan, result_roots(scan, seeded), differentiable_reads)

    seeds = {
        position: work.seed(role, terms[0], position)
        for position, (role, terms) in enumerate(scan.results)
        if seeded[position] and role is not Role.CARRY
    }
    unconditional = [term for at, seed in seeds.items() if not seed.when for term in scan.results[at].terms]

    def certain_after(carries: Iterable[int]) -> set[int]:
        roots = [*unconditional, *map(scan.next_value, carries)]
        return closure(roots, lambda index: unguarded_reads(scan.nodes[index]))

    carried = work.carried_seeds({i: at for i, at in scan.carries.items() if i in active}, certain_after)
    seeds |= {scan.carries[carry]: seed for carry, seed in carried.items()}
    cotangents = _Cotangents(active)
    for position, seed in sorted(seeds.items()):
        for term in scan.results[position].terms:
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


def _offer_saved(work: Derivation, visible: int) -> None:
    scan = work.scan
    for carry in scan.carries:  # A backward reads these only as they were saved.
        work.witnesses.pop(carry, None)
    witnesses = dict(scan.result_witnesses)
    for position in sorted(set(range(visible, len(scan.results))) - set(witnesses.values())):
        index = scan.results[position].node
        work.given[index] = (Role.SEQUENCE, Source(Origin.RESULT, position))
        if position in witnesses:
            source = Source(Origin.RESULT, witnesses[position])
            work.witnesses[index] = work.input(Role.SEQUENCE, (), scan.nodes[index].dtype, source).index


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
        cotangents.add(value.index, Share(seed))
    for index in sorted(active, reverse=True):
        total = cotangents.total(Value(graph, index))
        if total is not None:
            totals[index] = total.within()
            cotangents.pass_back(Value(graph, index), total)
    return [totals.get(source.index) for source in sources]


class _Cotangents:
    """The shares that have reached each node. Shares of slices are joined, never padded and added."""

    def __init__(self, active: set[int]) -> None:
        self._active = active
        self.terms: dict[int, list[Share]] = defaultdict(list)  # The shares that are not values.
        self._whole: dict[int, list[Share]] = defaultdict(list)
        self._parts: dict[int, dict[int, list[tuple[int, Share]]]] = defaultdict(lambda: defaultdict(list))

    def add(self, index: int, share: Share) -> None:
        (self.terms if share.value.node.op in TERMS else self._whole)[index].append(share)

    def pass_back(self, out: Value, share: Share) -> None:
        op, args, attrs, seed = out.node.op, out.args, out.node.attrs, share.value
        if op is Op.SLICE:
            axis, start, _, step = attrs
            self._parts[args[0].index][axis].append((start, share.to(spread(seed, axis, step))))
        elif op is Op.JOIN:
            (axis,), start = attrs, 0
            for piece in args:
                self.add(piece.index, share.to(seed.slice(axis, start, start + piece.shape[axis])))
                start += piece.shape[axis]
        elif op is Op.CUSTOM:
            given = out.graph.inline(attrs[0], [seed, out, *args[1:]])
            for source, value in zip(args[1:], given, strict=False):
                self.add(source.index, share.to(value))
        elif op is Op.GUARD:
            self.add(args[0].index, share.only_if(args[1]))
        else:
            for position, rule in REVERSE[op].items():
                if args[position].index in self._active:
                    self.add(args[position].index, share.to(rule(seed, out, *args)))

    def total(self, value: Value) -> Share | None:
        whole = self._whole[value.index]
        total = sum_of(whole) if whole else None
        for axis, parts in self._parts[value.index].items():
            parts = parts if total is None else [*parts, (0, total)]
            when = any_present([part for _, part in parts])
            total = Share(_join_parts(value, axis, [(at, part.within(when)) for at, part in parts]), when)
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
