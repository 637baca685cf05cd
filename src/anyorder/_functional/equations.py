"""Runs a built-in cell from its equations, which are traced once and not on every call.

`step(state, x, w, *settings)` returns `(new_state, outputs)`. It is a pure, module-level function in
ordinary PyTorch ops. `state`, `x`, `new_state` and `outputs` are tuples of (B, ...) tensors, and `w` has the
weights and the per-row constants as attributes. Python numbers in it, and `settings`, are compiled in.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from anyorder._bridge.capture import opaque
from anyorder._bridge.launch import launch
from anyorder._bridge.torch_private import is_recording
from anyorder._bridge.tracing.program import (
    LIVE,
    RESET,
    Looping,
    Program,
    Trace,
    assemble,
    mask_operand,
    reset_origins,
)
from anyorder._bridge.tracing.proxy import first_proxy
from anyorder._bridge.tracing.recorder import Recorder
from anyorder._bridge.tracing.symbols import ANY_BATCH, Context, Kind, Spec
from anyorder._functional.loop import Masks, plain_steps
from anyorder._functional.options import from_numpy
from anyorder._functional.precision import autocast_dtype, in_widest_dtype

Step = Callable[..., tuple[Sequence[Tensor], Sequence[Tensor]]]
Named = Mapping[str, Tensor | None]
_NamedShapes = tuple[tuple[str, Sequence[int] | None], ...]


@opaque
def run_equations(
    step: Step,
    state: Sequence[Tensor] | None,
    inputs: Sequence[Tensor],
    weights: Named,
    *,
    state_shapes: Sequence[Sequence[int]],
    rows: Named | None = None,
    settings: tuple[Hashable, ...] = (),
    reverse: bool = False,
    live: Tensor | None = None,
    reset: Tensor | None = None,
    reset_state: Sequence[Tensor] | None = None,
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Returns the final states and the output sequences.

    Args:
        state: (B, ...) tensors, or None for zeros. `state_shapes` gives their shapes without the batch axis.
        inputs: (T, B, ...) tensors.
        weights: the same for all rows. `rows` holds (B, ...) constants. None stays None.
        live: a (T, B) mask, zero at padding.
        reset: a (T, B) mask. Before a marked live step the state becomes `reset_state`, or zero. In reverse
            the sequence is cut at the same boundaries.
    """
    rows, first = rows or {}, inputs[0]
    if first_proxy([inputs, state]) is not None:
        w = SimpleNamespace(**weights, **rows)
        start = _zeros(first[0], state_shapes) if state is None else state
        masks = Masks(live, reset, reset_state)
        return plain_steps(lambda s, x: step(s, x, w, *settings), start, inputs, len(first), reverse, masks)

    count = len(state_shapes)
    given = _given(state, count, inputs, weights, rows)
    origins: tuple[str, ...] = ()
    if live is not None:
        given[LIVE] = mask_operand(live, first.dtype)
    if reset is not None:
        given[RESET] = mask_operand(reset, first.dtype)
        if reset_state is not None:
            origins = reset_origins(count)
            given.update(zip(origins, reset_state, strict=True))
    program, outputs = _program(
        step,
        settings,
        tuple(map(tuple, state_shapes)),
        tuple([x.shape[2:] for x in inputs]),
        tuple([(name, None if w is None else w.shape) for name, w in weights.items()]),
        tuple([(name, None if row is None else row.shape[1:]) for name, row in rows.items()]),
        Looping(reverse, live is not None, reset is not None, origins),
    )
    results = _launch(program, given, first, *first.shape[:2])
    return tuple(results[:count]), tuple(results[count : count + outputs])


@opaque
def apply_equations(
    step: Step,
    state: Sequence[Tensor] | None,
    inputs: Sequence[Tensor],
    weights: Named,
    *,
    state_shapes: Sequence[Sequence[int]],
    settings: tuple[Hashable, ...] = (),
) -> tuple[Tensor, ...]:
    """One step on (B, ...) inputs, with no time axis. Returns the new state."""
    if first_proxy([inputs, state]) is not None:
        return apply_plainly(step, state, inputs, weights, state_shapes=state_shapes, settings=settings)
    first = inputs[0]
    state = _zeros(first, state_shapes) if state is None else state
    program, _ = _program(
        step,
        settings,
        tuple(map(tuple, state_shapes)),
        tuple([x.shape[1:] for x in inputs]),
        tuple([(name, None if w is None else w.shape) for name, w in weights.items()]),
        (),
        None,
    )
    return tuple(_launch(program, _given(state, len(state), inputs, weights, {}), first, 1, first.shape[0]))


def apply_plainly(
    step: Step,
    state: Sequence[Tensor] | None,
    inputs: Sequence[Tensor],
    weights: Named,
    *,
    state_shapes: Sequence[Sequence[int]],
    settings: tuple[Hashable, ...] = (),
) -> tuple[Tensor, ...]:
    """`apply_equations` in ordinary PyTorch ops."""
    state = _zeros(inputs[0], state_shapes) if state is None else state
    return tuple(step(tuple(state), tuple(inputs), SimpleNamespace(**weights), *settings)[0])


def _program(*key: Any) -> tuple[Program, int]:
    return trace_equations(*(_specialised(key) if is_recording() else key))


def _specialised(value: Any) -> Any:
    """A body has fixed widths and settings, so a compiler's symbols for them give way to their values."""
    if isinstance(value, tuple):
        members = [_specialised(member) for member in value]
        return type(value)(*members) if hasattr(value, "_fields") else tuple(members)
    if isinstance(value, torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, torch.SymFloat) else from_numpy(value)


def _launch(program: Program, given: Mapping[Any, Any], x: Tensor, steps: int, batch: int) -> list[Tensor]:
    operands = program.operands(given, steps, batch, x.dtype, x.device)
    if autocast_dtype(x) is not None:
        operands = in_widest_dtype(operands)
    return launch(program.scan, operands, steps, batch)


def _zeros(x: Tensor, state_shapes: Sequence[Sequence[int]]) -> tuple[Tensor, ...]:
    return tuple([x.new_zeros((x.shape[0], *shape)) for shape in state_shapes])


def _given(
    state: Sequence[Tensor] | None, count: int, inputs: Sequence[Tensor], weights: Named, rows: Named
) -> dict[Any, Tensor | None]:
    """The tensors by their slots on the tape that `trace_equations` records."""
    constants = [tensor for tensor in (*weights.values(), *rows.values()) if tensor is not None]
    return dict(enumerate([*([None] * count if state is None else state), *inputs, *constants]))


@lru_cache(maxsize=512)
def trace_equations(
    step: Step,
    settings: tuple[Hashable, ...],
    state_shapes: tuple[Sequence[int], ...],
    input_shapes: tuple[Sequence[int], ...],
    weight_shapes: _NamedShapes,
    row_shapes: _NamedShapes,
    looping: Looping | None,
) -> tuple[Program, int]:
    """The program and its number of outputs. Without `looping`, one step from row constants to row totals."""
    # NumPy's numbers equal Python's as keys, so a program that held one would be handed to both.
    settings, state_shapes = _specialised((settings, state_shapes))
    dtype = torch.float32  # A body is the same for every dtype.
    context = Context(ANY_BATCH, dtype, dtype, autocast=None)
    recorder = Recorder(context, torch.device("meta"), static_numbers=True)

    def argument(shape: Sequence[int] | None, kind: Kind) -> Any:
        if shape is None:
            return None
        if kind is Kind.CAPTURED:
            return recorder.argument(Spec(tuple(shape), None, dtype, kind))
        return recorder.argument(Spec((ANY_BATCH, *shape), 0, dtype, Kind.ROW if looping is None else kind))

    state = tuple([argument(shape, Kind.CARRY) for shape in state_shapes])
    x = tuple([argument(shape, Kind.SEQUENCE) for shape in input_shapes])
    w = SimpleNamespace(
        **{name: argument(shape, Kind.CAPTURED) for name, shape in weight_shapes},
        **{name: argument(shape, Kind.ROW) for name, shape in row_shapes},
    )
    new_state, outputs = step(state, x, w, *settings)
    carried = tuple(map(recorder.slot_of, new_state))
    emitted = () if looping is None else tuple(map(recorder.slot_of, outputs))
    if recorder.captured:
        raise TypeError(
            f"{step.__name__} must take every tensor as an argument, since it is traced only once"
        )
    trace = Trace(recorder.finish(), context, carried, emitted, is_one_step=looping is None)
    return assemble(trace, looping or Looping()), len(emitted)
