"""Stands in the head of a `for`. It gives the loop the items whose steps it must run itself."""

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, GeneratorType
from typing import Any

import torch

from anyorder._bridge import explain
from anyorder._bridge.choice import report_plain_loop
from anyorder._loops.iterables import Items, as_written, begun, items_in
from anyorder._loops.numbers import NUMBERS
from anyorder._loops.places import Variable
from anyorder._loops.resting import note_loop
from anyorder._loops.rewriting import Site
from anyorder._loops.trial import launch_steps
from anyorder._loops.values import is_plain_tuple
from anyorder._loops.verdicts import EndsShort, MayRaise, NotOverTime, Unsteady, remedy_for
from anyorder._loops.watching import FEW_STEPS, is_unrolled
from anyorder._lowering.refusal import Unfusable
from anyorder._tracing.purity.errors import with_article

# The steps that may run as written before the loop is steady.
_MOST_FIRST_STEPS = 4
_LAYERS = (torch.nn.ModuleList, torch.nn.Sequential, torch.nn.ParameterList)
_LAZY = {GeneratorType, map, filter, zip, enumerate, reversed, deque, type(reversed(deque()))}
_NOT_OVER_TIME = "it is not over time"


class _Thread(threading.local):
    outer_steps: int | None = None  # Of the loop over time whose step is running as written.


_thread = _Thread()


@contextlib.contextmanager
def _within(steps: int | None) -> Iterator[None]:
    outer, _thread.outer_steps = _thread.outer_steps, steps
    try:
        yield
    finally:
        _thread.outer_steps = outer


def afresh() -> contextlib.AbstractContextManager[None]:
    """What a call fuses must not depend on its caller: a checkpoint's second run has none."""
    return _within(None)


def drive(site: Site, iterable: Any, scope: FunctionType) -> Any:
    items = items_in(iterable)
    items = begun(iterable) if items is None else items
    if items is None:
        if type(iterable) in _LAZY or type(iterable).__module__.partition(".")[0] in ("itertools", "tqdm"):
            return _unforeseen(site, iterable)
        if isinstance(iterable, _LAYERS):
            _note(site, _NOT_OVER_TIME)
        elif _is_users(site):
            _note(site, _runs_over(iterable))
    elif len(items) < 2:
        _note(site, "it has fewer than two steps")
    elif _thread.outer_steps is not None and is_unrolled(len(items), _thread.outer_steps):
        pass  # It belongs to that step.
    elif (
        site.usage.picks_layers
        or not _may_be_a_step(items.at(0))
        or not _seems_over_time(site, items, _MOST_FIRST_STEPS)
    ):
        _note(site, _NOT_OVER_TIME)
    else:
        note_loop()
        return _steps(site, items, scope)
    return as_written(iterable)


def pass_over(site: Site, reason: str, remedy: str, scope: FunctionType) -> None:
    """For a kind of loop that is never fused. `scope` holds what it selects from."""
    if any(isinstance(Variable(cell, "").get(), torch.Tensor) for cell in scope.__closure__ or ()):
        _note(site, f"it {reason}")
        report_plain_loop(f"the loop {Unfusable(reason, remedy, site.place)}")


def _is_users(site: Site) -> bool:
    """A library has many loops over its options, which are not worth listing."""
    return "site-packages" not in site.place.file


def _runs_over(iterable: Any) -> str:
    return f"it runs over {with_article(iterable)}, whose items are not known beforehand"


def _unforeseen(site: Site, iterator: Iterable[Any]) -> Iterator[Any]:
    for count, item in enumerate(iterator):
        if not count and _is_users(site):
            _note(site, _runs_over(iterator) if _may_be_a_step(item) else _NOT_OVER_TIME)
        if count == _MOST_FIRST_STEPS and _may_be_a_step(item) and _has_steps(site, item):
            _note(site, _runs_over(iterator))
            remedy = "run over a range, a tensor or a list"
            report_plain_loop(str(Unfusable(_runs_over(iterator), remedy, site.place)))
        yield item


def _may_be_a_step(item: Any) -> bool:
    if is_plain_tuple(item):
        return all(map(_may_be_a_step, item))
    return item is None or type(item) in NUMBERS or type(item) is torch.Tensor


def _holds_tensor(item: Any) -> bool:
    return any(map(_holds_tensor, item)) if is_plain_tuple(item) else type(item) is torch.Tensor


def _has_steps(site: Site, item: Any) -> bool:
    return site.usage.selects_steps or _holds_tensor(item)


def _steps(site: Site, items: Items, scope: FunctionType) -> Iterator[Any]:
    usage, done, is_retried = site.usage, 0, False
    # What the last step makes may be views of each other, which a later change in place would show.
    last_as_written = bool(usage.changed_later & (usage.assigned | usage.appended))
    while True:
        stop = min(len(items) - last_as_written, len(items.regular()))
        refusal = _attempt(site, scope, items, range(done, stop))
        if refusal is None:
            _note(site, None)
            with _within(stop):
                yield from items.take(stop)
            return
        if isinstance(refusal, EndsShort) and not last_as_written:
            last_as_written = True
            continue
        settles = refusal.settles if isinstance(refusal, Unsteady) else 0
        if not isinstance(refusal, (Unsteady, NotOverTime, MayRaise)) and not is_retried:
            settles, is_retried = 1, True  # The first step may only fill a cache, or make a state.
        if not settles or done + settles > _MOST_FIRST_STEPS:
            break
        with _within(stop):
            for _ in range(settles):
                if done < len(items):
                    yield from items.take(done, done + 1)
                    done += 1
    most = FEW_STEPS if items.is_listed else _MOST_FIRST_STEPS
    if isinstance(refusal, NotOverTime) or not _seems_over_time(site, items, most):
        _note(site, f"the step {refusal.reason}")
        yield from items.after(done)
        return
    refusal.place, refusal.remedy = refusal.place or site.place, remedy_for(refusal)
    reason = f"the step {refusal}"
    _note(site, reason)
    reason += "" if refusal.place == site.place else f", in the loop at {site.place}"
    reason = site.warnings.setdefault(refusal.place, reason)
    if not isinstance(refusal, MayRaise):
        report_plain_loop(reason)
    with _within(FEW_STEPS):
        yield from items.after(done)
    if isinstance(refusal, MayRaise):
        report_plain_loop(reason)


def _seems_over_time(site: Site, items: Items, most: int) -> bool:
    """Up to `most` numbers that select no step are sizes, axes or levels. So are any number of epochs."""
    return bool(items) and ((len(items) > most and not site.usage.trains) or _has_steps(site, items.at(0)))


def _attempt(site: Site, scope: FunctionType, items: Items, positions: range) -> Unfusable | None:
    if len(positions) < 2:
        return NotOverTime("is left to run fewer than two times")
    if not positions.start and _starts_as_none(site, scope):  # This saves a recording.
        return Unsteady("starts with a state of None")
    if site.usage.is_probed and torch.is_grad_enabled():
        remedy = "differentiate with respect to the loop's inputs or its first state"
        return Unfusable("makes a tensor with respect to which a gradient is then taken", remedy)
    try:
        launch_steps(site, scope, items, positions)
    except Unfusable as refusal:
        refusal.__context__ = None
        return refusal.with_traceback(None)
    return None


def _starts_as_none(site: Site, scope: FunctionType) -> bool:
    states = site.usage.assigned - site.usage.set_first
    cells = zip(scope.__code__.co_freevars, scope.__closure__ or (), strict=True)
    return any(name in states and Variable(cell, name).get() is None for name, cell in cells)


def _note(site: Site, reason: str | None) -> None:
    if explain.recorders.get():
        explain.record_loop(
            explain.Loop(*site.place, site.function, _module_running(sys._getframe()), reason)
        )


def _module_running(frame: FrameType | None) -> str | None:
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, torch.nn.Module):
                return type(owner).__name__
        frame = frame.f_back
    return None
