"""Calls of PyTorch on a number that changes: they select a step, fill one, or compute with it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from anyorder._loops.numbers import NUMBERS, Varying, as_range, class_of, is_number
from anyorder._loops.verdicts import EndsShort, MayRaise
from anyorder._lowering.refusal import Unfusable
from anyorder._torch import without_torch_function
from anyorder._tracing.recording.proxy import Proxy

if TYPE_CHECKING:
    from anyorder._loops.recording import LoopRecorder

_ARITHMETIC = "add sub mul div truediv floordiv mod pow remainder eq ne lt le gt ge and or xor".split()  # noqa: SIM905
_TAKE_BOUNDS = {"clamp", "clamp_", "clip"}  # Both are numbers, or both are tensors.
# These give the same for a number as for a tensor of no axes, in the type that they compute in.
_TAKE_NUMBERS = {
    *[form.format(name) for name in _ARITHMETIC for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")],
    *("clamp_min", "clamp_max", "lerp", "masked_fill", "masked_fill_", "fill_"),
    *_TAKE_BOUNDS,
}
_AS_A_STEP = "use it in arithmetic, or to select one step as in x[:, t]"


def holds_varying(items: Any, depth: int = 2) -> bool:
    for item in items:
        cls = type(item)
        if cls is Varying or (cls is slice and Varying in map(type, (item.start, item.stop, item.step))):
            return True
        is_nested = depth and (cls is tuple or cls is list)
        if is_nested and (holds_varying(item, depth - 1) if len(item) <= 16 else Varying in map(type, item)):
            return True
    return False


def call(recorder: LoopRecorder, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    if name in _TAKE_NUMBERS:
        return _compute(recorder, function, args, kwargs)
    try:
        result = _MODELS[name](recorder, *args, **kwargs) if name in _MODELS else NotImplemented
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        result = NotImplemented  # A spelling that the model does not know.
    if result is NotImplemented:
        raise Unfusable(f"passes the index, or another number that changes, to {name}", _AS_A_STEP)
    return result


def _compute(recorder: LoopRecorder, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor = next((arg for arg in args if issubclass(type(arg), Tensor)), None)
    if tensor is None or type(kwargs.get("alpha")) is Varying:
        raise Unfusable(f"passes a number that changes to {function.__name__}", _AS_A_STEP)

    def operand(value: Any) -> Any:
        if function.__name__ in _TAKE_BOUNDS and type(value) in NUMBERS:
            value = Varying([value] * recorder.steps)
        if type(value) is not Varying:
            return value
        dtype = tensor.dtype
        if not (dtype.is_floating_point or dtype.is_complex):
            dtype = torch.result_type(tensor, class_of(value)(1))
        elif dtype.itemsize < 4:  # PyTorch computes with the number in float32.
            raise Unfusable(f"combines a number that changes with a {dtype} tensor", "compute in float32")
        return recorder.numbers(value.at_each_step, dtype)

    return function(*map(operand, args), **{name: operand(value) for name, value in kwargs.items()})


def _tensor(recorder: LoopRecorder, data: Any, dtype: Any = None, device: Any = None) -> Any:
    """Of one number or a list of them, which may be in lists of one."""
    axes = 0
    while type(data) in (list, tuple) and len(data) == 1:
        data, axes = data[0], axes + 1
    if type(data) is Varying:
        values, first = data.at_each_step, data.at_each_step[0] if dtype else class_of(data)(1)
    elif type(data) in (list, tuple) and Varying in map(type, data) and all(map(is_number, data)):
        values = list(
            zip(*[x.at_each_step if type(x) is Varying else itertools.repeat(x) for x in data], strict=False)
        )
        first = values[0] if dtype else [class_of(number)(1) for number in data]
    else:
        return NotImplemented
    sample = torch.tensor(first, dtype=dtype, device=device)
    recorder.check_device(sample)
    return recorder.numbers(values, sample.dtype).reshape((*[1] * axes, *sample.shape)).clone()


def _typed(dtype: torch.dtype) -> Any:
    """Given a number that is in no list, these classes take it for a size."""
    return lambda recorder, data: (
        _tensor(recorder, data, dtype, "cpu") if type(data) is list else NotImplemented
    )


def _full(
    recorder: LoopRecorder, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None
) -> Any:
    if holds_varying([size]):
        return NotImplemented
    dtype = dtype or torch.full((), class_of(fill_value)(1)).dtype
    return _tensor(recorder, fill_value, dtype, device).expand(size).clone()


def _where(recorder: LoopRecorder, condition: Any, input: Any, other: Any) -> Any:
    if not issubclass(type(condition), Tensor) or is_number(input) == is_number(other):
        return NotImplemented
    if is_number(input):
        return _compute(recorder, lambda x, number: torch.where(condition, number, x), (other, input), {})
    return _compute(recorder, lambda x, number: torch.where(condition, x, number), (input, other), {})


def _like(x: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    return {"dtype": options.pop("dtype", None) or x.dtype, "device": x.device, **options}


def whole_numbers(number: Any) -> Sequence[int]:
    if type(number) is not Varying or not issubclass(class_of(number), Integral) or class_of(number) is bool:
        raise Unfusable("selects by a number that changes in a way that is not followed", _AS_A_STEP)
    values = number.at_each_step
    return values if type(values) is range else as_range(list(map(int, values)))


def positions_in(size: int, positions: Sequence[int], width: int = 1) -> Sequence[int]:
    """Counted from the front."""
    ends = (positions[0], positions[-1]) if isinstance(positions, range) else positions
    if min(ends) < -size or max(ends) + width > size:
        raise MayRaise("selects beyond the end at some steps")
    return positions if min(ends) >= 0 else as_range([position % size for position in positions])


def _located(x: Tensor, index: Any) -> tuple[int, Sequence[int], int | None, tuple[Any, ...]]:
    """The first axis on which the index changes, where it starts, its width, and the index of the rest."""
    index = index if type(index) is tuple else (index,)
    at = next((at for at, item in enumerate(index) if holds_varying([item], 0)), None)
    masks = [
        item for item in index if issubclass(type(item), Tensor) and item.dtype in (torch.bool, torch.uint8)
    ]
    if at is None or masks or any(type(item) in (bool, list, tuple) for item in index):
        raise Unfusable("selects by the index together with a mask or a list", "select the step first")
    item, before, after = index[at], index[:at], index[at + 1 :]
    if any(other is ... for other in before):
        axis = x.ndim - 1 - sum([other is not None for other in after])
    else:
        axis = sum([other is not None for other in before])
    if sum([other is not None and other is not ... for other in index]) > x.ndim:
        raise MayRaise("gives a tensor more indices than it has axes")
    if type(item) is not slice:
        return axis, positions_in(x.shape[axis], whole_numbers(item)), None, (*before, *after)
    width = None if item.start is None or item.stop is None else item.stop - item.start
    if type(width) is not int or width < 1 or item.step is not None:
        raise Unfusable("takes a slice whose length changes with the index", "take one of a fixed length")
    starts = whole_numbers(item.start)
    if min(starts) < 0 or max(starts) + width > x.shape[axis]:
        is_last = min(starts) >= 0 and max(starts[:-1]) + width <= x.shape[axis]
        raise (EndsShort if is_last else Unfusable)(
            "takes a slice that the tensor's end cuts short at some steps", "pad the tensor"
        )
    return axis, starts, width, (*before, slice(None), *after)


def selects_all(index: Sequence[Any]) -> bool:
    return all(item is ... or (type(item) is slice and item == slice(None)) for item in index)


def with_known_indices(recorder: LoopRecorder, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """An item of `torch.arange(T)` selects as an int does. As data, it would move the whole at each step."""
    if len(args) < 2 or not issubclass(type(args[0]), Tensor) or recorder.is_traced(args[0]):
        return args
    index = args[1] if type(args[1]) is tuple else (args[1],)
    others = [
        item for item in index if item is not None and item is not ... and type(item) not in (int, slice)
    ]
    if len(others) != 1 or type(others[0]) is not Proxy or others[0].slot not in recorder.indices:
        return args
    vector, positions = recorder.indices[others[0].slot]
    with without_torch_function():
        if not vector.is_cpu or torch.func.debug_unwrap(vector) is not vector or recorder.is_made(args[0]):
            return args
        values = as_range(list(map(vector.tolist().__getitem__, positions)))
    if type(values) is not range or abs(values.step) != 1:
        return args
    return args[0], tuple([Varying(values) if item is others[0] else item for item in index]), *args[2:]


def _getitem(recorder: LoopRecorder, x: Tensor, index: Any) -> Any:
    items = index if type(index) is tuple else ()
    match [item for item in items if item is not ... and type(item) is not slice]:
        case [listed] if type(listed) is list and list(map(type, listed)) == [Varying]:  # x[:, [t]]
            window = slice(listed[0], listed[0] + 1)
            return _getitem(
                recorder, x, tuple([window if item is listed else item for item in items])
            ).clone()
    axis, positions, width, rest = _located(x, index)
    step = recorder.select(x, axis, positions, width)
    if holds_varying(rest):
        return _getitem(recorder, step, rest)
    return step if selects_all(rest) and torch.is_grad_enabled() == recorder.has_gradients else step[rest]


def _setitem(recorder: LoopRecorder, x: Tensor, index: Any, value: Any) -> Any:
    if type(value) is Varying:
        value = _tensor(recorder, value, x.dtype)
    if not holds_varying([index]):
        return x.__setitem__(index, value)
    axis, positions, width, rest = _located(x, index)
    if not all(item is None or item is ... or type(item) in (int, slice) for item in rest) or holds_varying(
        rest
    ):
        raise Unfusable("writes by the index together with a tensor, or on two axes", "write out[:, t] = y")
    return recorder.fill(x, axis, positions, width, rest, value)


def _narrow(recorder: LoopRecorder, x: Tensor, dim: int, start: Any, length: Any) -> Any:
    return _getitem(recorder, x, _on_axis(x, dim, slice(start, start + length)))


def _on_axis(x: Tensor, dim: int, item: Any) -> tuple[Any, ...]:
    if type(dim) is not int or not -x.ndim <= dim < x.ndim:
        raise MayRaise("selects on an axis that the tensor does not have")
    return (*[slice(None)] * (dim % x.ndim), item)


_MODELS: dict[str, Any] = {
    "__getitem__": _getitem,
    "__setitem__": _setitem,
    "select": lambda recorder, x, dim, index: _getitem(recorder, x, _on_axis(x, dim, index)),
    "narrow": _narrow,
    "where": _where,
    "tensor": _tensor,
    "as_tensor": _tensor,
    "LongTensor": _typed(torch.int64),
    "FloatTensor": _typed(torch.float32),
    "new_tensor": lambda recorder, x, data, **options: _tensor(recorder, data, **_like(x, options)),
    "full": _full,
    "new_full": lambda recorder, x, size, value, **options: _full(recorder, size, value, **_like(x, options)),
    "full_like": lambda recorder, x, value, **options: _full(recorder, x.shape, value, **_like(x, options)),
}
