"""Records a loop's step until all that it changes is known, and then launches the steps that are left."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from anyorder._bridge.faults import Fault, fault_in_words
from anyorder._loops.aliases import (
    check_are_apart,
    check_are_used_up,
    check_is_worth_it,
    check_memory,
    check_views,
)
from anyorder._loops.deferred import Column, Deferred, made
from anyorder._loops.growing import Growing
from anyorder._loops.iterables import Items
from anyorder._loops.numbers import Varying
from anyorder._loops.places import Location, Variable
from anyorder._loops.recording import LoopRecorder
from anyorder._loops.rewriting import Site
from anyorder._loops.state import Lessons, State
from anyorder._loops.verdicts import Learnt, MayRaise, NotOverTime
from anyorder._loops.watching import LoopWatcher
from anyorder._lowering.program import CheckFailed, Looping, Obstacles, assemble
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.tape import Leaf, Trace
from anyorder._lowering.terms import Obstacle
from anyorder._tracing.host import Host
from anyorder._tracing.purity import place_of
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.errors import with_article
from anyorder._tracing.purity.inert import ATOMS
from anyorder._tracing.recording.proxy import Proxy

# Each tensor that is changed in place can cost one.
_MOST_RECORDINGS = 24
_HOLD_NO_TENSOR = (
    torch.nn.Module,
    type,
    ModuleType,
    FunctionType,
    torch.Generator,
    type(torch.relu),
    torch.Size,
)


def launch_steps(site: Site, scope: FunctionType, items: Items, positions: range) -> None:
    """Leaves all as the steps at these positions would, or raises Unfusable and changes nothing."""
    variables = dict(zip(scope.__code__.co_freevars, scope.__closure__ or (), strict=True))
    code = site.twin(scope.__code__.co_freevars)
    twin = FunctionType(
        code, scope.__globals__, closure=tuple([variables[name] for name in code.co_freevars])
    )
    unshared = _unshared_lists(site, variables)
    # A step that runs as written after these may take another branch, and read what they leave.
    dead = site.usage.dead if positions.stop == len(items) else site.usage.dead & site.usage.set_first
    is_exposed = any(
        isinstance(
            _contents(variables[name]),
            (list, tuple) if name in site.usage.assigned else (Tensor, list, tuple),
        )
        for name in site.usage.changed_later & variables.keys()
        if name not in site.usage.assigned or name in site.usage.augmented | site.usage.joined
    )
    lessons = Lessons()
    lessons.expect(variables, site.usage)
    tensors = [x for x in (*map(_contents, variables.values()), items.at(0)) if isinstance(x, Tensor)]
    device = _device_of(tensors, variables)
    for _ in range(_MOST_RECORDINGS):
        trial = _Trial(site, lessons, device, len(positions), unshared, is_exposed)
        try:
            trial.record(twin, items, positions)
            return trial.launch({id(variables[name]) for name in dead & variables.keys()})
        except Unfusable as refusal:
            if not (isinstance(refusal, Learnt) or trial.state.has_learnt):
                raise trial.explained(refusal, bool(tensors)) from None
        except Exception as error:
            if trial.has_launched:
                raise
            raise Unfusable(fault_in_words(error)) from None
        finally:
            trial.close()
    raise Learnt


def _contents(cell: CellType) -> Any:
    return Variable(cell, "").get()


def _unshared_lists(site: Site, variables: dict[str, CellType]) -> dict[int, Variable]:
    """By their address, the lists to which only a variable that may be deferred refers."""
    found, lone = {}, CellType([])
    for name in site.deferrable.keys() & variables.keys():
        cell = variables[name]
        if type(_contents(cell)) is Deferred:
            cell.cell_contents = made(cell.cell_contents)
        if type(_contents(cell)) is list and sys.getrefcount(_contents(cell)) == sys.getrefcount(
            _contents(lone)
        ):
            found[id(cell.cell_contents)] = Variable(cell, name)
    return found


def _device_of(tensors: list[Tensor], variables: dict[str, CellType]) -> torch.device:
    """A guess, which the recorder checks."""
    for value in map(_contents, variables.values()):
        if type(value) in (list, tuple):
            tensors = [*tensors, *[item for item in value[:1] if isinstance(item, Tensor)]]
        elif not tensors and isinstance(value, torch.nn.Module):
            tensors = [*itertools.islice(value.parameters(), 1)]
    return next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))


class _Trial:
    """If it `is_exposed`, the code after the loop changes one of its inputs or outputs in place."""

    def __init__(
        self,
        site: Site,
        lessons: Lessons,
        device: torch.device,
        steps: int,
        unshared: dict[int, Variable],
        is_exposed: bool,
    ) -> None:
        self._site, self._lessons, self._unshared, self._is_exposed = site, lessons, unshared, is_exposed
        self.recorder = LoopRecorder(device, steps, lessons.changed, lessons.filled)
        self._host = Host(self.recorder, LoopWatcher)
        watcher = self._host.watcher
        assert isinstance(watcher, LoopWatcher)
        watcher.recorder, watcher.sources = self.recorder, []
        watcher.stores = self.state = State(watcher, lessons, site.usage)
        self._watcher, self.has_launched = watcher, False

    def close(self) -> None:
        """Breaks the cycles, so that tensors are freed as soon as the user drops them."""
        self._host.close()
        vars(self.state).clear()
        self._watcher.__dict__ = {"frame": None}  # A generator of the step's asks for it as it is dropped.

    def record(self, twin: FunctionType, items: Items, positions: range) -> None:
        try:
            with self._host.recording():
                self.state.install()
                goes_on = self._watcher.call(twin, (items.each(self._watcher, positions),))
        finally:
            self.state.restore()
        if goes_on is not True:
            raise NotOverTime("ends the loop at once")

    def explained(self, refusal: Unfusable, has_tensors: bool) -> Unfusable:
        if isinstance(refusal, Obstacle):
            refusal.place = place_of(self.recorder.positions.get(refusal.entry))
        if not has_tensors and not self.recorder.tape:
            return NotOverTime("uses no tensor")
        if refusal.__cause__ is not None:
            return MayRaise(refusal.reason, refusal.remedy, refusal.place)
        return refusal.with_traceback(None)

    def launch(self, dead: set[int]) -> None:
        """`dead` are the addresses of the variables that nothing reads afterwards."""
        recorder, state = self.recorder, self.state
        grown = state.settle()
        if state.has_learnt:
            raise Learnt
        rebound = {place.key for _, place in grown if place is not None}
        kept = {
            key: value
            for key, value in state.after.items()
            if key not in rebound and (key in state.entering or key not in dead)
        }
        added = [leaf for growing, _ in grown for item in growing.added for leaf in self._leaves(item)]
        outputs = [leaf for leaf in added if self._is_new_tensor(leaf)]
        finals = [leaf for value in kept.values() for leaf in self._leaves(value) if type(leaf) is Proxy]
        if self._is_exposed:
            check_are_apart(recorder, list(map(recorder.slot_of, outputs)), [proxy.slot for proxy in finals])
        results = self._run([*outputs, *[write.value for write in recorder.writes]], finals)

        def last(leaf: Any) -> Any:
            leaf = state.known_as(leaf)
            if type(leaf) is Varying:
                return leaf.at_each_step[-1]
            return results.finals[leaf.slot] if type(leaf) is Proxy else leaf

        for write in recorder.writes:
            write.carry_out(results.stacked[recorder.slot_of(write.value)], results.direction)
        for tensor, value in results.in_place:
            tensor.copy_(value)
        built: dict[int, Any] = {}
        for key, value in kept.items():
            if id(value) not in built:
                built[id(value)] = state.trees.replaced(value, last)
            state.before[key][0].set(built[id(value)])
        for growing, place in grown:
            self._extend(growing, place, results)

    def _leaves(self, value: Any) -> list[Any]:
        leaves = [self.state.known_as(leaf) for leaf in self.state.trees.leaves(value)]
        for leaf in leaves:
            cls = type(leaf)
            is_plain = cls in ATOMS or cls is Varying or issubclass(cls, Tensor) or leaf is MISSING
            is_old = id(leaf) in self._lessons.whole or any(
                leaf is old for _, old in self.state.before.values()
            )
            if not (
                is_plain or is_old or (issubclass(cls, _HOLD_NO_TENSOR) and not self._watcher.owns(leaf))
            ):
                raise Unfusable(f"keeps {with_article(leaf)} beyond its end", "keep only tensors and numbers")
        return leaves

    def _is_new_tensor(self, leaf: Any) -> bool:
        return type(leaf) is Proxy or (issubclass(type(leaf), Tensor) and self.recorder.is_made(leaf))

    def _run(self, outputs: Sequence[Tensor], finals: Sequence[Proxy]) -> _Results:
        recorder, leaving = self.recorder, self.state.leaving
        is_whole = all(
            argument.entry < len(recorder.tape) and isinstance(recorder.tape[argument.entry], Leaf)
            for argument in (*recorder.carries, *recorder.inputs)
        )
        if not is_whole:
            raise Unfusable("first reads its state inside an autograd.Function", "pass it as an argument")
        carry_of = {own.slot: carry.slot for _, carry, own in recorder.used_up}
        next_slots = {carry_of.get(slot, slot): recorder.slot_of(tensor) for slot, tensor in leaving.items()}
        output_slots = list(dict.fromkeys([*map(recorder.slot_of, outputs), *carry_of]))
        if not leaving and not recorder.in_place:
            check_is_worth_it(recorder, [*output_slots, *[proxy.slot for proxy in finals]])
        for proxy in finals:  # A value that is wanted only from the last step is one more carry.
            if proxy.slot not in next_slots.values():
                blank = torch.zeros(proxy.shape, dtype=proxy.dtype, device=recorder.device)
                next_slots[recorder.carry(blank).slot] = proxy.slot
        are_written = check_views(recorder, [*next_slots.values(), *output_slots])
        next_slots |= {carry.slot: own.slot for _, carry, own in recorder.in_place}
        if recorder.used_up:
            check_are_used_up(recorder, next_slots, output_slots)
        arguments = [*recorder.carries, *recorder.inputs]
        if any(0 in argument.proxy.shape for argument in arguments):
            raise NotOverTime("has empty tensors")
        check_memory(recorder)

        batch = _batch_of([x.proxy.shape for x in recorder.carries], [x.proxy.shape for x in recorder.inputs])
        tape, direction = list(recorder.tape), recorder.direction or 1
        for proxy, entry, _ in arguments:
            tape[entry] = tape[entry]._replace(
                axis=proxy.shape.index(batch) if batch in proxy.shape else None
            )  # type: ignore[call-arg]
        carried = tuple([next_slots[carry.proxy.slot] for carry in recorder.carries])
        try:
            program = assemble(
                Trace(tuple(tape), batch, carried, tuple(output_slots)),
                Looping(direction < 0),
                self._site.place,
            )
        except Obstacles as obstacles:
            raise _copy_of(obstacles.found[0]) from None
        if recorder.draws_since(0):  # Even an unused draw moves the generator on.
            raise Unfusable(
                "draws random numbers that depend on its state, or within a larger op",
                "transform noise from torch.rand, or call dropout by itself",
            )
        put_back, self.has_launched = recorder.noise.remembered(), True
        try:
            given = recorder.given | {argument.proxy.slot: argument.make(direction) for argument in arguments}
            if self._site.usage.changed_later - self._site.usage.assigned and recorder.has_gradients:
                # A launch saves its operands, even those that the loop's own ops would not.
                given = {slot: x.clone() if isinstance(x, Tensor) else x for slot, x in given.items()}
            tensors = program.run(given, recorder.steps, batch or 1, recorder.device)
        except (CheckFailed, Unfusable) as failure:
            put_back()
            raise MayRaise(
                f"finds that {failure}" if isinstance(failure, CheckFailed) else str(failure)
            ) from None
        except Fault as fault:
            put_back()
            raise Unfusable(fault_in_words(fault)) from None
        results = _Results(dict(zip(carried, tensors, strict=False)), direction)
        results.stacked = dict(zip(output_slots, tensors[len(carried) :], strict=True))
        results.in_place = [
            (tensor, results.finals[own.slot])
            for (tensor, _, own), is_written in zip(recorder.in_place, are_written, strict=True)
            if is_written
        ]
        first = 0 if direction > 0 else -1
        results.in_place += [
            (tensor, results.stacked[own.slot][first]) for tensor, _, own in recorder.used_up
        ]
        return results

    def _extend(self, growing: Growing, place: Location | None, results: _Results) -> None:
        recorder, steps, items = self.recorder, self.recorder.steps, growing.items

        @functools.cache
        def column(slot: int) -> Column:
            pinned = {0: recorder.starts[slot]} if slot in recorder.starts else {}
            pinned |= {steps - 1: results.finals[slot]} if slot in results.finals else {}
            return Column(results.stacked[slot], range(steps)[:: results.direction], pinned, self._site.place)

        def at_each_step(leaf: Any) -> Sequence[Any]:
            leaf = self.state.known_as(leaf)
            if not self._is_new_tensor(leaf):
                return leaf.at_each_step if type(leaf) is Varying else [leaf] * steps
            slot = recorder.slot_of(leaf)
            if slot not in results.tensors:
                results.tensors[slot] = column(slot).tensors()
            return results.tensors[slot]

        only: Any = self.state.known_as(growing.added[0]) if len(growing.added) == 1 else None
        variable = self._unshared.get(id(items))
        is_simple = place is None and growing.positions is None and type(only) is Proxy
        if variable and variable.get() is items and is_simple and only.slot not in results.given_away:
            results.given_away.add(only.slot)
            is_used_once = self._site.deferrable[variable.name]
            return variable.set(Deferred(items, column(only.slot), growing.at_front, is_used_once))
        columns = [self._built(item, at_each_step) for item in growing.added]
        new = [item for step in zip(*columns, strict=True) for item in step]
        if place is not None:
            place.set(type(items)(new[::-1]) + items if growing.at_front else items + type(items)(new))
        elif growing.positions is not None:
            for position, item in zip(growing.positions, new, strict=True):
                items[position] = item
        elif growing.at_front:
            items[:0] = new[::-1]
        else:
            items += new
        return None

    def _built(self, item: Any, at_each_step: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
        """The item that each step adds."""
        trees = self.state.trees
        leaves = trees.leaves(item)
        if len(leaves) == 1 and leaves[0] is item:
            return at_each_step(item)
        columns = {id(leaf): at_each_step(leaf) for leaf in leaves}
        steps = range(self.recorder.steps)
        return [trees.replaced(item, lambda leaf, t=t: columns[id(leaf)][t]) for t in steps]  # type: ignore[misc]


class _Results:
    """Of a launch, by the slot of each value in the step."""

    def __init__(self, finals: dict[int, Tensor], direction: int) -> None:
        self.finals, self.direction = finals, direction
        self.stacked: dict[int, Tensor] = {}
        self.tensors: dict[int, list[Tensor]] = {}
        self.in_place: list[tuple[Tensor, Tensor]] = []
        self.given_away: set[int] = set()


def _copy_of(refusal: Unfusable) -> Unfusable:
    """The refusal itself is cached, and raising it would keep this call's frames alive."""
    if isinstance(refusal, Obstacle):
        return Obstacle(refusal.entry, refusal.reason, refusal.remedy)
    return Unfusable(refusal.reason, refusal.remedy, refusal.place)


def _batch_of(carries: Sequence[torch.Size], inputs: Sequence[torch.Size]) -> int | None:
    """A guess, which decides only the speed: the size that most axes at the front have."""
    shapes = [shape for shape in (*inputs, *carries) if shape]
    sizes = [shape[0] for shape in shapes]
    return max(sizes, key=lambda size: sum([size in shape for shape in shapes]), default=None)
