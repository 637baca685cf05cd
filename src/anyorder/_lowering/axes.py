"""Follows the batch through ATen ops, forwards from the step's arguments and backwards into other tensors.

An op labels its axes as einsum does. Axes with one label go through it together, and independently along that
label. So the batch may lie on any labelled axis, and on no other. No size is ever taken for the batch's.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from anyorder._ir.ops import Shape, with_size
from anyorder._lowering.table import RULES, entry_for
from anyorder._lowering.terms import Application, Term

Labels = Sequence[Hashable | None]
# The labels of each operand, in the order of the op's arguments, and then those of each result.
Labelling = Callable[[Application], Sequence[Labels]]


class Placement(NamedTuple):
    """The batch lies on `axis`, perhaps merged with others by a reshape. A row has runs of `inner` there."""

    axis: int
    inner: int = 1


class MixesRows(Exception):
    """Some row depends on another."""

    def __init__(self, application: Application | None) -> None:
        self.application = application


def row_shape(shape: Shape, placement: Placement | None, batch: int) -> Shape:
    return shape if placement is None else with_size(shape, placement.axis, shape[placement.axis] // batch)


def placements(
    application: Application, known: int, placement: Placement, batch: int
) -> list[Placement | None]:
    """Where the batch lies in each operand and then each result, given where it lies in one of them."""
    terms = [*application.operands, *application.results]
    rule = entry_for(RULES, application.op)
    if rule is None:
        raise MixesRows(application)
    if rule.labelling is None:
        found = [_after_reshape(terms[known].shape, placement, term.shape, batch) for term in terms]
    else:
        labels = rule.labelling(application)
        label, size = labels[known][placement.axis], terms[known].shape[placement.axis]
        found = []
        for term, own in zip(terms, labels, strict=True):
            axis = own.index(label) if label is not None and label in own else None
            if axis is not None and term.shape[axis] not in (1, size):
                raise MixesRows(application)
            found.append(None if axis is None or term.shape[axis] == 1 else placement._replace(axis=axis))
    if found[known] is None or None in found[len(application.operands) :]:
        raise MixesRows(application)
    return found


class Placements(dict[Term, Placement]):
    """Where the batch lies in the terms that some row's values enter."""

    def __init__(self, batch: int) -> None:
        super().__init__()
        self._batch = batch

    def layout(self, application: Application) -> list[Placement | None] | None:
        if application.op in LAYOUTS and self._batch > 1:
            return LAYOUTS[application.op](self, application)
        for known, term in enumerate(application.operands):
            if term in self:
                return placements(application, known, self[term], self._batch)
        return None

    def follow(self, application: Application) -> None:
        layout = self.layout(application) or []
        for term, placement in zip(application.results, layout[len(application.operands) :], strict=False):
            assert placement is not None
            self[term] = placement


# For ops whose operands each have the batch in a place of their own, which no labels could tell.
LAYOUTS: dict[object, Callable[[Placements, Application], list[Placement | None]]] = {}


def _after_reshape(old: Shape, placement: Placement, new: Shape, batch: int) -> Placement | None:
    stride = placement.inner * math.prod(old[placement.axis + 1 :])
    for axis, size in enumerate(new):
        inner, remainder = divmod(stride, math.prod(new[axis + 1 :]))
        if not remainder and inner and size % (inner * batch) == 0:
            return Placement(axis, inner)
    return None


def broadcasting(application: Application) -> list[Labels]:
    """Elementwise ops, whose axes line up from the end."""
    return [range(-len(term.shape), 0) for term in (*application.operands, *application.results)]


def unrelated(application: Application) -> list[Labels]:
    return [[None] * len(term.shape) for term in (*application.operands, *application.results)]


def axes_named(dim: int | Sequence[int] | None, rank: int) -> list[int]:
    """A `dim` argument, counted from the front. None and nothing both mean all."""
    named = [dim] if isinstance(dim, int) else dim or range(rank)
    return sorted([axis % rank for axis in named]) if rank else []


def along(name: str = "dim", default: int | None = None) -> Labelling:
    """Ops that work along the axes in one of their arguments, which a result may then lack."""

    def label(application: Application) -> list[Labels]:
        first = application.operands[0].shape
        worked = axes_named(application.arguments.get(name, default), len(first))
        # Nothing broadcasts here, so an axis on which the operands differ is worked on too.
        alike = [term.shape for term in application.operands if len(term.shape) == len(first)]
        whole = [
            None if axis in worked or any(shape[axis] != size for shape in alike) else axis
            for axis, size in enumerate(first)
        ]
        by_rank = {len(first) - len(worked): [x for axis, x in enumerate(whole) if axis not in worked]}
        by_rank |= {0: [], len(first): whole}
        return [by_rank[len(term.shape)] for term in (*application.operands, *application.results)]

    return label


def on_last(*counts: int) -> Labelling:
    """Ops that work on this many last axes of each operand and result, and broadcast over the others."""

    def label(application: Application) -> list[Labels]:
        terms = (*application.operands, *application.results)
        return [
            [*range(count - len(term.shape), 0), *[None] * min(count, len(term.shape))]
            for term, count in zip(terms, counts, strict=True)
        ]

    return label
