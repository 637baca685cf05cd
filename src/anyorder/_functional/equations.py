"""Runs a built-in cell from its equations, which are traced once and not on every call.

`step(state, x, w, *settings)` returns `(new_state, outputs)`. It is a pure, module-level function in
ordinary PyTorch ops. `state`, `x`, `new_state` and `outputs` are tuples of (B, ...) tensors, and `w` has the
weights and the per-row constants as attributes. Python numbers in it, and `settings`, are compiled in.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, reduce
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from anyorder._bridge.capture import opaque
from anyorder._bridge.choice import report_plain_loop
from anyorder._bridge.faults import UNKNOWN_TORCH, Fault, fault_in_words
from anyorder._bridge.promotion import common_dtype
from anyorder._functional.options import from_numpy
from anyorder._functional.precision import autocast_dtype
from anyorder._loops.equations import program_of, shared, with_rows
from anyorder._loops.loop import FlatStep, Loop, WithResets, directly, resetting
from anyorder._loops.plain import run_plainly
from anyorder._lowering.program import LIVE, Looping, Obstacles, Program
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.tape import Kind
from anyorder._torch import is_recording
from anyorder._tracing.host import Host
from anyorder._tracing.recording.proxy import holds_proxy

Step = Callable[..., tuple[Sequence[Tensor], Sequence[Tensor]]]
Repeat = Callable[[Sequence[Tensor | None]], list[Tensor]]
Named = Mapping[str, Tensor | None]
_NamedShapes = tuple[tuple[str, Sequence[int] | None], ...]

_HALF = (torch.float16, torch.bfloat16)
_ONE_STEP = {half: Looping(is_one_step=True, product_dtype=half) for half in (None, *_HALF)}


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
    repeats: list[Repeat] | None = None,
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Returns the final states and the output sequences.

    Args:
        state: (B, ...) tensors, or None for zeros. `state_shapes` gives their shapes without the batch axis.
        inputs: (T, B, ...) tensors.
        weights: the same for all rows. `rows` holds (B, ...) constants. None stays None.
        live: a (T, B) mask, zero at padding.
        reset: a (T, B) mask. Before a marked live step the state becomes `reset_state`, or zero. In reverse
            the sequence is cut at the same boundaries.
        repeats: Gains a function that repeats this call, if that needs no mask and no cast. It takes the
            states, inputs and constants that are not None, and returns the states and outputs.
    """
    rows, first, count = rows or {}, inputs[0], len(state_shapes)
    marks = None if reset is None else _as_mask(reset)
    restart = () if marks is None else reset_state or ()
    constants = [tensor for tensor in (*weights.values(), *rows.values()) if tensor is not None]
    tensors = [*([None] * count if state is None else state), *inputs, *constants, *restart]
    program: Program | str = ""
    if not holds_proxy(tensors):
        dtype, tensors = _common(first, tensors)
        program = _program(
            step,
            settings,
            _wide(dtype),
            tuple(map(tuple, state_shapes)),
            tuple([x.shape[2:] for x in inputs]),
            tuple([(name, None if w is None else w.shape) for name, w in weights.items()]),
            tuple([(name, None if row is None else row.shape[1:]) for name, row in rows.items()]),
            Looping(reverse, live is not None, product_dtype=_half(first, dtype)),
            None if marks is None else len(restart),
        )
    if not isinstance(program, str):
        waits = marks is not None and reverse
        slots = tensors if marks is None else [*tensors[:count], *[None] * waits, *tensors[count:], marks]
        given = dict(enumerate(slots))
        if live is not None:
            given[LIVE] = _as_mask(live)
        try:
            results = program.run(given, first.shape[0], first.shape[1], first.device)
        except Fault as fault:
            program = f"the layer {fault_in_words(fault)}"
        else:
            if repeats is not None and live is None and marks is None:
                repeats += _repeats(program, first, first.shape[0], first.shape[1])
            return _as(results[:count], dtype), _as(results[count + waits :], dtype)

    start = _zeros(first[0], state_shapes) if state is None else state
    flat = _flat(step, SimpleNamespace(**weights, **rows), settings)
    mask = None if live is None else _as_mask(live)
    loop = Loop(
        flat,
        start,
        inputs,
        (0,) * count,
        (0,) * len(inputs),
        first.shape[0],
        first.shape[1],
        reverse,
        mask,
    )
    if program:
        report_plain_loop(program)
    finals, outputs, _ = run_plainly(loop if marks is None else resetting(loop, marks, reset_state))
    return tuple(finals[:count]), tuple(outputs)


@opaque
def apply_equations(
    step: Step,
    state: Sequence[Tensor] | None,
    inputs: Sequence[Tensor],
    weights: Named,
    *,
    state_shapes: Sequence[Sequence[int]],
    settings: tuple[Hashable, ...] = (),
    repeats: list[Repeat] | None = None,
) -> tuple[Tensor, ...]:
    """One step on (B, ...) inputs, with no time axis. Returns the new state."""
    first = inputs[0]
    state = _zeros(first, state_shapes) if state is None else state
    tensors = [*state, *inputs, *[weight for weight in weights.values() if weight is not None]]
    if not holds_proxy(tensors):
        dtype, tensors = _common(first, tensors)
        program = _program(
            step,
            settings,
            _wide(dtype),
            tuple(map(tuple, state_shapes)),
            tuple([x.shape[1:] for x in inputs]),
            tuple([(name, None if w is None else w.shape) for name, w in weights.items()]),
            (),
            _ONE_STEP[_half(first, dtype)],
            None,
        )
        if not isinstance(program, str):
            try:
                results = program.run(dict(enumerate(tensors)), 1, first.shape[0], first.device)
            except Fault as fault:
                program = f"the layer {fault_in_words(fault)}"
            else:
                if repeats is not None:
                    repeats += _repeats(program, first, 1, first.shape[0])
                return _as(results, dtype)
        report_plain_loop(program)
    return apply_plainly(step, state, inputs, weights, state_shapes=state_shapes, settings=settings)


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


def is_in_a_step() -> bool:
    return Host.current() is not None


def _repeats(program: Program, x: Tensor, steps: int, batch: int) -> list[Repeat]:
    if _wide(x.dtype) is not x.dtype or autocast_dtype(x) is not None or is_recording():
        return []
    device = x.device
    return [lambda tensors: program.run(tensors, steps, batch, device)]


def _program(*key: Any) -> Program | str:
    return trace_equations(*(_specialised(key) if is_recording() else key))


def _specialised(value: Any) -> Any:
    """A body has fixed widths and settings, so a compiler's symbols for them give way to their values."""
    if isinstance(value, tuple):
        members = [_specialised(member) for member in value]
        return type(value)(*members) if hasattr(value, "_fields") else tuple(members)
    if isinstance(value, torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, torch.SymFloat) else from_numpy(value)


def _common(x: Tensor, tensors: list[Any]) -> tuple[torch.dtype, list[Any]]:
    """The results' dtype. Autocast lets dtypes mix. A backend that gains by it narrows the weights itself."""
    narrow = autocast_dtype(x)
    if narrow is None:
        return x.dtype, tensors
    # Autocast refuses to join results of the other half precision.
    dtype = reduce(common_dtype, [tensor.dtype for tensor in tensors if tensor is not None], narrow)
    return dtype, tensors if _wide(dtype) is torch.float32 else [
        t if t is None else t.to(dtype) for t in tensors
    ]


def _wide(dtype: torch.dtype) -> torch.dtype:
    """Half precision runs the body of float32."""
    return torch.float32 if dtype is torch.float16 or dtype is torch.bfloat16 else dtype


def _half(x: Tensor, dtype: torch.dtype) -> torch.dtype | None:
    """The half precision in which a plain loop would multiply, if any."""
    asked = autocast_dtype(x) or dtype
    return asked if asked in _HALF and dtype is not torch.float64 else None


def _as(results: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    return tuple([result if result.dtype is dtype else result.to(dtype) for result in results])


def _as_mask(mask: Tensor) -> Tensor:
    return mask if mask.dtype is torch.bool else mask != 0


def _flat(step: Step, w: Any, settings: tuple[Hashable, ...]) -> FlatStep:
    return lambda invoke, state, inputs: step(tuple(state), tuple(inputs), w, *settings)


def _zeros(x: Tensor, state_shapes: Sequence[Sequence[int]]) -> tuple[Tensor, ...]:
    return tuple([x.new_zeros((x.shape[0], *shape)) for shape in state_shapes])


@lru_cache(maxsize=512)
def trace_equations(
    step: Step,
    settings: tuple[Hashable, ...],
    dtype: torch.dtype,
    state_shapes: tuple[Sequence[int], ...],
    input_shapes: tuple[Sequence[int], ...],
    weight_shapes: _NamedShapes,
    row_shapes: _NamedShapes,
    looping: Looping,
    restarts: int | None = None,
) -> Program | str:
    """The program, or why there is none. With resets, `restarts` counts the states that they return to.

    The slots are the states, a waiting mark if resets run backwards, the inputs, the weights and row
    constants that are not None, the states after a reset, and the marks.
    """
    if UNKNOWN_TORCH:
        return UNKNOWN_TORCH
    # NumPy's numbers equal Python's as keys, so a program that held one would be handed to both.
    settings = _specialised(settings)
    carried, stepped = (Kind.CONSTANT,) * 2 if looping.is_one_step else (Kind.CARRY, Kind.SEQUENCE)
    has_resets = restarts is not None
    groups = [
        [with_rows(shape, dtype, carried) for shape in state_shapes]
        + [with_rows((), torch.bool, carried)] * (has_resets and looping.reverse),
        [with_rows(shape, dtype, stepped) for shape in input_shapes],
        [shared(shape, dtype) for _, shape in weight_shapes if shape is not None]
        + [with_rows(shape, dtype, Kind.CONSTANT) for _, shape in row_shapes if shape is not None],
        [with_rows(shape, dtype, Kind.CONSTANT) for shape in state_shapes[: restarts or 0]],
        [with_rows((), torch.bool, stepped)] * has_resets,
    ]

    def on_leaves(*tensors: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        given = iter(tensors)
        state, inputs, constants, restart, marks = [[next(given) for _ in group] for group in groups]
        named = {
            name: shape if shape is None else constants.pop(0) for name, shape in weight_shapes + row_shapes
        }
        flat = _flat(step, SimpleNamespace(**named), settings)
        if has_resets:
            flat = WithResets(flat, (0,) * len(state_shapes), restart, looping.reverse)
        new_state, outputs = flat(directly, state, inputs + marks)
        return ((), new_state) if looping.is_one_step else (new_state, outputs)

    try:
        return program_of(on_leaves, [leaf for group in groups for leaf in group], looping)
    except Obstacles as obstacles:
        return f"the layer {obstacles.found[0].reason}"
    except Unfusable as refusal:
        if isinstance(refusal.__cause__, RuntimeError):  # PyTorch's own error, as for a misshapen weight.
            raise refusal.__cause__ from None
        return f"the layer {refusal.reason}"
    except Exception as error:
        return f"the layer {fault_in_words(error)}"
