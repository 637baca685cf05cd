"""Decides which of a settled step's values leave the kernel, and which steps must run as written."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from types import CellType
from typing import Any

import torch
from torch import Tensor

from anyorder._loops.aliases import memories
from anyorder._loops.joins import Joins
from anyorder._loops.numbers import Varying
from anyorder._loops.operands import Blank, Held, Members, Slices, Steps
from anyorder._loops.paths import Ending, Paths, unlike
from anyorder._loops.places import Place
from anyorder._loops.plan import Form, Path, Plan, Test
from anyorder._loops.recording import Argument, LoopRecorder
from anyorder._loops.results import Copy, Items, Lengthened, Result, Ring, Slots, Store
from anyorder._loops.settling import Final, Output, Settling
from anyorder._loops.sharing import Sharing
from anyorder._loops.state import State
from anyorder._loops.tables import ListTable, Table, Tables, TensorTable
from anyorder._loops.values import Branch, folded, leaves_of
from anyorder._loops.verdicts import KEEP_A_CLONE, NotOverTime
from anyorder._loops.waste import waste_of
from anyorder._lowering.layouts import Layouts
from anyorder._lowering.program import Looping, assemble, makes_checks
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.sources import leaves_behind
from anyorder._lowering.tape import Effect, Entry, Kind, Trace
from anyorder._tracing.differentiating.state import AutogradState
from anyorder._tracing.recording.proxy import Proxy

_NODES_A_CALL = 6  # One call, such as that of a GRU cell, may do the work of several small ones.


class Routing:
    """`joins` tells of the lists that are used only whole, each with its variable."""

    def __init__(
        self,
        recorder: LoopRecorder,
        state: State,
        tables: Tables,
        paths: Paths,
        settling: Settling,
        joins: dict[Hashable, tuple[Joins, CellType]],
    ) -> None:
        self._recorder, self._state, self._tables, self._paths = recorder, state, tables, paths
        self._settling, self._joins, self._endings = settling, joins, paths.endings
        self._spares: list[list[tuple[Place, Any]]] = [[] for _ in self._endings]
        self._nexts: dict[Argument, int] = {}  # The slot of each carry's next value.
        self._outputs: dict[int, int] = {}  # By slot, the place among the results.
        self._guards: Tensor | None = None
        self._bounds = *[ending.start for ending in self._endings], len(recorder.tape)
        self._path_number: int | None = None  # Its slot.
        self._calls = sum(isinstance(entry, Entry) for entry in recorder.tape) // len(self._endings)

    def record(self, positions: range) -> None:
        """Adds to the tape all that joins the paths."""
        recorder, settling, endings = self._recorder, self._settling, self._endings
        if len({ending.draws for ending in endings}) > 1:
            raise unlike("draws from Python's random module")
        roots = memories(tuple(recorder.tape)) if recorder.lessons.filled else []
        settling.settle_tables(lambda tensor: roots[tensor.slot][1])
        settling.find_lags(positions)
        guards = [x.condition for ending in endings for x in ending.decisions if type(x.condition) is Proxy]
        if guards:
            self._guards = torch.stack([*guards])
            self._keep_spares()
        if len(endings) > 1 and makes_checks(recorder.tape):
            number = self._paths.number(range(len(endings)))
            self._path_number = recorder.slot_of(recorder.tensor_of(number, torch.int64))
        for carry in self._carries():
            self._nexts[carry] = recorder.slot_of(self._paths.tensor(carry.nexts or [carry.proxy]))

    def _keep_spares(self) -> None:
        """Rounding may turn a guard the other way in the step after a launch, before that sets these."""
        early = set.intersection(*[ending.early for ending in self._endings])
        for path, ending in enumerate(self._endings):
            for address, (place, template) in self._unread(ending):
                with contextlib.suppress(Unfusable):
                    if address not in early:
                        self._spares[path].append((place, self._settling.spare(path, template)))

    def _unread(self, ending: Ending) -> list[tuple[Hashable, tuple[Place, Any]]]:
        return [store for store in ending.stores.items() if store[0] not in self._state.entered]

    def _carries(self) -> list[Argument]:
        return [each for each in self._recorder.arguments if self._recorder.kind_of(each) is Kind.CARRY]

    def plan(self, autograd: AutogradState, place: Hashable, positions: range) -> Plan:
        recorder, settling, carries = self._recorder, self._settling, self._carries()
        stores = [self._store(*store) for store in settling.stores]
        spares = [tuple([self._store(*store) for store in each]) for each in self._spares]
        changes, lists = self._changes(), self._lists()
        guards = None if self._guards is None else self._result(self._guards)
        sides = [x for carry in carries for x in carry.nexts] + [
            x for _, output in self._settling.kept() for x in output.sides
        ]
        for tensor in sides:  # Any that is new to the tape gets its slot.
            recorder.slot_of(tensor)
        rings = [table for table in self._tables.lists.values() if table.ring]
        self._sharing = Sharing(
            recorder, self._state, settling, self._endings, self._joins, self._nexts, rings
        )
        self._sharing.learn_unchanged()
        self._sharing.check_changes()
        changes = [x for x in changes if type(x) is not Copy or self._sharing.is_changed(recorder.held[x.at])]
        self._check_is_worth_it(changes)
        open_outputs = list(map(self._result, self._sharing.check_lists(autograd)))
        self._drop_unread_starts()

        trace, direction = self._trace(), self._direction(positions)
        rows_first = any(map(self._is_batch_first, settling.written))
        program = assemble(trace, Looping(direction < 0, rows_first=rows_first), place)
        others = [each for each in recorder.arguments if each not in self._nexts]
        operands = [(each.proxy.slot, each.operand) for each in (*carries, *others)]
        operands += [(slot, Held(recorder.hold(value))) for slot, value in recorder.given.items()]
        plan = Plan(program, trace.batch or 1, recorder.device, operands, direction, recorder.formulas)
        plan.guards, plan.carries, plan.calls, plan.open_outputs = (
            guards,
            len(carries),
            max(self._calls, len(program.scan.nodes) // _NODES_A_CALL),
            open_outputs,
        )
        plan.stores, plan.changes, plan.lists = stores, changes, lists
        plan.rings = [recorder.hold(table.owner) for table in rings]
        plan.rings_to_fill = self._sharing.rings_to_fill(autograd, program.scan)
        plan.delayed = [
            (self._result(output.tensor), age, carries.index(carry))
            for output, age, carry in settling.delayed
        ]
        plan.waste, plan.used_up = waste_of(recorder.tape, self._bounds), self._sharing.replacing_paths()
        numbers = iter(range(len(recorder.tape)))
        plan.paths = [self._path(at, numbers, spares[at]) for at in range(len(self._endings))]
        plan.slices = [(slot, table.source) for table in self._tables.tensors for slot in table.replaced]
        layouts = Layouts(trace, frozenset(dict(plan.slices)))
        if any(sum(size > 1 for size in layouts.shapes[slot]) > 1 for slot in plan.paths[0].results):
            plan.layouts = layouts
        self._note_ends(plan, autograd)
        self._note_inputs(plan, autograd)
        return plan

    # Results.

    def _result(self, tensor: Tensor) -> int:
        return self._outputs.setdefault(self._recorder.slot_of(tensor), len(self._nexts) + len(self._outputs))

    def _leaf(self, leaf: Any) -> Any:
        if type(leaf) is Final:
            return Result(list(self._nexts).index(leaf.carry), leaf.is_number)
        if type(leaf) is Lengthened:
            return leaf._replace(pieces=self._result(leaf.pieces.tensor))  # type: ignore[attr-defined]
        return Result(self._result(leaf.tensor), leaf.is_number) if type(leaf) is Output else leaf

    def _place(self, place: Place) -> Place:
        return place._replace(owner=self._recorder.hold(place.owner))

    def _store(self, place: Place, template: Any) -> Store:
        return Store(self._place(place), folded(template, self._leaf, Branch, {}))

    def _changes(self) -> list[Copy | Slots | Ring]:
        order, hold = list(self._nexts), self._recorder.hold
        found: list[Copy | Slots | Ring] = [
            Copy(hold(self._recorder.start_of(x)), order.index(x)) for x in self._recorder.in_place.values()
        ]
        for table in self._tables.all():
            if isinstance(table, TensorTable) and table in self._settling.written:
                writes = [(at, self._result(x.tensor)) for at, x in self._settling.written[table].items()]
                found.append(Slots(table.source, tuple(writes)))
            elif (
                isinstance(table, ListTable)
                and table.ring
                and any(x is not table.ring.proxy for x in table.ring.nexts)
            ):
                joins = self._joins.get(table.key, (None,))[0]
                if joins is None or joins.front or joins.back or not joins.is_at_once:
                    raise Unfusable(
                        "fills a ring of tensors that other code can look at",
                        "keep it in a local variable that is only stacked, or in one tensor",
                    )
                found.append(Ring(hold(table.owner), order.index(table.ring)))
        return found

    def _lists(self) -> list[Items]:
        found, hold = [], self._recorder.hold
        done: dict[int, Any] = {}
        uses = Counter(
            self._recorder.slot_of(output.tensor)
            for table, output in self._settling.kept()
            if table.key not in self._joins
        )
        for table, items in self._settling.written.items():
            if isinstance(table, ListTable):
                place, only = self._settling.rebound.get(table), next(iter(items.values()))
                joins, cell = self._joins.get(table.key, (None, None))
                slot = (
                    self._recorder.slot_of(only.tensor)
                    if type(only) is Output and not only.is_number
                    else None
                )
                is_deferred = (
                    joins
                    and joins.is_plain
                    and len(items) == 1
                    and place is None
                    and slot is not None
                    and not uses[slot]
                )
                final = next((at for at, each in enumerate(self._nexts.values()) if each == slot), None)
                writes = tuple([(at, folded(item, self._leaf, Branch, done)) for at, item in items.items()])
                found.append(
                    Items(
                        hold(table.owner),
                        table.is_backwards,
                        table.added,
                        writes,
                        place and self._place(place),
                        hold(cell) if is_deferred else None,
                        final,
                    )
                )
        return found

    def _check_is_worth_it(self, changes: Sequence[Any]) -> None:
        """If all that a step with no state gives are views, copies would be slower, and not the same."""
        recorder = self._recorder
        if any(0 in each.proxy.shape for each in recorder.arguments):
            raise NotOverTime("has empty tensors")
        has_state = any(not isinstance(carry.operand, Blank) for carry in self._nexts)
        if not (has_state or changes) and all(map(self._sharing.is_outside, self._outputs)):
            raise NotOverTime("computes no tensor that a later step needs")
        if not self._calls:
            raise NotOverTime("computes no tensor")

    def _drop_unread_starts(self) -> None:
        """What the last call left where this one writes before it reads must not join this call's graph."""
        read = {slot for entry in self._recorder.tape if isinstance(entry, Entry) for slot in entry.slots}
        read |= {*self._nexts.values(), *self._outputs}
        for carry in self._settling.in_state:
            if carry.proxy.slot not in read:
                carry.operand = Blank(carry.proxy.spec)

    # The kernel.

    def _trace(self) -> Trace:
        recorder = self._recorder
        moving = [x for x in recorder.arguments if recorder.kind_of(x) is not Kind.CONSTANT]
        shapes = [
            x.proxy.shape
            for x in sorted(moving, key=self._nexts.__contains__)
            if not isinstance(x.operand, Blank)
        ]
        batch, tape = _batch_of(shapes), list(recorder.tape)
        for each in moving:
            shape = each.proxy.shape
            tape[each.entry] = tape[each.entry]._replace(axis=shape.index(batch) if batch in shape else None)  # type: ignore[call-arg]
        ends = self._bounds[1:] if len(self._endings) > 1 else ()
        recorder.check_on_device([*self._nexts.values(), *self._outputs])
        results = tuple(self._nexts.values()), tuple(self._outputs)
        return Trace(tuple(tape), batch, *results, ends, self._path_number)

    def _is_batch_first(self, table: Table) -> bool:
        if isinstance(table, ListTable):
            return table.key in self._joins and self._joins[table.key][0].is_batch_first
        return isinstance(table, TensorTable) and table.source.axis == 1

    def _direction(self, positions: range) -> int:
        """That of the first tensor from which steps are selected, which then needs no copy."""
        recorder = self._recorder
        steps = [x.operand for x in recorder.arguments if isinstance(x.operand, Steps)]
        first = next((x.position for x in steps if isinstance(x.source, Slices)), None)
        if first is None:
            return 1
        columns = recorder.formulas.columns(recorder.held, positions[:2], is_kept=False)
        return -1 if columns.steps > 1 and columns.at(first, 1) < columns.at(first, 0) else 1

    def _comes_round(self, source: Any) -> bool:
        """Whether the loop may have more steps than this has places."""
        if isinstance(source, ListTable):
            return not source.added and len(source.owner) < self._recorder.steps
        sizes = self._recorder.spec_of(self._recorder.held[source.at]).shape or ()
        left = [size for at, size in enumerate(sizes) if at not in dict(source.fixed)]
        return bool(left[source.axis] < self._recorder.steps)

    def _note_inputs(self, plan: Plan, autograd: AutogradState) -> None:
        recorder, tables = self._recorder, self._tables
        plan.forms = [
            Form(
                recorder.hold(table.owner), table.is_backwards, at, form, self._settling.lags.get((table, at))
            )
            for table in tables.lists.values()
            for at, form in table.forms.items()
        ]
        written = [
            recorder.held[x.target.at if isinstance(x, Slots) else x.at]
            for x in plan.changes
            if type(x) is not Ring
        ]
        plan.written = list(dict.fromkeys(map(recorder.hold, written)))
        if written:
            unchanged = [recorder.start_of(x) for x in recorder.in_place.values()]
            unchanged = [
                x
                for x in (*unchanged, *[t.owner for t in tables.tensors if t.is_filled])
                if recorder.hold(x) not in plan.written
            ]
            read = [*recorder.tensors_read(), *recorder.selected, *unchanged]
            plan.read, plan.reads_arrays = list(set(map(recorder.hold, read))), recorder.reads_arrays
        for table, items in self._settling.written.items():  # Each step's is kept, if only to be overwritten.
            if self._comes_round(table.source if isinstance(table, TensorTable) else table):
                outputs = [x.tensor for item in items.values() for x in leaves_of(item) if type(x) is Output]
                plan.copied_bytes += sum(math.prod(x.shape) * x.dtype.itemsize for x in outputs)
        spread = 0
        for each in recorder.arguments:
            source = each.operand[0] if isinstance(each.operand, Steps) else None
            if isinstance(source, Members) or (
                isinstance(source, Slices) and ((source.width or 1) > 1 or self._comes_round(source))
            ):
                plan.copied_bytes += math.prod(each.proxy.shape) * each.proxy.dtype.itemsize
            if (
                isinstance(source, Members)
                and recorder.starts[each.proxy.slot].requires_grad
                and recorder.has_gradients
            ):
                if autograd.before_launch:
                    raise Unfusable("takes a gradient by an item of a list", "take it by all items at once")
                if len(self._endings) > 1:
                    raise Unfusable(
                        "reads a list of tensors that need a gradient, and has a branch that keeps changing",
                        "stack the list first",
                    )
                spread = max(spread, self._sharing.steps_to_spread(each.proxy.slot))
        # A launch gives a gradient to all its items or to none, so results must not tell them apart.
        plan.tail += spread

    # The steps that run as written.

    def _path(self, at: int, numbers: Any, spares: tuple[Store, ...]) -> Path:
        ending, recorder = self._endings[at], self._recorder
        tests = [
            Test(
                condition.formula if type(condition) is Varying else next(numbers),
                type(condition) is not Varying,
                truth,
                position,
            )
            for condition, truth, position in ending.decisions
        ]
        flow: dict[Hashable, frozenset[Hashable]] = {
            carry.proxy.slot: self._sharing.aliases(carry.nexts[at]) for carry in self._nexts if carry.nexts
        }
        flow |= {
            (address,): self._sharing.aliases(template) for address, (_, template) in self._unread(ending)
        }
        items = [
            x for table, each in ending.items.items() if isinstance(table, ListTable) for x in each.values()
        ]
        flow["items"] = frozenset().union(*map(self._sharing.aliases, items))
        if len(self._endings) == 1:
            return Path(tuple(tests), flow, spares, (), (*self._nexts.values(), *self._outputs))
        own = {recorder.slot_of(x.tensor): x.sides[at] for x in self._settling.outputs() if x.sides}
        slots = [recorder.slot_of(carry.nexts[at] if carry.nexts else carry.proxy) for carry in self._nexts]
        slots += [recorder.slot_of(own[slot]) if slot in own else slot for slot in self._outputs]
        return Path(tuple(tests), flow, spares, leaves_behind(recorder.tape, slots), tuple(slots))

    def _note_ends(self, plan: Plan, autograd: AutogradState) -> None:
        recorder, settling = self._recorder, self._settling
        hidden = {x.proxy.slot for x in self._nexts if x not in settling.in_state}
        plan.visible = frozenset([name for path in plan.paths for name in path.flow if name not in hidden])
        for each in (*recorder.in_place.values(), *[t.ring for t in self._tables.lists.values() if t.ring]):
            for path in plan.paths:
                path.flow[each.proxy.slot] = frozenset()  # type: ignore[index]
        # The gradient at a tensor holds a share from each step since its last change, so those must be real.
        for at, changes in enumerate(self._sharing.changing_paths(autograd) if len(plan.paths) > 1 else ()):
            plan.visible |= {name := ("version", at)}
            for path in itertools.compress(plan.paths, changes):
                path.flow[name] = frozenset()  # type: ignore[index]
        # The first items of a list may be what the loop began with, and others may hold those too.
        left = frozenset().union(*[path.flow["items"] for path in plan.paths])
        while left and plan.lead <= len(self._nexts):
            left = frozenset().union(*[path.flow[name] for path in plan.paths for name in left])
            plan.lead += 1
        if left and len(plan.paths) == 1:
            raise Unfusable("passes the same tensors round, and never replaces them", KEEP_A_CLONE)
        depth, plan.lead = plan.lead, max(plan.lead, bool(settling.used_up or settling.spent))
        plan.lead = max(plan.lead, self._sharing.kept_containers())
        changed = {id(table.owner) for table in settling.written}
        if recorder.has_gradients and changed & recorder.unbound:
            plan.lead = max(plan.lead, 1)  # Autograd may forbid a change to what `unbind` gave.
        if len(plan.paths) > 1 and recorder.has_gradients:
            plan.tail = max(
                plan.tail, 2
            )  # A state that a path resets is then a real tensor in the last step.
        calls = [entry.call for entry in recorder.tape if isinstance(entry, Entry)]
        if any(
            each.is_detached and each.effect is Effect.LOOSE_VIEW for x in calls for each in x.instructions
        ):
            # A view that is taken with gradients off says that it needs one, and so does what is made of it.
            plan.tail = max(plan.tail, len(settling.in_state) + 1)
        if (recorder.in_place or settling.used_up) and recorder.has_gradients:
            plan.tail = max(plan.tail, 2)  # If a change spoils what the step before saved, autograd raises.
        # Autograd links a slice to all that its tensor was ever given, so a join must keep a real item.
        fills = recorder.has_gradients and any(isinstance(table, TensorTable) for table in settling.written)
        for table in settling.written:
            if isinstance(table, ListTable) and table.key in self._joins:
                joins = self._joins[table.key][0]
                ends = (joins.back, joins.front) if table.is_backwards else (joins.front, joins.back)
                first, last = ends if table.added else (max(ends), max(ends))
                plan.lead, plan.tail = max(plan.lead, first + depth), max(plan.tail, last + fills)


def _batch_of(shapes: Sequence[torch.Size]) -> int | None:
    """A guess, which decides only the speed: the size that most axes at the front have."""
    sizes = [shape[0] for shape in shapes if shape]
    return max(sizes, key=lambda size: sum([size in shape for shape in shapes]), default=None)
