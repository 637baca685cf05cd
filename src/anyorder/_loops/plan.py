"""A plan, which is data with no tensor in it, and the one function that launches any plan."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder._loops.deferred import laid_out
from anyorder._loops.formulas import Formulas
from anyorder._loops.operands import Call, Held, Operand, Slices, at_first_step
from anyorder._loops.results import Copy, Items, Launched, Ring, Slots, Store
from anyorder._loops.verdicts import Why
from anyorder._lowering.layouts import Layouts, Order
from anyorder._lowering.program import Program
from anyorder._tracing.purity import Position


class Test(NamedTuple):
    """A branch: on the formula with this number, or on the guard in this place among the kernel's."""

    number: int
    is_guard: bool
    truth: bool
    position: Position


class Path(NamedTuple):
    """One way through the step.

    `flow` has, for each thing that it sets, the carries whose tensors that may be. `stores` matter only if
    the next step leaves the path half way. `links` has, for each result, the slots that autograd links it to,
    and `results` has its own slot.
    """

    tests: tuple[Test, ...]
    flow: Mapping[Hashable, frozenset[Hashable]]
    stores: tuple[Store, ...]
    links: tuple[frozenset[int], ...]
    results: tuple[int, ...]


class Form(NamedTuple):
    """What the items of a list must be like at the positions of a formula, for some steps or all."""

    at: int
    is_backwards: bool
    position: int
    form: Any
    steps: int | None


@dataclass(eq=False)
class Plan:
    """How to run any number of like steps as one launch. `scan` needs only the first four fields.

    A call gives it a list of `values`, the last of which knows what to ask of autograd.
    """

    program: Program
    batch: int
    device: torch.device
    operands: Sequence[tuple[int, Operand]]  # Each with its slot. The carries come first, in order.
    direction: int = 1  # Or -1, if the first step is the last row of each input and output.

    # Which steps are alike.
    formulas: Formulas = field(default_factory=Formulas)
    paths: Sequence[Path] = ()
    guards: int | None = None  # The result that has their truths.
    forms: Sequence[Form] = ()
    written: Sequence[int] = ()  # These values may share no memory with each other, nor with those `read`.
    read: Sequence[int] = ()
    rings: Sequence[int] = ()  # Lists, all of whose items are read.
    rings_to_fill: Sequence[tuple[int, Sequence[int]]] = ()  # Sizes, and formulas that must reach each place.
    reads_arrays: bool = False

    # Which steps run as written: `lead` before a launch, and after it at least `tail`, and then until no
    # tensor of the kernel's is left in any of the things that are `visible`.
    lead: int = 0
    tail: int = 1
    visible: frozenset[Hashable] = frozenset()
    # The values that steps change in place, each with the paths that then replace it by a new tensor.
    used_up: Sequence[tuple[int, frozenset[int]]] = ()

    # Where the results go.
    stores: Sequence[Store] = ()
    changes: Sequence[Copy | Slots | Ring] = ()
    lists: Sequence[Items] = ()
    # An output, an age in steps, and the carry that holds it then.
    delayed: Sequence[tuple[int, int, int]] = ()
    open_outputs: Sequence[int] = ()  # Results whose single tensors anyone may get.
    layouts: Layouts | None = None  # If a result has axes that could lie in another order.
    # The slots that stand for a slice that the step has overwritten.
    slices: Sequence[tuple[int, Slices]] = ()

    calls: int = 0  # Of PyTorch, in one step.
    copied_bytes: int = 0  # Of the inputs that are made for each step.
    carries: int = 0
    waste: Why | None = None  # What would make a launch slower than the steps as written.

    def generators(self, call: Call) -> Callable[[], None]:
        """A function that puts the generators that a launch draws from back as they are now."""
        given = {slot: each.make(call, range(0)) for slot, each in self.operands if type(each) is Held}
        return self.program.generators(given, self.device)


def launch(
    plan: Plan, call: Call, count: int, ready: Mapping[int, Any], probe_from: int | None = None
) -> list[Tensor]:
    """Runs that many steps. It gives the final carries, and then the stacked outputs.

    Some operands are `ready`, by slot. A probe starts at any step, and takes no gradients. Where the loop
    would raise, this raises CheckFailed, and changes nothing.
    """
    first, autograd = probe_from or 0, call.values[-1]
    # A compiler may have left the number of steps free, and then no operand depends on them.
    steps = range(first, first + count)[:: plan.direction] if plan.paths else range(0)
    given = {slot: operand.make(call, steps) for slot, operand in plan.operands if slot not in ready}
    given.update(ready)
    for change in plan.changes if plan.program.layouts else ():
        if isinstance(change, Slots):
            plan.program.check_layouts(given, plan.device, change.target.one(call, 0))
        elif isinstance(change, Copy):
            plan.program.check_layouts(given, plan.device, call.values[change.at])
    if probe_from is not None:
        with torch.no_grad():
            return plan.program.run(given, count, plan.batch, plan.device)
    autograd.prepare(given)
    results = plan.program.run(given, count, plan.batch, plan.device)
    autograd.guard(results)
    return results


def carry_out(plan: Plan, call: Call, results: Sequence[Tensor], taken: Sequence[int]) -> None:
    """Leaves all as the steps would. `taken` has the path of each."""
    count, results, orders = len(taken), list(results), _orders(plan, call, taken)
    for at in range(plan.carries):
        results[at] = laid_out(results[at], orders[at][-1] if at in orders else None)
    launched = Launched(call, results, range(count)[:: plan.direction], {}, plan.delayed, orders)
    for change in plan.changes:
        change.carry_out(launched)
    if plan.guards is not None:
        last = {path: step for step, path in enumerate(taken)} if len(plan.paths) > 1 else {0: count - 1}
        for path in sorted(last, key=last.__getitem__):
            built: dict[int, Any] = {}
            for store in plan.paths[path].stores:
                store.carry_out(launched, last[path], built)
    built = {}
    for store in plan.stores:
        store.carry_out(launched, count - 1, built)
    records: list[dict[int, Any]] = []
    for items in plan.lists:
        items.carry_out(launched, records)
    if plan.formulas.draws:
        call.columns.draw(plan.formulas.draws, count)


def _orders(plan: Plan, call: Call, taken: Sequence[int]) -> Mapping[int, Sequence[Order]]:
    if plan.layouts is None:
        return {}
    shapes = plan.layouts.shapes
    given = {slot: at_first_step(each, call) for slot, each in plan.operands if len(shapes[slot]) > 1}
    given |= {slot: source.one(call, 0) for slot, source in plan.slices if len(shapes[slot]) > 1}
    ways = tuple([path.results for path in plan.paths])
    return plan.layouts.of_steps(plan.layouts.odd(given), ways, bytes(taken))
