"""Stands in the head of a loop. It gives the loop the items whose steps it must run itself."""

import itertools
import re
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, MappingView
from contextlib import AbstractContextManager, nullcontext
from types import FrameType, FunctionType, GeneratorType
from typing import Any

import torch

from anyorder._bridge import explain
from anyorder._bridge.checkpointing import as_first_run
from anyorder._bridge.choice import forced_backend, report_plain_loop
from anyorder._bridge.faults import UNKNOWN_TORCH
from anyorder._loops.course import Course, Leg
from anyorder._loops.formulas import NUMBERS
from anyorder._loops.iterables import Endless, Items, as_written, steps_of
from anyorder._loops.places import contents_of
from anyorder._loops.resting import note_loop
from anyorder._loops.rewriting import Site
from anyorder._loops.values import is_plain_tuple
from anyorder._loops.verdicts import Leaves, MayRaise, NotOverTime, Refusal, TooSmall, Unsteady
from anyorder._loops.watching import FEW_STEPS, is_unrolled
from anyorder._lowering.refusal import Unfusable
from anyorder._tracing.corrections import correcting, may_be_differentiated
from anyorder._tracing.purity.decoding import UNKNOWN_PYTHON
from anyorder._tracing.purity.errors import with_article

_MOST_FIRST_STEPS = 4  # So many attempts in a row may launch nothing, while the loop settles.
_FEWEST_STEPS = 6  # No shorter loop gains, whatever its step.
_LONGEST_REST = 1024
_MOST_COUNTED_STEPS = 500  # A loop that may stop early tells nothing of its length.
_LAYERS = (torch.nn.ModuleList, torch.nn.Sequential, torch.nn.ParameterList)
_NAMED: tuple[type, ...] = (dict, set, frozenset, str, MappingView)
_LAZY = {GeneratorType, map, filter, zip, enumerate, reversed, deque, type(reversed(deque()))}
_NOT_OVER_TIME = "it is not over time"
_TOO_SMALL = "it is too small to gain"


class _Thread(threading.local):
    outer_steps: int | None = None  # Of the loop over time whose step is running as written.


_thread = _Thread()


class _Within:
    def __init__(self, steps: int | None) -> None:
        self._steps = steps

    def __enter__(self) -> None:
        self._outer, _thread.outer_steps = _thread.outer_steps, self._steps

    def __exit__(self, *error: object) -> None:
        _thread.outer_steps = self._outer


def afresh() -> _Within:
    """What a call fuses must not depend on its caller: a checkpoint's second run has none."""
    return _Within(None)


def drive(site: Site, iterable: Any, scope: FunctionType) -> Any:
    """For a `while`, the iterable is None."""
    legs: list[Leg] = []
    first_run = as_first_run(legs) if torch.is_grad_enabled() else legs
    if first_run is legs and site.rest > 0 and _rests(site, iterable):
        written = itertools.repeat(()) if site.is_while else as_written(iterable)
        return written if site.warning is None else _refused_again(written)
    items = Endless() if site.is_while else steps_of(iterable)
    if items is None:
        if type(iterable) in _LAZY or type(iterable).__module__.partition(".")[0] in ("itertools", "tqdm"):
            return _unforeseen(site, iterable)
        if isinstance(iterable, _LAYERS) or (isinstance(iterable, _NAMED) and _is_users(site)):
            _note(site, _NOT_OVER_TIME)
        elif isinstance(iterable, _NAMED):
            pass
        elif _is_users(site) or site.usage.selects_steps:
            _note(site, _runs_over(iterable))
        return iterable
    steps = len(items)
    if first_run is not legs:
        return _steps_again(site, items, scope, first_run) if first_run else items.after(0)
    if _thread.outer_steps is not None and is_unrolled(
        FEW_STEPS + 1 if site.is_while else steps, _thread.outer_steps
    ):
        pass  # It belongs to that step.
    elif steps < 2:
        _note(site, "it has fewer than two steps")
    elif steps < _FEWEST_STEPS and forced_backend() is None and not explain.recorders.get():
        pass
    elif site.usage.picks_layers:
        _note(site, "its index picks the layer to call")
    elif not _may_be_a_step(items.at(0)) or not _seems_over_time(site, items, 4):
        _note(site, _NOT_OVER_TIME)
    elif unknown := UNKNOWN_TORCH or UNKNOWN_PYTHON:
        _note(site, unknown)
        report_plain_loop(unknown)
    else:
        return _steps(site, items, scope, legs)
    return items.after(0)


def _rests(site: Site, iterable: Any) -> bool:
    """A loop that has never been launched, and has just failed again, is left alone for some calls."""
    steps, has_gradients = site.rested
    length = len(iterable) if isinstance(iterable, (range, list, tuple, Items)) else None
    length = iterable.shape[0] if type(iterable) is torch.Tensor and iterable.ndim else length
    is_alike = has_gradients == torch.is_grad_enabled() and (site.is_while or (length or 0) <= 2 * steps)
    if not is_alike or forced_backend() is not None or explain.recorders.get():
        return False
    site.rest -= 1
    site.account.note_as_written(min(length or steps, _MOST_COUNTED_STEPS))
    if site.warning is not None:
        report_plain_loop(site.warning)
    return True


def _refused_again(iterable: Any) -> Iterator[Any]:
    with _Within(FEW_STEPS):
        yield from iterable


def pass_over(site: Site, reason: str, remedy: str, scope: FunctionType) -> None:
    """For a kind of loop that is never fused. `scope` holds what it selects from."""
    if any(isinstance(contents_of(cell), torch.Tensor) for cell in scope.__closure__ or ()):
        _note(site, f"it {reason}")
        report_plain_loop(f"the loop {Unfusable(reason, remedy, site.place)}")


def note_comprehension(site: Site, iterable: Any) -> None:
    if (
        explain.recorders.get()
        and _thread.outer_steps is None
        and type(iterable) in (range, tuple, torch.Tensor)
    ):
        items = steps_of(iterable)
        is_long = items is not None and len(items) > FEW_STEPS and not site.usage.picks_layers
        if items is not None and is_long and _has_steps(site, items.at(0)):
            _note(site, "it is a comprehension (to fuse it, write a `for` statement)")


def _is_users(site: Site) -> bool:
    """A library has many loops over its options, which are not worth listing."""
    return "site-packages" not in site.place.file


def _runs_over(iterable: Any) -> str:
    return f"it runs over {with_article(iterable)}, whose items are not known beforehand"


def _unforeseen(site: Site, iterator: Iterable[Any]) -> Iterator[Any]:
    for count, item in enumerate(iterator):
        if not count and (_is_users(site) or _has_steps(site, item)):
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


def _seems_over_time(site: Site, items: Items, most: int) -> bool:
    """Up to `most` numbers that select no step are sizes, axes or levels. So are any number of epochs."""
    return bool(items) and ((len(items) > most and not site.usage.trains) or _has_steps(site, items.at(0)))


def _steps(site: Site, items: Items, scope: FunctionType, legs: list[Leg]) -> Iterator[Any]:
    course, done, launched = Course(site, scope, items), 0, 0
    refusals: list[Refusal] = []  # Since the last launch.
    fewest = 2 if forced_backend() else _FEWEST_STEPS - 1
    site.warning = None
    try:
        while len(items) - done >= fewest:
            leg = course.leg(done)
            if leg.launched:
                launched, refusals, site.failures, site.rest = launched + leg.launched, [], None, 0
                _note(site, None)
                note_loop()
            elif leg.refusal is not None:
                refusals.append(leg.refusal)
                if _is_hopeless(refusals):
                    break
            legs.append(leg)
            is_settling = leg.refusal is not None and leg.refusal.kind is Unsteady and not site.failures
            with _Within(len(items)), _like_a_kernel(launched > 0 or leg.refusal is None or is_settling):
                yield from items.take(done + leg.launched, done := done + leg.launched + leg.as_written)
        else:
            refusals = [] if launched or not refusals or refusals[-1].kind is Unsteady else refusals
        yield from _rest_as_written(site, items, done, launched, refusals)
    finally:
        site.account.note_as_written(min(len(items) - launched, _MOST_COUNTED_STEPS))
        if not launched:
            _note(site, _TOO_SMALL)
            if site.failures is not None:
                site.failures += 1
                site.rest = (
                    min(4**site.failures // 16, _LONGEST_REST) if site.failures < 16 else _LONGEST_REST
                )
                site.rested = len(items), torch.is_grad_enabled()


def _like_a_kernel(is_fused: bool) -> AbstractContextManager[None]:
    """Where PyTorch's higher derivatives are wrong, one step as written would spoil the kernel's."""
    return correcting() if is_fused and may_be_differentiated() else nullcontext()


def _is_hopeless(refusals: list[Refusal]) -> bool:
    """The first step may only fill a cache, or make a state. Some loops take a few more to settle."""
    last = refusals[-1]
    if last.is_on_one_path or issubclass(last.kind, (Unsteady, Leaves)):
        return len(refusals) > _MOST_FIRST_STEPS
    return (
        issubclass(last.kind, NotOverTime)
        or any(each == last for each in refusals[:-1])
        or len(refusals) > _MOST_FIRST_STEPS
    )


def _rest_as_written(
    site: Site, items: Items, done: int, launched: int, refusals: list[Refusal]
) -> Iterator[Any]:
    rest, refusal = items.after(done), refusals[-1] if refusals else None
    if refusal is None or len(items) - done <= launched // 4:
        with _Within(len(items) if launched else None), _like_a_kernel(launched > 0):
            yield from rest
        return
    most = FEW_STEPS if items.is_listed else _MOST_FIRST_STEPS
    if issubclass(refusal.kind, NotOverTime) or not _seems_over_time(site, items, most):
        if not launched:
            _note(site, _TOO_SMALL if refusal.kind is TooSmall else f"the step {refusal.obstacles[0][0]}")
        yield from rest
        return
    with _Within(FEW_STEPS):
        if site.is_while:  # It may be about to end, and is then not worth a warning.
            yield from itertools.islice(rest, max(FEW_STEPS - done, launched // 4))
        reason, place = f"the step {refusal.in_words(site.place)}", refusal.obstacles[-1][2]
        _note(site, reason)
        reason += "" if place in (None, site.place) else f", in the loop at {site.place}"
        site.warning = site.warnings.setdefault(re.sub(r"(?<!:)\b\d+", "", reason), reason)
        if refusal.kind is MayRaise:
            yield from rest
        report_plain_loop(site.warning)
        if refusal.kind is not MayRaise:
            yield from rest


def _steps_again(site: Site, items: Items, scope: FunctionType, legs: list[Leg]) -> Iterator[Any]:
    """A checkpoint must save the same tensors again, whatever has been cached or set since its first run."""
    course, done = Course(site, scope, items), 0
    for first in list(legs):
        launched = first.launched and course.leg(done, like=first).launched
        with _Within(len(items)):
            yield from items.take(done + launched, done := done + first.launched + first.as_written)
    yield from items.after(done)


def _note(site: Site, reason: str | None) -> None:
    if explain.recorders.get():
        explain.record_loop(
            explain.Loop(*site.place, site.function, _module_running(sys._getframe()), reason)
        )


def _self_in(frame: FrameType) -> Any:
    """Before Python 3.13 the frame keeps the dict that is read here, and its lists would look shared."""
    variables, code = frame.f_locals, frame.f_code
    owner = variables.get("self")
    if type(variables) is dict and sys.getrefcount(variables) <= 3:  # The frame's, ours and the argument.
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return owner


def _module_running(frame: FrameType | None) -> str | None:
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = _self_in(frame)
            if isinstance(owner, torch.nn.Module):
                return type(owner).__name__
        frame = frame.f_back
    return None
