"""What a launch keeps for its backward, so that a later in-place change acts as it would on the loop.

The loop keeps a reference to a tensor only where an op's own derivative reads it. A backward that repeats
cheap work reads more, and must then read a copy.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from anyorder._ir.ops import Node, Op
from anyorder._ir.scan import Role, Scan
from anyorder._ir.signatures import VIEWS
from anyorder._transforms.analysis import closure, differentiable_reads, upstream
from anyorder._transforms.derivation import Derivative, Origin
from anyorder._transforms.excerpts import one_step
from anyorder._transforms.saving import with_saved
from anyorder._transforms.vjp import backward_body

_SAME_MEMORY = VIEWS | {Op.DETACH, Op.ALIAS, Op.CUSTOM, Op.GUARD}


class Keep(NamedTuple):
    """What the backward of some results needs."""

    original: Scan  # As it was launched.
    referenced: frozenset[int]  # The borrowed operands whose change the loop would object to.
    copied: tuple[int, ...]  # The other borrowed operands that it reads, which must be copies.
    dropped: tuple[int, ...]  # The operands that it neither reads nor references.
    saved: frozenset[int]  # The saved results that it reads.
    is_empty: bool  # Then it may go backward many times, as such a loop may.
    spare: Derivative | None  # By every result. It serves if deriving one for fewer meets a bug.


def with_keeps(
    scan: Scan, groups: Sequence[frozenset[int]], wanted: tuple[bool, ...]
) -> tuple[Scan, list[Keep]]:
    """The scan that saves enough for a backward of each group of results, and what each of them keeps."""
    referenced = [referenced_inputs(scan, group, wanted) for group in groups]
    fuller = _saving(scan, groups, referenced, wanted)
    lent = [_read_unreferenced(scan, fuller, *pair, wanted) for pair in zip(groups, referenced, strict=True)]
    if any(lent):
        referenced = [own - others for own, others in zip(referenced, lent, strict=True)]
        fuller = _saving(scan, groups, referenced, wanted)
    return owning_its_inputs(fuller), [
        _keep(scan, fuller, *pair, wanted) for pair in zip(groups, referenced, strict=True)
    ]


def _saving(
    scan: Scan,
    groups: Sequence[frozenset[int]],
    referenced: Sequence[frozenset[int]],
    wanted: tuple[bool, ...],
) -> Scan:
    visible, fuller = len(scan.results), scan
    sequences = scan.borrowed.intersection(scan.positions[Role.SEQUENCE])
    for group, own in zip(groups, referenced, strict=True):
        fuller = with_saved(fuller, visible, wanted, _flags(fuller, group), sequences - own)
    return fuller


def _read_unreferenced(
    scan: Scan, fuller: Scan, group: frozenset[int], referenced: frozenset[int], wanted: tuple[bool, ...]
) -> set[int]:
    """The sequences that one result's backward reads, though the loop saves them only for another result."""
    sequences, found = referenced.intersection(scan.positions[Role.SEQUENCE]), set[int]()
    graphs = {frozenset(behind_derivatives(scan, [at])): at for at in sorted(group)} if sequences else {}
    for at in graphs.values() if len(graphs) > 1 else ():
        if not sequences <= (own := referenced_inputs(scan, [at], wanted)):
            found |= sequences.intersection(_keep(scan, fuller, frozenset([at]), own, wanted).copied)
    return found


def copying(scan: Scan, wanted: tuple[bool, ...]) -> tuple[Scan, frozenset[int]]:
    """The scan that borrows only what the loop would save, and the inputs that it then needs copies of."""
    floats = [position for position, dtype in enumerate(scan.result_dtypes) if dtype.is_float]
    referenced = referenced_inputs(scan, floats, wanted)
    return dataclasses.replace(scan, borrowed=referenced, copied=frozenset()), scan.borrowed - referenced


def owning_its_inputs(scan: Scan) -> Scan:
    return dataclasses.replace(scan, borrowed=frozenset(), copied=frozenset(), apart=frozenset())


def referenced_inputs(
    scan: Scan, results: Iterable[int], wanted: tuple[bool, ...], steps: int | None = None
) -> frozenset[int]:
    """The borrowed inputs that the loop's ops would save on the way to these results."""
    results, candidates = set(results), scan.borrowed - scan.copied
    found = candidates and candidates & _read_by_rules(scan, results, wanted)
    if found.isdisjoint(scan.carries):
        return found
    # Only the first step reads an initial state, and fewer values may need a gradient there.
    first = _used_of_first_step(scan, frozenset(results), steps if scan.live is None else None)
    return found - (scan.carries.keys() - _read_by_rules(one_step(scan), first, wanted))


def _used_of_first_step(scan: Scan, results: frozenset[int], steps: int | None) -> frozenset[int]:
    at_every_step = results.difference(scan.carries.values())

    @functools.cache
    def step_before(used: frozenset[int]) -> frozenset[int]:
        read = closure([scan.results[at].node for at in used], lambda i: differentiable_reads(scan.nodes[i]))
        return at_every_step.union([at for carry, at in scan.carries.items() if carry in read])

    for _ in range(len(scan.carries) if steps is None else steps - 1):
        results = step_before(results) | (results if steps is None else at_every_step)
    return results


def behind_derivatives(scan: Scan, results: Iterable[int]) -> set[int]:
    """The nodes that a derivative of these results can reach, at any order."""

    def edges(node: Node) -> Sequence[int]:
        return node.args[1:] if node.op is Op.CUSTOM else differentiable_reads(node)

    return upstream(scan, [term for at in results for term in scan.results[at].terms], edges)


def _flags(scan: Scan, results: Iterable[int]) -> tuple[bool, ...]:
    chosen = set(results)
    return tuple([position in chosen for position in range(len(scan.results))])


def _read_by_rules(scan: Scan, results: Iterable[int], wanted: tuple[bool, ...]) -> set[int]:
    nodes = scan.nodes
    needed = backward_body(scan, len(scan.results), _flags(scan, results), wanted).needed(stop_at=len(nodes))
    read = [index for index in needed if index < len(nodes)]
    return closure(read, lambda index: nodes[index].args[:1] if nodes[index].op in _SAME_MEMORY else ())


def _keep(
    scan: Scan, fuller: Scan, group: frozenset[int], referenced: frozenset[int], wanted: tuple[bool, ...]
) -> Keep:
    visible = len(scan.results)
    # At the next order, the saved values have cotangents too.
    behind, saved = behind_derivatives(fuller, group), range(visible, len(fuller.results))
    seeded = {*group, *[at for at in saved if fuller.results[at].node in behind]}
    seeded.update(witness for value, witness in fuller.result_witnesses if value in seeded)
    work = backward_body(fuller, visible, _flags(fuller, seeded), wanted)
    # With other seeds, a backward may guard the same value by another condition.
    guards = [node for node in fuller.nodes if node.op is Op.GUARD]
    needed = work.needed(also=[arg for node in guards for arg in node.args if node.args[0] in behind])
    sources = [work.given[index][1] for index in needed if index in work.given]
    read = {at for origin, at in sources if origin is Origin.OPERAND} | ({fuller.live} - {None})
    results = {at for origin, at in sources if origin is Origin.RESULT}
    is_enough = read.isdisjoint(fuller.carries)
    read = read if is_enough else set(range(len(fuller.inputs)))  # That backward runs the scan again.
    spare = work.finish(not fuller.reverse) if is_enough else None
    dropped = tuple([at for at in range(len(fuller.inputs)) if at not in read | referenced])
    copied = tuple(sorted((fuller.borrowed - referenced) & read))
    return Keep(
        scan, referenced, copied, dropped, frozenset(results), not (read | referenced | results), spare
    )
