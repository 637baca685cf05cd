"""Runs a loop: as one launch if its step is proved safe to fuse, and otherwise as it is written."""

import functools
import itertools
from collections import deque
from collections.abc import Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder._bridge.capture import exporting_to_onnx
from anyorder._bridge.checkpointing import as_first_run
from anyorder._bridge.choice import report_plain_loop
from anyorder._bridge.faults import UNKNOWN_TORCH, Fault, fault_in_words
from anyorder._bridge.onnx_export import reporting_fixed_sizes
from anyorder._loops.formulas import NO_COLUMNS
from anyorder._loops.loop import Loop, Origin, directly, origin_of
from anyorder._loops.operands import Call, Held
from anyorder._loops.plain import PlainLoop, Results, run_plainly
from anyorder._loops.plan import Plan, launch
from anyorder._lowering.program import (
    LIVE,
    CheckFailed,
    Looping,
    Obstacles,
    assemble,
    obstacles_in,
)
from anyorder._lowering.refusal import HasEffect, KeepsChanging, Place, Unfusable
from anyorder._lowering.tape import ANY_BATCH, Kind, Leaf, Spec, Trace
from anyorder._lowering.terms import Obstacle
from anyorder._tracing.cache import Cache, require_same
from anyorder._tracing.host import Host
from anyorder._tracing.log import Log
from anyorder._tracing.purity import place_of
from anyorder._tracing.purity.decoding import UNKNOWN_PYTHON
from anyorder._tracing.recording.recorder import Recorder, check_plain_class
from anyorder._tracing.trees import Structure, flatten

_MOST_LAYOUTS = 16  # Each costs a recording.
_REAL = {Tensor, torch.nn.Parameter}


class _Fused(NamedTuple):
    trace: Trace
    plan: Plan
    structure: Structure
    # What the step closes over, what makes the stores that it deferred, and what the plan asks of autograd.
    values: Sequence[Any] = ()


class _Refused(NamedTuple):
    reason: str
    has_effect: bool


# Effects that a second step had too, each with its line. They fill no cache, so one look is enough.
_lasting: deque[_Refused] = deque(maxlen=64)
_proofs: Cache[_Fused | _Refused] = Cache()


def run_loop(loop: Loop, *, is_watched: bool = True, place: Place | None = None) -> Results:
    """`is_watched` is false for a step that is a graph, and no user's Python. `place` is the step's line."""
    host = Host.current()
    if host is not None:  # Within another step, the loop unrolls into that one's body.
        return run_plainly(loop, host.invoke)
    if loop.batch == 0:
        return run_plainly(loop)
    found = _prove(loop, is_watched, place)
    if isinstance(found, _Refused) and found.has_effect and loop.steps > 1 and found not in _lasting:
        # It may only fill a cache. So the first step really runs, and the rest are tried again.
        plain = PlainLoop(loop)
        plain.run_until(1)
        rest = loop.during(1, loop.steps)._replace(carries=plain.carries)
        again = _prove(rest, is_watched, place)
        if isinstance(again, _Fused):
            return joined(plain.results(), _finish(rest, again), loop.reverse)
        if again == found:
            _lasting.append(found)
        report_plain_loop(again.reason)
        plain.run_until(loop.steps)
        return plain.results()
    return _finish(loop, found)


def with_rows_found(loop: Loop) -> Loop:
    """A (layers, B, H) carry may have as many layers as rows. Only one axis then keeps the rows apart."""
    if loop.batch is None or loop.batch < 2 or Host.current() is not None:
        return loop
    choices = [
        (0, 1) if carry.ndim > 2 and carry.shape[:2] == (loop.batch, loop.batch) else (axis,)
        for carry, axis in zip(loop.carries, loop.carry_axes, strict=True)
    ]
    if (0, 1) in choices:
        padded = loop._replace(live=torch.ones(loop.steps, loop.batch, dtype=torch.bool))
        for axes in itertools.islice(itertools.product(*choices), _MOST_LAYOUTS):
            if isinstance(_prove(padded._replace(carry_axes=axes), True, None), _Fused):
                return loop._replace(carry_axes=axes)
    return loop


def joined(first: Results, rest: Results, reverse: bool) -> Results:
    """The results of a loop, from those of its first steps and those of the others."""
    outputs = first[2].leaves_of(rest[2].build(rest[1]), "y")
    pairs = zip(first[1], outputs, strict=True)
    return rest[0], [torch.cat(pair[::-1] if reverse else pair) for pair in pairs], first[2]


def _finish(loop: Loop, found: _Fused | _Refused) -> Results:
    if isinstance(found, _Refused):
        return run_plainly(loop, after_first=functools.partial(report_plain_loop, found.reason))
    given = dict(enumerate([*loop.carries, *loop.inputs]))
    if loop.live is not None:
        given[LIVE] = loop.live if loop.batch is not None else loop.live[:, None]
    try:
        results = launch(found.plan, Call(found.values, NO_COLUMNS, loop.device), loop.steps, given)
    except CheckFailed as failure:
        reason = f"in the fused step, {failure}"
    except Fault as fault:
        return _finish(loop, _Refused(f"the step {fault_in_words(fault)}", False))
    else:
        if loop.steps and (commit := found.values[-2]):
            commit()
        return results[: len(loop.carries)], results[len(loop.carries) :], found.structure
    # The step is pure, so running it again repeats no effect. It then raises just what it would have.
    plain = run_plainly(loop)
    report_plain_loop(reason)
    return plain


def _prove(loop: Loop, is_watched: bool, place: Place | None) -> _Fused | _Refused:
    if unknown := UNKNOWN_TORCH or (is_watched and UNKNOWN_PYTHON):
        return _Refused(unknown, False)
    origin = origin_of(loop.step)
    # A tracer's tensors are of other classes, and their sizes may be symbols.
    if origin is not None and _REAL.issuperset(map(type, (*loop.carries, *loop.inputs))):
        found = _recall(loop, origin, place)
        # A size that a checkpoint's first run refused may have recurred since, and be fused by now.
        return as_first_run(found if isinstance(found, _Refused) else None) or found
    if not exporting_to_onnx():
        return _prove_for_any_batch(loop, is_watched, place)
    step = "the step" if place is None else f"the step at {place}"
    with reporting_fixed_sizes([*loop.carries, *loop.inputs], step):
        return _prove_for_any_batch(loop, is_watched, place)


def _recall(loop: Loop, origin: Origin, place: Place | None) -> _Fused | _Refused:
    """Records only if no earlier recording read what this one would."""
    code = code_of(origin.roots[0]) or _recall.__code__
    carries = [(type(x), x.layout, x.dtype, x.shape) for x in loop.carries]
    inputs = [(type(x), x.layout, x.dtype, x.shape[1:]) for x in loop.inputs]
    options = loop.carry_axes, loop.input_axes, loop.batch, loop.reverse, loop.live is None, loop.device
    key = origin.key, options, *carries, *inputs
    hit = _proofs.find(code, key, *origin.roots)
    if hit is not None:
        kept, values = hit
        if isinstance(kept, _Fused):
            kept = _Fused(*kept[:3], values)
        if Cache.checks_hits:
            require_same(_evidence(kept), _evidence(_attempt(loop, True, place, None)[0]))
        return kept
    found, log, registers = _attempt(
        loop, True, place, None, origin.roots if _proofs.wants(code, key) else ()
    )
    if isinstance(found, _Fused):
        _proofs.add(code, key, log.replay(registers), _Fused(*found[:3]))
    else:  # A step that counts its calls reads another number each time, and is refused all the same.
        is_hopeless = found in _lasting and _proofs.misses(code, key) > 0 and not Cache.checks_hits
        _proofs.add(code, key, log.replay((), loosely=is_hopeless), found)
    return found


def _evidence(found: _Fused | _Refused) -> list[Any]:
    if isinstance(found, _Refused):
        return [type(found)]
    return [found.trace, found.structure, *found.plan.operands, *found.values[:-2]]


def _prove_for_any_batch(loop: Loop, is_watched: bool, place: Place | None) -> _Fused | _Refused:
    if isinstance(loop.batch, torch.SymInt):
        found = _attempt(loop, is_watched, place, loop.batch)[0]
        if isinstance(found, _Fused):
            return found
        # The step may only need to know the batch size, on which the compiler then specialises.
    return _attempt(loop, is_watched, place, None)[0]


def _attempt(
    loop: Loop,
    is_watched: bool,
    place: Place | None,
    free_batch: torch.SymInt | None,
    roots: Sequence[Any] = (),
) -> tuple[_Fused | _Refused, Log, list[int]]:
    """Also gives the log, which is spoilt if there are no roots, and the registers of what is `given`."""
    recorder = Recorder(loop.device, free_batch=free_batch)
    host, recorder.is_watched = Host(recorder), is_watched
    log = host.log
    if not roots:
        log.spoil("is not cached")
    for root in roots:
        log.root(root)
    batch = ANY_BATCH if free_batch is not None else None if loop.batch is None else int(loop.batch)

    def argument(tensor: Tensor, shape: Sequence[Any], kind: Kind, axis: int | None) -> Tensor:
        check_plain_class(tensor)
        if tensor.layout is not torch.strided:
            raise Unfusable("is given a sparse or nested tensor", "make it dense before the loop")
        sizes = tuple([batch if at == axis and batch else int(size) for at, size in enumerate(shape)])
        recorder.starts[recorder.slots] = tensor
        return recorder.argument(Leaf(Spec(sizes, tensor.dtype), kind, axis))

    try:
        carries = [
            argument(x, x.shape, Kind.CARRY, at) for x, at in zip(loop.carries, loop.carry_axes, strict=True)
        ]
        inputs = [
            argument(x, x.shape[1:], Kind.SEQUENCE, at)
            for x, at in zip(loop.inputs, loop.input_axes, strict=True)
        ]
        with host.recording():
            leaving, y = loop.step(host.invoke if is_watched else directly, carries, inputs)
        outputs, structure = flatten(y, "y")
        if not leaving and not outputs:
            raise Unfusable("returns no tensor")
        slots = [tuple(map(recorder.slot_of, tensors)) for tensors in (leaving, outputs)]
        recorder.check_on_device(slots[0] + slots[1])
        looping = Looping(loop.reverse, padded=loop.live is not None)
        trace = Trace(tuple(recorder.tape), batch, slots[0], slots[1])
        program, given = assemble(trace, looping, place), recorder.given
        registers = list(map(log.register_of, given.values()))
        registers += host.watcher.stores.register_in(log), host.autograd.register_in(log)
        plan = Plan(
            program, loop.batch or 1, loop.device, [(slot, Held(at)) for at, slot in enumerate(given)]
        )
        values = [*given.values(), host.watcher.commit, host.autograd]
        return _Fused(trace, plan, structure, values), log, registers
    except Obstacles as obstacles:
        refusals = obstacles.found
        if isinstance(refusals[-1], KeepsChanging):
            log.spoil("may yet be fused at this size")
    except Unfusable as refusal:
        refusals = [*obstacles_in(tuple(recorder.tape)), refusal.with_traceback(None)]
    except Exception as error:  # If the mistake is the user's, the first plain step raises it again.
        log.spoil("meets a fault")
        refusals = [Unfusable(fault_in_words(error))]
    finally:
        host.close()
    reasons = dict.fromkeys([_in_words(refusal, recorder, place) for refusal in refusals])
    return _Refused("the step " + "; and it ".join(reasons), isinstance(refusals[-1], HasEffect)), log, []


def _in_words(refusal: Unfusable, recorder: Recorder, first_line: Place | None) -> str:
    place = refusal.place
    if isinstance(refusal, Obstacle):
        position = recorder.positions.get(refusal.entry)
        place = None if position is None else place_of(position)
    return str(Unfusable(refusal.reason, refusal.remedy, place or first_line))


def code_of(step: Any) -> CodeType | None:
    function = step.func if isinstance(step, functools.partial) else step
    function = function.forward if isinstance(function, torch.nn.Module) else function
    return function.__code__ if isinstance(function, (FunctionType, MethodType)) else None


def first_line_of(step: Any) -> Place | None:
    """Where to point when a refusal belongs to no one line."""
    code = code_of(step)
    return None if code is None else Place(code.co_filename, code.co_firstlineno)
