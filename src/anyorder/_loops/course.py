"""One call of a loop: which of its steps are launched, and which run as written."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Sequence
from types import FunctionType, NoneType
from typing import Any, NamedTuple

import torch

from anyorder._bridge import explain
from anyorder._bridge.checkpointing import outside_checkpoint
from anyorder._bridge.choice import forced_backend
from anyorder._bridge.faults import Fault, fault_in_words
from anyorder._loops.aliases import overlap
from anyorder._loops.formulas import NUMBERS
from anyorder._loops.iterables import Items
from anyorder._loops.linking import launch_linked
from anyorder._loops.operands import Call
from anyorder._loops.places import contents_of
from anyorder._loops.plan import Plan, carry_out, launch
from anyorder._loops.planning import Request, plan_for
from anyorder._loops.rewriting import Site
from anyorder._loops.stretches import Choices, Stretch, launchable, stretch_of
from anyorder._loops.verdicts import Leaves, MayRaise, Refusal, TooSmall, Unsteady, is_looked_at
from anyorder._lowering.program import CheckFailed
from anyorder._lowering.refusal import Unfusable
from anyorder._tracing.cache import Cache, require_same
from anyorder._tracing.purity.classes import MISSING

# A branch that changes within this many steps is better merged into the kernel than left at.
_SHORT = 32
_MOST_PATHS, _MOST_VARIANTS, _MOST_EXPECTED = 8, 4, 64
_GLANCE = 128  # If some steps must first run as written, so many more show whether a launch will follow.
# What a launch and a look ahead cost, in small calls of PyTorch.
_LAUNCH_CALLS, _PROBE_CALLS = 60, 50

# A key has the number of steps.
_plans: Cache[Plan] = Cache(most_keys=256)
_refusals: Cache[Refusal] = Cache(most_keys=256)


class Leg(NamedTuple):
    """So many steps were launched, on these paths, and so many that follow are to run as written.

    `refusal` tells why none was launched, unless that only prepares a launch. `paths` are as the plan was
    asked for, and may be only the starts of its `whole_paths`.
    """

    launched: int
    as_written: int
    refusal: Refusal | None = None
    paths: tuple[Choices, ...] = ()
    whole_paths: tuple[Choices, ...] = ()


_STARTING = Leg(0, 1, Refusal.of([Unsteady("starts with a state that is not yet a tensor")]))
_RING_NOT_FILLED = Refusal.of(
    [
        Unfusable(
            "leaves places unwritten in a list of tensors that need a gradient", "keep them in one tensor"
        )
    ]
)


class _Found(NamedTuple):
    plan: Plan
    stretch: Stretch


class Course:
    def __init__(self, site: Site, scope: FunctionType, items: Items) -> None:
        self._site, self._items = site, items
        self.variables = dict(zip(scope.__code__.co_freevars, scope.__closure__ or (), strict=True))
        code = site.twin(scope.__code__.co_freevars)
        cells = tuple([self.variables[name] for name in code.co_freevars])
        self._twin = FunctionType(code, scope.__globals__, closure=cells)
        self._paths: tuple[Choices, ...] = ((),)
        self._requested: tuple[Choices, ...] = ((),)  # What the plan that was last found was asked for by.
        self._led = 0  # How many steps have just run as written, on the paths of the plan.
        self._used_up: list[torch.Tensor] | None = None  # What those steps began with, and may change.
        self._opening: set[tuple[str, type]] = set()  # The class in each variable before the first step.
        self._unshared: set[int] = set()
        self._blocked: Refusal | None = None  # Why the last search could not add a path.
        self._is_eager = forced_backend() is not None  # Then no loop is too small.

    def leg(self, done: int, like: Leg | None = None) -> Leg:
        """Launches what it can from this step on. `like` is what a checkpoint's first run did here."""
        self._must_record = self._is_eager or like is not None
        try:
            return self._leg(done, like)
        except Unfusable as refusal:
            return Leg(0, 1, Refusal.of([refusal]))

    def _leg(self, done: int, like: Leg | None) -> Leg:
        led, self._led = self._led, 0
        self._led_so_far = led if like is None else math.inf
        if done == 1 and self._opening:  # What the first step made tensors of is taken to be no state yet.
            self._site.placeholders |= {
                (name, cls)
                for name, cls in self._opening
                if cls in NUMBERS and type(self._contents(name)) is torch.Tensor
            }
        if not done and like is None:
            self._opening = {(name, type(self._contents(name))) for name in self._site.usage.carried}
            if any(cls is NoneType for _, cls in self._opening) or self._opening & self._site.placeholders:
                self._opening = set()
                return _STARTING
        items, positions = self._items.left(done)
        sources: list[Any] = []
        lists = self._site.whole_lists(self.variables, self._twin.__globals__, self._unshared)
        key = items.sources(sources), len(self._items), *[(name, *each[1:]) for name, each in lists.items()]
        request = Request(self._site, self._twin, items, tuple(sources), positions, lists, self._paths)
        with outside_checkpoint():
            found = self._find_again(request, key, like) if like else self._search(request, key)
        if isinstance(found, Refusal):
            return Leg(0, 1, found)
        plan, stretch = found
        alike, count = len(stretch.taken), launchable(plan, stretch.taken)
        beyond = alike + (stretch.why is not None)
        lead = 0 if like is not None and like.launched <= count else self._lead(plan, stretch, led)
        if like is not None and like.launched <= count:
            count = like.launched
        elif not self._gains(plan, count - lead):
            is_cut = stretch.why is not None and alike < _SHORT
            refusal = self._blocked or Refusal.of([stretch.why.refusal() if is_cut else TooSmall()])  # type: ignore[union-attr]
            return Leg(0, max(beyond, 1), refusal)
        elif lead:
            self._led = led + lead
            return Leg(0, lead)
        elif not _fills_rings(plan, stretch.call, count):
            return Leg(0, max(beyond, 1), _RING_NOT_FILLED)
        if len(self._site.expected) > _MOST_EXPECTED:
            self._site.expected = {}
        self._site.expected |= {(self._requested, positions.start): count, (self._requested, None): count}
        self._site.account.note_launched(count * plan.calls)
        taken = stretch.taken[:count]
        carry_out(plan, stretch.call, self._results(plan, stretch, taken), taken)
        if len(plan.paths) > 1 and alike - count > _SHORT:  # A rare path came early, and others may now do.
            self._paths = ((),)
            return Leg(count, plan.tail, None, self._requested, _paths_of(plan))
        self._led = 0 if beyond > alike else alike - count
        return Leg(count, beyond - count, None, self._requested, _paths_of(plan))

    def _lead(self, plan: Plan, stretch: Stretch, led: int) -> int:
        """How many more steps must run as written before a launch."""
        lead = max(plan.lead - led, 0)
        if not plan.used_up:
            self._used_up = None
            return lead
        starts = [stretch.call.values[at] for at, _ in plan.used_up]
        if led and self._used_up is not None and not overlap(starts, self._used_up):
            return lead
        self._used_up, steps = starts, range(len(stretch.taken))
        firsts = [next((t for t in steps if stretch.taken[t] in x), steps.stop) for _, x in plan.used_up]
        return max(lead, max(firsts) + 1)

    def _contents(self, name: str) -> Any:
        return contents_of(self.variables[name]) if name in self.variables else MISSING

    def _gains(self, plan: Plan, count: int) -> bool:
        cost = _LAUNCH_CALLS + _PROBE_CALLS * (plan.guards is not None)
        return count > 0 and (self._is_eager or (count > 3 and count * plan.calls >= cost))

    def _search(self, request: Request, key: Hashable) -> _Found | Refusal:
        """Starts from the path that the next step takes, and adds those that cut a stretch short."""
        self._blocked = None
        found = self._find(request, key)
        if isinstance(found, Refusal) and request.paths != ((),):
            self._paths = ((),)
            return self._search(request._replace(paths=self._paths), key)
        for _ in range(2 * _MOST_PATHS):
            if isinstance(found, Refusal) or found.stretch.turn is None or not self._flips(found):
                break
            known = _paths_of(found.plan)
            is_wrong = not found.stretch.taken and len(known) == 1
            paths = tuple(sorted([*known[is_wrong:], found.stretch.turn]))
            if len(paths) > _MOST_PATHS:
                break
            requested, wider = self._requested, self._find(request._replace(paths=paths), key)
            if isinstance(wider, Refusal) or len(wider.stretch.taken) < len(found.stretch.taken):
                self._requested = requested
                if isinstance(wider, Refusal) and is_wrong:
                    return wider._replace(is_on_one_path=True)
                self._blocked = wider if isinstance(wider, Refusal) and wider.kind is not Leaves else None
                break
            found, self._paths = wider, paths if len(paths) > 1 else ((),)
        return found

    def _find_again(self, request: Request, key: Hashable, like: Leg) -> _Found | Refusal:
        """Since the first run, a plan that goes on otherwise may have been kept for the same starts."""
        found = self._find(request._replace(paths=like.paths), key)
        if isinstance(found, Refusal) or _paths_of(found.plan) != like.whole_paths:
            return self._find(request._replace(paths=like.whole_paths), key)
        return found

    def _flips(self, found: _Found) -> bool:
        """Whether the branch that ends the stretch is better merged. One that seldom changes is not."""
        stretch = found.stretch
        return len(stretch.taken) < _SHORT and (
            not stretch.taken or stretch.turns is None or stretch.turns > 2
        )

    def _find(self, request: Request, key: Hashable) -> _Found | Refusal:
        """Steps whose fixed numbers differ from those of a plan get a plan of their own."""
        self._requested, key = request.paths, (key, request.paths)
        for variant in range(_MOST_VARIANTS):
            plan, values, is_new = self._recall(request, (key, variant))
            if isinstance(plan, Refusal):
                return plan
            if plan.waste is not None and not self._must_record:
                return Refusal.of([plan.waste.refusal()], is_on_one_path=bool(plan.paths[0].tests))
            known, positions = self._site.expected, request.positions
            expected = known.get((request.paths, positions.start)) or known.get((request.paths, None), 0)
            if plan.guards is not None and plan.lead > self._led_so_far:
                positions = positions[: plan.lead + _GLANCE]
            stretch = stretch_of(plan, values, positions, expected)
            if stretch.taken or stretch.turn is not None or is_new:
                break
        assert isinstance(plan, Plan)
        return _Found(plan, stretch)

    def _recall(self, request: Request, key: Hashable) -> tuple[Plan | Refusal, list[Any], bool]:
        """Records only if no earlier recording read what this one would. Also tells whether it recorded."""
        code, roots = self._twin.__code__, (self._twin, *request.sources)
        if hit := _plans.find(code, key, *roots):
            if Cache.checks_hits:
                self._check_hit(request, *hit)
            return *hit, False
        place = key, min(request.positions.start, _SHORT), self._is_eager
        if refused := _refusals.find(code, place, *roots):
            return refused[0], [], False
        if not (self._site.account.pays_for_recording() or self._must_record or explain.recorders.get()):
            return Refusal.of([TooSmall()]), [], False
        self._site.note_numbers(self.variables)
        outcome, values, replay = plan_for(request, _plans.wants(code, key))
        if isinstance(outcome, Plan):
            _plans.add(code, key, replay, outcome)
        else:
            _refusals.add(code, place, replay, outcome)
        return outcome, values, True

    def _check_hit(self, request: Request, plan: Plan, values: list[Any]) -> None:
        """For tests. A plan that serves no step may have been made for other numbers."""
        if stretch_of(plan, values, request.positions, 0).taken:
            fresh, found, _ = plan_for(request._replace(paths=_paths_of(plan)), False)
            if isinstance(fresh, Plan) and fresh.direction == plan.direction and len(found) == len(values):
                tensors = [[x for x in each if isinstance(x, torch.Tensor)] for each in (values, found)]
                require_same([plan.program.scan, *tensors[0]], [fresh.program.scan, *tensors[1]])

    def _results(self, plan: Plan, stretch: Stretch, taken: Sequence[int]) -> list[torch.Tensor]:
        call = stretch.call
        if stretch.probe is not None and stretch.probe.steps == len(taken) and not _has_gradients(plan, call):
            stretch.probe.advance_generators()
            return stretch.probe.results
        is_merged = len(plan.paths) > 1 and _has_gradients(plan, call)
        with contextlib.ExitStack() as undoing:
            if plan.program.draws:
                undoing.callback(plan.generators(call))
            try:
                following = stretch.taken[len(taken) : -1]
                results = (
                    launch_linked(plan, call, taken, following)
                    if is_merged
                    else launch(plan, call, len(taken), {})
                )
            except CheckFailed as failure:
                raise MayRaise(f"finds that {failure}", failure.remedy) from None
            except Fault as fault:
                raise Unfusable(fault_in_words(fault)) from None
            if any(results[at].requires_grad for at in plan.open_outputs):
                raise is_looked_at()
            undoing.pop_all()
        return results


def _paths_of(plan: Plan) -> tuple[Choices, ...]:
    return tuple([tuple([test.truth for test in path.tests]) for path in plan.paths])


def _fills_rings(plan: Plan, call: Call, count: int) -> bool:
    """Early enough for a gradient's sources to reach every carry."""
    steps = max(count - plan.carries, 0)
    return all(
        len(set().union(*[call.columns[at][:steps] for at in formulas])) == size
        for size, formulas in plan.rings_to_fill
    )


def _has_gradients(plan: Plan, call: Call) -> bool:
    if call.values[-1].before_launch:
        return True
    may_hold_tensors = bool(plan.forms or plan.changes)
    return torch.is_grad_enabled() and (
        may_hold_tensors or any(getattr(x, "requires_grad", 0) for x in call.values)
    )
