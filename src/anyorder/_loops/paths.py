"""The ways through one step, recorded one after another, and how their values become one."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder._loops import numbers
from anyorder._loops.numbers import EXACT, Varying, class_of, computed
from anyorder._loops.places import Place
from anyorder._loops.recording import Decision, LoopRecorder
from anyorder._loops.tables import Table
from anyorder._loops.verdicts import Unsteady
from anyorder._lowering.operators import choose
from anyorder._lowering.refusal import Unfusable


class Ending(NamedTuple):
    """All that one path leaves, as templates. It began at entry `start` of the tape."""

    start: int
    decisions: list[Decision]
    stores: dict[Hashable, tuple[Place, Any]]
    early: set[Hashable]
    in_place: dict[int, Tensor]  # By the address of the real tensor.
    items: dict[Table, dict[int, Any]]
    added: dict[Table, int]
    rings: dict[Table, Tensor]
    draws: int


def unlike(what: str) -> Unfusable:
    return Unfusable(f"{what} on one side of a branch that keeps changing", "do the same on both sides")


def _select(flag: bool, a: Any, b: Any) -> Any:
    return a if flag else b


class Paths:
    def __init__(self, recorder: LoopRecorder, endings: Sequence[Ending]) -> None:
        self._recorder, self.endings = recorder, endings
        ways = sorted([each.truth for each in ending.decisions] for ending in endings)
        if any(b[: len(a)] == a for a, b in itertools.pairwise(ways)):  # They were found at other steps.
            raise Unsteady("makes other tests from step to step")

    def tensor(self, values: Sequence[Tensor]) -> Tensor:
        """Of each path's value, the one whose path is taken."""

        def either(condition: Any, a: Tensor, b: Tensor) -> Tensor:
            is_flag = type(condition) is Varying
            return choose(self._recorder.tensor_of(condition, torch.bool) if is_flag else condition, a, b)

        return self._merged(dict(enumerate(values)), either)  # type: ignore[no-any-return]

    def number(self, values: Sequence[Any]) -> Any:
        recorder = self._recorder

        def either(condition: Any, a: Any, b: Any) -> Any:
            if type(condition) is Varying and not numbers.is_traced(a) and not numbers.is_traced(b):
                return computed(_select, condition, a, b)
            if class_of(a) not in EXACT:
                raise unlike("changes a NumPy number")
            flag = recorder.tensor_of(condition, torch.bool) if type(condition) is Varying else condition
            pair = [recorder.tensor_of(each, EXACT[class_of(a)]) for each in (a, b)]
            return Varying(recorder, class_of(a), None, torch.where(flag, *pair))

        return self._merged(dict(enumerate(values)), either)

    def _merged(self, values: dict[int, Any], either: Any, depth: int = 0) -> Any:
        first, *others = values.values()
        if all(_are_same(first, other) for other in others):
            return first
        sides = [
            {p: x for p, x in values.items() if self.endings[p].decisions[depth].truth is t}
            for t in (True, False)
        ]
        if not all(sides):
            return self._merged(values, either, depth + 1)
        condition = self.endings[next(iter(values))].decisions[depth].condition
        return either(condition, *[self._merged(side, either, depth + 1) for side in sides])


def _are_same(a: Any, b: Any) -> bool:
    if type(a) is Varying is type(b):
        return a is b or (a.formula is not None and a.formula == b.formula)
    return a is b or (type(a) is type(b) and not isinstance(a, Tensor) and repr(a) == repr(b))
