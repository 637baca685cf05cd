"""Which tensors of a loop would require grad, for a step that sets that flag or asks for it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from anyorder._lowering.operators import CUSTOM, GRADIENT
from anyorder._lowering.sources import edges
from anyorder._lowering.tape import Kind, Trace
from anyorder._lowering.terms import Term, Terms

_OWN = -1  # Stands, among the slots of leaves, for any tensor that the step has flagged.

_Slots = frozenset[int]


class _Flow(NamedTuple):
    """A tensor requires grad if a leaf does that is in its set of slots."""

    carries: dict[int, _Slots]  # For the next value of the carry in each slot.
    outputs: tuple[_Slots, ...]

    def at_each_step(self, first: _Slots, steps: int) -> list[_Slots]:
        """The leaves that require grad, for as many steps as differ."""
        found = [first]
        while len(found) < steps and (later := self._after(found[-1])) not in found:
            found.append(later)
        return found

    def _after(self, slots: _Slots) -> _Slots:
        return slots - self.carries.keys() | {slot for slot, behind in self.carries.items() if behind & slots}


class Needs(NamedTuple):
    """A gradient that the step takes may be a constant, so the truth lies between two flows."""

    least: _Flow
    most: _Flow
    answers: tuple[tuple[int, bool], ...]  # What the step was told of the leaves in these slots.

    def are_answers_right(self, given: Mapping[int, Any], steps: int) -> bool:
        least, most = (flow.at_each_step(_requiring(given), steps) for flow in (self.least, self.most))
        return all(
            (slot in slots) is answer
            for slot, answer in self.answers
            for slots in (least if answer else most)
        )

    def flagged(self, results: Sequence[Tensor], steps: int) -> list[Tensor]:
        """A launch knows nothing of the leaves that the steps made, on which its results may hang."""
        slots = frozenset().union(*self.most.at_each_step(frozenset([_OWN]), steps))
        behind = (*self.most.carries.values(), *self.most.outputs)
        return [
            x.detach().requires_grad_().clone() if leaves & slots and not x.requires_grad else x
            for x, leaves in zip(results, behind, strict=True)
        ]


def needs_of(terms: Terms, trace: Trace) -> Needs | None:
    if not terms.flags:
        return None
    answers = [(flag.term.position, flag.answer) for flag in terms.flags if flag.answer is not None]
    return Needs(_flow(terms, trace, is_least=True), _flow(terms, trace, is_least=False), tuple(answers))


def _flow(terms: Terms, trace: Trace, is_least: bool) -> _Flow:
    carries, outputs = ([terms[slot] for slot in slots] for slots in (trace.next_carries, trace.outputs))
    behind = {leaf: frozenset([leaf.position]) for leaf in terms.leaves}

    def as_seen(term: Term, applications: int) -> _Slots:
        """What was computed from a tensor before it was flagged does not require grad."""
        flags = [flag for flag in terms.flags if flag.term is term and flag.answer is None]
        return behind[term] | {_OWN for flag in flags if flag.applications <= applications}

    for position, application in enumerate(terms.applications):
        for result in application.results:
            sources = edges(result)
            if sources and application.op is CUSTOM:
                sources = application.arguments["sources"]
            elif is_least and application.op is GRADIENT:
                sources = ()
            behind[result] = frozenset().union(*[as_seen(term, position) for term in sources])
    slots = dict.fromkeys(x.position for x in terms.leaves if x.leaf and x.leaf.kind is Kind.CARRY)
    finals, stacked = ([as_seen(x, len(terms.applications)) for x in each] for each in (carries, outputs))
    return _Flow(dict(zip(slots, finals, strict=True)), tuple(stacked))


def _requiring(given: Mapping[int, Any]) -> _Slots:
    tensors = {slot: x for slot, x in given.items() if isinstance(x, Tensor)}
    return frozenset([_OWN, *[slot for slot, x in tensors.items() if x.requires_grad]])
