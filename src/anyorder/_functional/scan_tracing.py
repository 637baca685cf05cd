"""Traces a user's step, and decides whether one trace stands for every step."""

import os
import traceback
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder._bridge.torch_private import assert_in_graph, is_recording, unrecorded
from anyorder._bridge.tracing.effects import CannotUndo, EffectWatch
from anyorder._bridge.tracing.program import Looping, Program, Trace, assemble, output_axis, reset_origins
from anyorder._bridge.tracing.recorder import Recorder
from anyorder._bridge.tracing.surroundings import Surroundings, same
from anyorder._bridge.tracing.symbols import ANY_BATCH, LARGEST_INTEGER, Context, Kind, Spec, Unfusable
from anyorder._functional.scan_arguments import Problem
from anyorder._functional.trees import Structure, flatten

# A pure step needs two runs. More let a step fill a cache on its first, or another thread draw a number.
_MOST_RUNS = 4
_HAS_EFFECTS = "changes something outside itself, or draws random numbers of its own, each time it runs"
_LIBRARIES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(torch.__file__) + os.sep)


class Recording(NamedTuple):
    """One run of the step. `given` has the tensor or number in each slot that comes from outside."""

    trace: Trace
    given: dict[int, Any]
    output_structure: Structure
    output_specs: tuple[Spec, ...]


def trace_step(problem: Problem) -> tuple[Recording, Program] | str:
    """Returns the fused form of the step, or the reason why it has none. Then its side effects are undone."""
    if isinstance(problem.batch, torch.SymInt):
        traced = _attempt(problem, problem.batch)
        if not isinstance(traced, str):
            return traced
        # The step may only need to know the batch size, on which the compiler then specialises.
    return _attempt(problem, None)


def _attempt(problem: Problem, free_batch: torch.SymInt | None) -> tuple[Recording, Program] | str:
    surroundings, before = None, []
    try:
        surroundings = Surroundings(problem.step, problem.device)
        before = surroundings.snapshot()
        if is_recording():
            recording = _record_without_values(problem, free_batch, surroundings, before)
            program = _assemble(problem, recording)
        else:
            recording = _record(problem)
            program = _assemble(problem, recording)
            _check_repeats(problem, recording, surroundings, before)
        _check_integers(problem, recording, program)
    except BaseException as error:
        if surroundings is not None and before:
            surroundings.restore(before)
        if not isinstance(error, Exception) or isinstance(error, CannotUndo):
            raise
        # If the step itself is at fault, the plain loop will raise PyTorch's own error.
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        cause = error if isinstance(error, Unfusable) else f"cannot be traced ({summary})"
        return f"the step {cause}{_place(error, problem.step)}"
    return recording, program


def _record(problem: Problem, free_batch: torch.SymInt | None = None) -> Recording:
    tensors = problem.carries + problem.inputs
    if any(tensor.is_complex() or tensor.is_nested for tensor in tensors):
        raise Unfusable("has a complex or nested carry or input")
    default = torch.get_default_dtype()
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), default)
    batch = int(problem.batch or 1) if free_batch is None else ANY_BATCH
    recorder = Recorder(
        Context(batch, dtype, default, problem.autocast), problem.device, free_batch=free_batch
    )
    axis, rows = (None, ()) if problem.batch is None else (0, (batch,))

    def argument(tensor: Tensor, shape: torch.Size, kind: Kind) -> Any:
        return recorder.argument(Spec((*rows, *map(int, shape[len(rows) :])), axis, tensor.dtype, kind))

    carries = [argument(carry, carry.shape, Kind.CARRY) for carry in problem.carries]
    inputs = [argument(x, x.shape[1:], Kind.SEQUENCE) for x in problem.inputs]
    leaving, y = problem.take_step(carries, inputs)
    outputs, structure = flatten(y, "y")
    carried = tuple([recorder.slot_of(carry) for carry in leaving])
    emitted = tuple([recorder.slot_of(output) for output in outputs])
    given = {**dict(enumerate(tensors)), **recorder.captured, **recorder.numbers}
    specs = tuple([recorder.spec_of(slot) for slot in emitted])
    return Recording(Trace(recorder.finish(), recorder.context, carried, emitted), given, structure, specs)


def _record_without_values(
    problem: Problem, free_batch: torch.SymInt | None, surroundings: Surroundings, state: list[Any]
) -> Recording:
    """For a compiler's tensors, which `_check_repeats` could not compare."""
    for _ in range(_MOST_RUNS):
        with EffectWatch():
            recording = _record(problem, free_batch)
        previous, state = state, surroundings.snapshot()
        with unrecorded():
            if same(previous, state):
                return recording
    raise Unfusable(_HAS_EFFECTS)


def _assemble(problem: Problem, recording: Recording) -> Program:
    live, reset, restart = problem.masks
    context = recording.trace.context
    if not recording.trace.next_carries and not recording.trace.outputs:
        raise Unfusable("returns no tensor")
    shared = any(output_axis(spec, context) is None for spec in recording.output_specs)
    if shared and live is not None and context.batch > 1:
        raise Unfusable("returns a y with no batch axis, which lengths cannot cut")
    looping = Looping(
        bool(problem.reverse), live is not None, reset is not None, reset_origins(len(restart or ()))
    )
    program = assemble(recording.trace, looping)
    if context.batch == ANY_BATCH and any(size >= ANY_BATCH for n in program.scan.nodes for size in n.shape):
        raise Unfusable("has a width that depends on the batch size")
    return program


def _check_repeats(problem: Problem, first: Recording, surroundings: Surroundings, state: list[Any]) -> None:
    """Passes once a run records what the first did, and leaves everything around it as it found it."""
    arguments = len(problem.carries) + len(problem.inputs)
    sources = [_source(value) for slot, value in first.given.items() if slot >= arguments]
    history = _history_of(first.trace, tuple(surroundings.code), tuple(sources))
    previous, state = state, surroundings.snapshot()
    # If an earlier call has repeated this very recording, once is enough. That is so in a training loop.
    if history.has_repeated and same(previous, state):
        return
    for runs_left in reversed(range(_MOST_RUNS - 1)):
        # Other threads may be drawing numbers. The watch sees only this thread's ops, but is slow to load.
        is_watched = runs_left == 0 and surroundings.same_but_for_draws(previous, state)
        with EffectWatch() if is_watched else nullcontext():
            again = _record(problem)
        if (again.trace, again.output_structure) != (first.trace, first.output_structure):
            raise Unfusable("does different things when it is run twice")
        if not same(list(again.given.values()), list(first.given.values())):
            raise Unfusable(
                "uses different numbers when it is run twice (per-step values belong in xs, and random ones "
                "come from rand_like, randn_like or dropout of a tensor of the step)"
            )
        previous, state = state, surroundings.snapshot()
        if surroundings.same_but_for_draws(previous, state) if is_watched else same(previous, state):
            history.has_repeated = True
            return
    raise Unfusable(_HAS_EFFECTS)


@dataclass
class _History:
    has_repeated: bool = False


@lru_cache(maxsize=256)
def _history_of(trace: Trace, code: tuple[CodeType, ...], sources: tuple[Any, ...]) -> _History:
    return _History()


def _source(value: Tensor | float) -> Any:
    """A number, or where a tensor's numbers are. It keeps no tensor alive."""
    if not isinstance(value, Tensor):
        return value
    value = torch.func.debug_unwrap(value)
    return value.data_ptr(), value.stride()


def _check_integers(problem: Problem, recording: Recording, program: Program) -> None:
    given = {
        **recording.given,
        **dict(enumerate(problem.masks.reset_state or (), start=-len(problem.carries))),
    }
    for slot, tensor in given.items():
        if not isinstance(tensor, Tensor) or tensor.is_floating_point() or tensor.dtype is torch.bool:
            continue
        if is_recording():  # The values are not known yet, so the graph checks them.
            limit = program.index_limits.get(slot)
            least, most = (-LARGEST_INTEGER, LARGEST_INTEGER) if limit is None else (0, limit - 1)
            wide = tensor.long()
            message = f"anyorder.scan: expected the step's integers to lie from {least} to {most}"
            assert_in_graph(((wide >= least) & (wide <= most)).all(), message)
        elif tensor.numel() and not tensor.is_meta:
            low, high = map(int, torch.func.debug_unwrap(tensor).aminmax())
            if slot in program.index_limits and not 0 <= low <= high < program.index_limits[slot]:
                raise Unfusable("is given an index that is negative or out of range")
            if max(-low, high) > LARGEST_INTEGER:
                raise Unfusable(f"is given integers beyond {LARGEST_INTEGER:,}")


def _place(error: BaseException, step: Any) -> str:
    """The user's innermost line in the traceback, or else the step's first."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    function = getattr(step, "func", step)  # Of a partial.
    function = getattr(function, "forward", function)
    code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
    first = [] if code is None else [(code.co_filename, code.co_firstlineno)]
    places = [(file, line) for file, line in first + frames if not file.startswith(_LIBRARIES)]
    return " at {}:{}".format(*places[-1]) if places else ""
