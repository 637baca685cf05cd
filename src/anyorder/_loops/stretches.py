"""Finds how many of a loop's next steps a plan serves, and how many of those can be launched."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyorder import _torch
from anyorder._loops.aliases import overlap
from anyorder._loops.formulas import Columns
from anyorder._loops.operands import Call, form_of, items_at
from anyorder._loops.plan import Plan, launch
from anyorder._loops.recording import is_writable
from anyorder._loops.verdicts import Why, shares_memory
from anyorder._lowering.layouts import order_of
from anyorder._lowering.program import CheckFailed

# Formulas are worked out for these many steps, and then for more only if all those are alike.
_HORIZONS = 256, 4096, 65536
_MOST_COPIED_BYTES = 32 << 20
_FIRST_PROBE = 32
_OTHER_FORM = Why("runs over items that are not all alike", "give them one shape, and no attributes")
_OTHER_ORDER = Why("runs over items of which only some are transposed", "make them all contiguous")
_FAILED_CHECK = Why("meets values at which PyTorch raises an error")

Choices = tuple[bool, ...]  # How a step's first branches go.


class Probe(NamedTuple):
    """A launch without gradients, which may stand for the real one."""

    steps: int
    results: list[Tensor]
    advance_generators: Callable[[], None]


class Stretch(NamedTuple):
    """Steps that are alike. `taken` has the path of each.

    `why` tells what the next step does, unless nothing is known of it. If it takes another path, `turn` leads
    there.
    """

    call: Call
    taken: Sequence[int]
    why: Why | None = None
    turn: Choices | None = None
    turns: int | None = None  # How often that branch changes in all, if that is known.
    probe: Probe | None = None


def stretch_of(plan: Plan, values: Sequence[Any], positions: range, expected: int) -> Stretch:
    """`expected` is a guess at how many steps will be launched, which decides only the cost."""
    if plan.copied_bytes:
        positions = positions[: max(_MOST_COPIED_BYTES // plan.copied_bytes, 64)]
    has_tests = bool(plan.paths[0].tests)
    horizons = _HORIZONS if has_tests and len(positions) > _HORIZONS[1] else _HORIZONS[-1:]
    for horizon in horizons if plan.guards is None else _HORIZONS[1:2]:
        columns = plan.formulas.columns(values, positions[:horizon])
        if "by formulas" not in columns.derived:
            columns.derived["by formulas"] = _follow(plan, columns, range(columns.steps), None)
        taken, why, turn, turns = columns.derived["by formulas"]
        why = why or columns.why
        if len(taken) < horizon:
            break
    call = Call(values, columns, plan.device)
    read = [x for at in plan.rings for x in values[at]]
    for form in plan.forms if taken else ():
        items = items_at(
            values[form.at], columns[form.position][: len(taken)][: form.steps], form.is_backwards
        )
        read += items
        are_alike = list(map(form.form.__eq__, map(form_of, items)))
        if are_alike.count(True) < len(items):
            taken, why, turn = (
                taken[: next(t for t, x in enumerate(are_alike) if x is not True)],
                _OTHER_FORM,
                None,
            )
        if plan.layouts is not None and form.steps is None:  # Only the first step's items are followed.
            orders = [list(map(order_of, _tensors_in([item]))) for item in items[: len(taken)]]
            if other := next((t for t, order in enumerate(orders) if order != orders[0]), 0):
                taken, why, turn = taken[:other], _OTHER_ORDER, None
    if plan.written:
        _check_memory(plan, values, read)
    stretch = Stretch(call, taken, why, turn, turns)
    return stretch if plan.guards is None else _probed(plan, stretch, expected)


def _check_memory(plan: Plan, values: Sequence[Any], items: list[Any]) -> None:
    written = [values[at] for at in plan.written]
    read = [values[at] for at in plan.read]
    read += _tensors_in(items)
    is_borrowed = plan.reads_arrays and any(_torch.is_borrowed(torch.func.debug_unwrap(x)) for x in written)
    if is_borrowed or overlap(written, read) or not all(map(is_writable, written)):
        raise shares_memory()


def _tensors_in(items: Sequence[Any]) -> list[Tensor]:
    nested = [x for each in items if isinstance(each, tuple) for x in _tensors_in(each)]
    return [x for x in items if isinstance(x, Tensor)] + nested


def _follow(plan: Plan, columns: Columns, steps: range, guards: Any) -> tuple[bytes, Why | None, Any, Any]:
    """The path of each step, up to the first that takes none. Without `guards`, any of those may hold."""
    if not plan.paths[0].tests or not steps:
        return bytes(len(steps)), None, None, None
    depths = []  # For each path and step, how many of its first tests hold.
    for path in plan.paths:
        holds = np.ones((len(path.tests), len(steps)), bool)
        for row, test in zip(holds, path.tests, strict=True):
            if test.is_guard and guards is not None:
                row[:] = guards[:, test.number] == test.truth
            elif not test.is_guard:
                if ("flags", test.number) not in columns.derived:
                    columns.derived["flags", test.number] = np.array(columns[test.number], bool)
                row[:] = columns.derived["flags", test.number][steps.start : steps.stop] == test.truth
        depths.append(np.logical_and.accumulate(holds).sum(0))
    is_taken = np.array([depth == len(path.tests) for depth, path in zip(depths, plan.paths, strict=True)])
    taken, is_on_a_path = is_taken.argmax(0).astype(np.uint8).tobytes(), is_taken.any(0)
    if is_on_a_path.all():
        return taken, None, None, None
    step = int(is_on_a_path.argmin())
    depth, tests = max(
        [(d[step], p.tests) for d, p in zip(depths, plan.paths, strict=True)], key=operator.itemgetter(0)
    )
    turn = (*[test.truth for test in tests[:depth]], not tests[depth].truth)
    subject = "its tensors' values" if tests[depth].is_guard else "the index"
    why = Why(
        f"takes a branch that keeps changing with {subject}", "select with torch.where", tests[depth].position
    )
    if tests[depth].is_guard:
        return taken[:step], why, turn, None
    flags = columns.derived["flags", tests[depth].number]
    return taken[:step], why, turn, int((flags[1:] != flags[:-1]).sum())


def _probed(plan: Plan, stretch: Stretch, expected: int) -> Stretch:
    """Runs the kernel ahead, without gradients, in blocks that double. The host waits once for each."""
    call, most = stretch.call, len(stretch.taken)
    taken, size, put_back = b"", expected or _FIRST_PROBE, None
    carries: dict[int, Tensor] = {}
    if plan.program.draws:
        put_back = plan.generators(call)
    try:
        while len(taken) < most:
            steps = range(len(taken), min(len(taken) + size, most))
            try:
                results = launch(plan, call, len(steps), carries, probe_from=steps.start)
            except CheckFailed as failure:  # After the step that stops, it counts for nothing.
                found, why, turn, turns = _by_guards(plan, call, steps, failure.results)
                if why is not None:  # If it came before that, the launch itself will tell.
                    return stretch._replace(taken=taken + bytes(found), why=why, turn=turn, turns=turns)
                if len(steps) == 1:
                    return stretch._replace(taken=taken, why=_FAILED_CHECK, turn=None)
                size = -(len(steps) // -2) if len(steps) > 2 else 1
                continue
            found, why, turn, turns = _by_guards(plan, call, steps, results)
            if not taken:
                advance = plan.generators(call) if plan.program.draws else lambda: None
                stretch = stretch._replace(probe=Probe(len(steps), results, advance))
            taken += bytes(found)
            if why is not None:
                return stretch._replace(taken=taken, why=why, turn=turn, turns=turns)
            carries = {slot: x for (slot, _), x in zip(plan.operands[: plan.carries], results, strict=False)}
            size = _FIRST_PROBE // 4 if expected and len(taken) == expected else 2 * size
        return stretch._replace(taken=taken)
    finally:
        if put_back is not None:
            put_back()


def _by_guards(plan: Plan, call: Call, steps: range, results: Sequence[Tensor]) -> tuple[Any, ...]:
    assert plan.guards is not None
    guards = np.array(results[plan.guards].tolist(), bool)[:: plan.direction] if results else None
    return _follow(plan, call.columns, steps, guards)


def launchable(plan: Plan, taken: Sequence[int]) -> int:
    """The steps after these run as written, and leave real tensors wherever anyone can look."""
    count, left = len(taken) - plan.tail + 1, plan.visible
    while count > 0:
        count -= 1
        flow = plan.paths[taken[count]].flow
        left = frozenset().union(*[flow.get(name, (name,)) for name in left])
        if not left:
            break
    return max(count, 0)
