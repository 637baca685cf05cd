"""Records a loop's step until all that it changes is known, and makes a plan of that."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder._bridge.faults import fault_in_words
from anyorder._loops.deferred import Deferred
from anyorder._loops.formulas import Origin
from anyorder._loops.indexing import Indexing
from anyorder._loops.iterables import Items
from anyorder._loops.joins import Joins
from anyorder._loops.lessons import Lessons
from anyorder._loops.numbers import new_number
from anyorder._loops.paths import Ending, Paths
from anyorder._loops.places import CONTENTS, contents_of
from anyorder._loops.plan import Plan
from anyorder._loops.recording import LoopRecorder
from anyorder._loops.rewriting import Site, Whole
from anyorder._loops.routing import Routing
from anyorder._loops.settling import Settling
from anyorder._loops.state import State
from anyorder._loops.stretches import Choices
from anyorder._loops.tables import Tables
from anyorder._loops.verdicts import Learnt, Leaves, MayRaise, NotOverTime, Refusal
from anyorder._loops.watching import LoopWatcher
from anyorder._lowering.program import Obstacles, obstacles_in
from anyorder._lowering.refusal import KeepsChanging, Unfusable
from anyorder._lowering.terms import Obstacle
from anyorder._tracing.host import Host
from anyorder._tracing.log import Replay
from anyorder._tracing.purity import place_of

# Each container or tensor that is changed in place can cost one.
_MOST_RECORDINGS = 32


class Request(NamedTuple):
    """What a plan is made for. `sources` are those of the items, and `lists` tells how some are used."""

    site: Site
    twin: FunctionType
    items: Items
    sources: tuple[Any, ...]
    positions: range
    lists: dict[str, Whole]
    paths: tuple[Choices, ...]


class Planned(NamedTuple):
    outcome: Plan | Refusal
    values: list[Any]
    replay: Replay | None


def plan_for(request: Request, is_logged: bool) -> Planned:
    twin, usage, lessons = request.twin, request.site.usage, Lessons()
    lessons.changing = request.site.changing
    variables = dict(zip(twin.__code__.co_freevars, twin.__closure__ or (), strict=True))
    for name, cell in variables.items():  # What the loop's text suggests, which saves recordings.
        value = contents_of(cell)
        if name in usage.assigned:
            lessons.places.add((id(cell), None))
        is_filled = name in usage.augmented or (name in usage.appended and name not in usage.assigned)
        if type(value) is Deferred or (type(value) is list and is_filled):
            lessons.tables[id(value)] = value
        if type(value) is Tensor and name in usage.augmented and not (value.requires_grad and value.is_leaf):
            lessons.changed[id(value)] = value
    device = _device_of([*request.sources, *map(contents_of, variables.values())])
    for _ in range(_MOST_RECORDINGS):
        trial = _Trial(request, lessons, variables, device, is_logged)
        try:
            return trial.planned()
        except (Unfusable, Obstacles) as refusal:
            if not (isinstance(refusal, Learnt) or trial.state.has_learnt):
                return trial.refused(refusal)
            for address in trial.state.unlearnt:
                lessons.changed.pop(address, None)
                lessons.copied.pop(address, None)
        except Exception as error:
            return Planned(Refusal.of([Unfusable(fault_in_words(error))]), [], None)
        finally:
            trial.close()
    return Planned(Refusal.of([Learnt()]), [], None)


def _device_of(values: Sequence[Any]) -> torch.device:
    """A guess, which the recorder checks. A scalar on the CPU tells nothing, since any device takes one."""
    members = [x for each in values if type(each) in (list, tuple) for x in each[:1]]
    members += [x for each in values if type(each) is dict for x in itertools.islice(each.values(), 8)]
    tensors = [x for x in (*values, *members) if isinstance(x, Tensor) and (x.ndim or not x.is_cpu)]
    for value in values:
        if not tensors and isinstance(value, torch.nn.Module):
            tensors += itertools.islice(itertools.chain(value.parameters(), value.buffers()), 1)
    return next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))


class _Trial:
    def __init__(
        self,
        request: Request,
        lessons: Lessons,
        variables: dict[str, CellType],
        device: torch.device,
        is_logged: bool,
    ) -> None:
        self._request, self._variables = request, variables
        self._recorder = recorder = LoopRecorder(device, min(len(request.items), 1 << 20), lessons)
        self._host = host = Host(recorder, LoopWatcher)
        watcher = host.watcher
        assert isinstance(watcher, LoopWatcher)
        self._watcher, self._tables = watcher, Tables(recorder)
        watcher.recorder, watcher.tables, watcher.indexing = (
            recorder,
            self._tables,
            Indexing(recorder, self._tables),
        )
        names = {id(cell): name for name, cell in variables.items()}
        watcher.stores = self.state = State(watcher, recorder, self._tables, request.site.usage, names)
        recorder.on_write = self._tables.on_write
        recorder.may_decide = lambda: host.watcher is watcher and not host.autograd.transforms
        if not is_logged:
            host.log.spoil("is not cached")
        for root in (request.twin, *request.sources):
            host.log.root(root)

    def close(self) -> None:
        """Breaks the cycles, so that tensors are freed as soon as the user drops them."""
        self._host.close()
        for part in (self.state, self._tables, *self._tables.all()):
            vars(part).clear()
        self._watcher.__dict__ = {"frame": None}  # A generator of the step's asks for it as it is dropped.

    def planned(self) -> Planned:
        request, recorder, host = self._request, self._recorder, self._host
        with host.recording():
            paths = Paths(recorder, [self._path(choices) for choices in request.paths])
            settling = Settling(recorder, self.state, self._tables, paths, self._watcher.owns)
            settling.settle_state()
            if self.state.has_learnt:
                raise Learnt
            routing = Routing(recorder, self.state, self._tables, paths, settling, self._joins())
            routing.record(request.positions)
        plan = routing.plan(host.autograd, request.site.place, request.positions)
        values = [*recorder.held, host.autograd]
        registers = [*map(host.log.register_of, recorder.held), host.autograd.register_in(host.log)]
        return Planned(plan, values, host.log.replay(registers))

    def _path(self, choices: Choices) -> Ending:
        recorder, state, tables, request = self._recorder, self.state, self._tables, self._request
        start = len(recorder.tape)
        state.begin_path()
        recorder.begin_path(choices)
        for table in tables.all():
            table.begin_path()
        self._watcher.sources = iter(request.sources)
        item = request.items.each(
            self._watcher, new_number(recorder, Origin.POSITION, (), request.positions[0])
        )
        if self._watcher.call(request.twin, (item,)) is not True:
            raise Leaves("ends the loop at once")
        done: dict[int, Any] = {}
        lists = tables.lists.values()
        return Ending(
            start,
            recorder.decisions,
            {
                key: (place, state.template_of(value, done, int(place.kind is not CONTENTS)))
                for key, (place, value) in state.stores.items()
            },
            state.early,
            {key: recorder.stands_for(recorder.start_of(each)) for key, each in recorder.in_place.items()},
            {
                table: {at: state.template_of(x, done, 1) for at, x in table.items.items()}
                for table in tables.all()
            },
            {table: table.added for table in lists},
            {table: table.stack for table in lists if table.stack is not None},
            recorder.draws,
        )

    def _joins(self) -> dict[Hashable, tuple[Joins, CellType]]:
        """By the key of each table that is used only whole."""
        found: dict[Hashable, tuple[Joins, CellType]] = {}
        for name, (joins, depth, is_unshared) in self._request.lists.items():
            cell = self._variables[name]
            value = contents_of(cell)
            lists = [value] if not depth else value.values() if isinstance(value, dict) else value
            found |= dict.fromkeys(
                [*map(id, lists if is_unshared else ()), *[(id(cell), None)] * (not depth)], (joins, cell)
            )
        tables = self._tables.lists
        return {
            key: each
            for key, each in found.items()
            if key in tables and each[0].watched_lines <= tables[key].lines
        }

    def refused(self, error: Unfusable | Obstacles) -> Planned:
        recorder = self._recorder
        if isinstance(error, Obstacles):
            found = list(error.found)
        elif not recorder.tape and not any(
            isinstance(contents_of(x), (Tensor, torch.nn.Module)) for x in self._variables.values()
        ):
            found = [NotOverTime("uses no tensor")]
        elif error.__cause__ is not None:
            found = [MayRaise(error.reason, error.remedy, error.place)]
        else:
            found = (
                [error] if isinstance(error, NotOverTime) else [*obstacles_in(tuple(recorder.tape)), error]
            )
        places = [
            place_of(recorder.positions.get(x.entry)) if isinstance(x, Obstacle) else x.place for x in found
        ]
        refusal = Refusal.of(found, places, is_on_one_path=bool(recorder.decisions))
        return Planned(refusal, [], self._host.log.replay(()) if refusal.kind is not KeepsChanging else None)
