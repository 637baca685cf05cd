"""Calls of PyTorch on a number that changes: they select a step, fill one, or compute with it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._loops import numbers
from anyorder._loops.formulas import NUMBERS
from anyorder._loops.numbers import Varying, class_of, is_number, is_steady, pinned
from anyorder._loops.recording import LoopRecorder
from anyorder._loops.tables import Tables, position_in
from anyorder._loops.verdicts import Learnt, MayRaise
from anyorder._lowering.decomposing import possible_view
from anyorder._lowering.operators import KEEP
from anyorder._lowering.tape import mapped
from anyorder._tracing.recording.proxy import Proxy
from anyorder._tracing.recording.recorder import as_one_call

_ARITHMETIC = "add sub mul div truediv floordiv mod pow remainder eq ne lt le gt ge and or xor".split()  # noqa: SIM905
_TAKE_BOUNDS = {"clamp", "clamp_", "clip"}  # Both are numbers, or both are tensors.
# These give the same for a number as for a tensor of no axes, in the type that they compute in.
_TAKE_NUMBERS = {
    *[form.format(name) for name in _ARITHMETIC for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")],
    *("clamp_min", "clamp_max", "lerp", "masked_fill", "masked_fill_", "fill_"),
    *_TAKE_BOUNDS,
}
_MOST_LAGS = 64  # Each is a carry.
_SHIFTS = {"add": operator.add, "radd": operator.add, "sub": operator.sub}
_ALL = slice(None)


def holds_varying(items: Any, depth: int = 3) -> bool:
    for item in items:
        cls = type(item)
        if cls is Varying or (cls is slice and Varying in map(type, (item.start, item.stop, item.step))):
            return True
        is_nested = depth and (cls is tuple or cls is list)
        if is_nested and (holds_varying(item, depth - 1) if len(item) <= 16 else Varying in map(type, item)):
            return True
    return False


def _as_at_first(value: Any, reason: str) -> Any:
    if type(value) is slice:
        return slice(*[pinned(each, reason) for each in (value.start, value.stop, value.step)])
    if type(value) in (tuple, list):
        return type(value)([_as_at_first(each, reason) for each in value])
    return pinned(value, reason)


class Indexing:
    """Each method stands for the PyTorch function of its name, and may give NotImplemented."""

    def __init__(self, recorder: LoopRecorder, tables: Tables) -> None:
        self._recorder, self._tables = recorder, tables

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name in _TAKE_NUMBERS:
            result = self._compute(function, args, kwargs)
        else:
            try:
                result = _MODELS[name](self, *args, **kwargs) if name in _MODELS else NotImplemented
            except TypeError as error:
                if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                    raise
                result = NotImplemented  # A spelling that the model does not know.
        if result is not NotImplemented:
            return result
        reason = f"passes the index, or another number that changes, to {name}"
        if name in ("__getitem__", "__setitem__"):
            reason = "takes a slice whose length changes with the index, or selects by the index and a mask"
        return function(
            *_as_at_first(args, reason), **{k: _as_at_first(v, reason) for k, v in kwargs.items()}
        )

    def _compute(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensor = next((arg for arg in args if issubclass(type(arg), Tensor)), None)
        # PyTorch combines a number with half precision in float32.
        if tensor is None or type(kwargs.get("alpha")) is Varying or tensor.dtype in _HALF:
            return NotImplemented

        def operand(value: Any) -> Any:
            if type(value) is not Varying and not (
                function.__name__ in _TAKE_BOUNDS and type(value) in NUMBERS
            ):
                return value
            dtype = tensor.dtype
            if not (dtype.is_floating_point or dtype.is_complex):
                dtype = torch.result_type(tensor, class_of(value)(1))
            number = self._recorder.tensor_of(value, dtype)
            return number.cpu() if tensor.is_cpu and not number.is_cpu else number

        return function(*map(operand, args), **{name: operand(value) for name, value in kwargs.items()})

    def tensor(self, data: Any, dtype: Any = None, device: Any = None) -> Any:
        """Of one number or a list of them, which may be in lists of one."""
        axes = 0
        while type(data) in (list, tuple) and len(data) == 1:
            data, axes = data[0], axes + 1
        if type(data) in (list, tuple) and all(map(is_number, data)):
            data, like = tuple(data), [class_of(number)(1) for number in data]
        elif is_number(data):
            like = class_of(data)(1)
        else:
            return NotImplemented
        device = device or torch.get_default_device()
        with _torch.without_functions():
            sample = torch.tensor(like, dtype=dtype, device=device)
            shape, dtype, device = sample.shape, sample.dtype, sample.device
        return self._recorder.tensor_of(data, dtype).reshape((*[1] * axes, *shape)).to(device, copy=True)

    def full(self, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
        if holds_varying([size]):
            return NotImplemented
        dtype = dtype or torch.full((), class_of(fill_value)(1)).dtype
        return self.tensor(fill_value, dtype, device).expand(size).clone()

    def where(self, condition: Any, input: Any, other: Any) -> Any:
        if not issubclass(type(condition), Tensor) or is_number(input) == is_number(other):
            return NotImplemented
        if is_number(input):
            return self._compute(lambda x, number: torch.where(condition, number, x), (other, input), {})
        return self._compute(lambda x, number: torch.where(condition, x, number), (input, other), {})

    def get(self, x: Tensor, index: Any) -> Any:
        items = self._by_axis(x, index)
        if items is None:
            return NotImplemented
        for at, (axis, listed) in enumerate(items):
            if type(listed) is list:  # x[:, [t]]
                first = position_in(self._recorder, listed[0], x.shape[axis or 0])
                window = [slice(first, first + 1) if i == at else item for i, (_, item) in enumerate(items)]
                return self.get(x, tuple(window)).clone()
        if self._recorder.is_traced(x) or any(numbers.is_traced(item) for _, item in items):
            return self._get_by_tensors(x, items)
        found = self._located(x, items)
        if found is None:
            return NotImplemented
        fixed, axis, position, width, rest = found
        own = self._recorder.lessons.filled.get(id(x), (axis, width))[1]
        if own is None and width is not None:
            step = self._window(x, fixed, axis, position, width)
        else:
            step = self._tables.of_tensor(x, fixed, axis, width).get(position)
            self._note_index(x, step, position)
        if holds_varying(rest):
            return self.call(Tensor.__getitem__, (step, rest), {})
        return step[rest] if rest or torch.is_grad_enabled() != self._recorder.has_gradients else step

    def _window(self, x: Tensor, fixed: dict[int, Varying], axis: int, position: Any, width: int) -> Tensor:
        """Of a tensor that is filled a slice at a time."""
        if width > _MOST_LAGS:
            raise self._tables.as_one_carry(x, axis)
        table = self._tables.of_tensor(x, fixed, axis, None)
        if width == 1:
            return table.get(position).unsqueeze(table.source.axis)
        window = torch.stack([table.get(position + at, True) for at in range(width)], table.source.axis)
        self._recorder.record(KEEP, (window,), {})
        return window

    def _note_index(self, x: Tensor, step: Any, position: Varying) -> None:
        """An item of `torch.arange(T)` selects as an int does. As data, it would cost far more."""
        recorder = self._recorder
        is_vector = step.spec == ((), torch.int64) and x.ndim == 1 and recorder.device.type == "cpu"
        if (
            is_vector
            and not recorder.is_made(x)
            and torch.func.debug_unwrap(x) is x
            and id(x) not in recorder.lessons.filled
        ):
            recorder.indices[step.slot] = lambda: self._tables.of_list(self._tables.listed(x)).get(position)

    def follow_index(self, name: str, args: Sequence[Any], result: Any) -> None:
        """As in `t - 1`."""
        indices, function = self._recorder.indices, _SHIFTS.get(name.strip("_"))
        if (
            function
            and result is not args[0]
            and tuple(map(type, args)) == (Proxy, int)
            and args[0].slot in indices
        ):
            index, by = indices[args[0].slot], args[1]
            indices[result.slot] = lambda: function(index(), by)

    def with_known_indices(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments of a subscript, with numbers for the indices that are known beforehand."""
        recorder = self._recorder
        if len(args) < 2 or not issubclass(type(args[0]), Tensor) or recorder.is_traced(args[0]):
            return args
        index = args[1] if type(args[1]) is tuple else (args[1],)
        others = [x for x in index if x is not None and x is not ... and type(x) not in (int, slice, Varying)]
        if len(others) != 1 or type(others[0]) is not Proxy or others[0].slot not in recorder.indices:
            return args
        number = recorder.indices[others[0].slot]()
        return args[0], tuple([number if item is others[0] else item for item in index]), *args[2:]

    def set(self, x: Tensor, index: Any, value: Any) -> Any:
        recorder = self._recorder
        value = self.tensor(value, x.dtype, x.device) if type(value) is Varying else value
        if not holds_varying([index]) and id(x) not in recorder.lessons.filled:
            return x.__setitem__(index, value)
        items = self._by_axis(x, index)
        if items is None or any(type(item) is list for _, item in items):
            return NotImplemented
        is_own = recorder.is_traced(x) or recorder.is_made(x)
        if type(x) is Proxy and x.slot in recorder.starts:  # A first step made it, so it seemed a state.
            x, is_own = recorder.starts[x.slot], False
        traced = [axis for axis, item in items if numbers.is_traced(item)]
        if traced and not is_own:
            raise self._tables.as_one_carry(x, traced[0] or 0)
        if is_own:
            if any(type(item) is slice and holds_varying([item]) for _, item in items):
                return NotImplemented
            return x.__setitem__(tuple([self._as_index(item) for _, item in items]), value)
        found = self._located(x, items)
        if found is None:
            return NotImplemented
        fixed, axis, position, width, rest = found
        if id(x) not in recorder.lessons.filled:
            recorder.lessons.filled[id(x)] = axis, None if width == 1 else width
            if id(x) in map(id, (*recorder.selected, *recorder.starts.values())):
                raise Learnt
        table = self._tables.of_tensor(x, fixed, axis, None if width == 1 else width)
        if width == 1:
            view = table.get(position) if rest else None
            if view is not None:
                return self.set(view.unsqueeze(table.source.axis), rest, value)
            shape = list(table.spec.shape or ())
            shape.insert(table.source.axis, 1)
            if issubclass(type(value), Tensor):
                value = value[(0,) * max(value.ndim - len(shape), 0)].expand(shape).squeeze(table.source.axis)
        if holds_varying(rest):
            return self.set(table.get(position), rest, value)
        return table.set(position, rest, value)

    def _as_index(self, item: Any) -> Any:
        return self._recorder.tensor_of(item, torch.int64) if type(item) is Varying else item

    def _get_by_tensors(self, x: Tensor, items: list[tuple[int | None, Any]]) -> Any:
        index = []
        for axis, item in items:
            if type(item) is slice and holds_varying([item]):
                window = self._window_of(item, x.shape[axis or 0])
                if window is None:
                    return NotImplemented
                places = self._as_index(window[0]) + torch.arange(window[1], device=x.device)
                x, item = as_one_call(possible_view, x.index_select(axis or 0, places), x), _ALL
            index.append(self._as_index(item))
        return x[tuple(index)]

    def _by_axis(self, x: Tensor, index: Any) -> list[tuple[int | None, Any]] | None:
        """Each item with the axis that it selects on, and the ellipsis spelled out."""
        index = index if type(index) is tuple else (index,)
        for item in index:
            is_mask = issubclass(type(item), Tensor) and item.dtype in (torch.bool, torch.uint8)
            is_listed = type(item) is list and (
                len(item) != 1 or not _is_whole(item[0]) or numbers.is_traced(item[0])
            )
            is_number_ = is_number(item) and not _is_whole(item)
            if is_mask or is_listed or is_number_ or type(item) is tuple or sum(x is ... for x in index) > 1:
                return None
        if (
            any(type(x) is list for x in index)
            and sum(type(x) is not slice and x is not ... for x in index) > 1
        ):
            return None
        covered = sum([item is not None and item is not ... for item in index])
        if covered > x.ndim:
            raise MayRaise("gives a tensor more indices than it has axes")
        spelled = [
            each for item in index for each in ([_ALL] * (x.ndim - covered) if item is ... else [item])
        ]
        axes = iter(range(x.ndim))
        return [(None if item is None else next(axes), item) for item in spelled]

    def _window_of(self, item: slice, size: int) -> tuple[Varying, int] | None:
        if item.start is None or item.stop is None or item.step is not None:
            return None
        if not all(_is_whole(end) and not numbers.is_traced(end) for end in (item.start, item.stop)):
            return None
        reason = "takes a slice whose length changes with the index", "take one of a fixed length"
        width = int(pinned(item.stop - item.start, *reason))
        cut = "takes a slice that the tensor's end cuts short", "pad the tensor"
        if width < 1 or not (pinned(item.start >= 0, *cut) and pinned(item.stop <= size, *cut)):
            return None
        return position_in(self._recorder, item.start, size, width), width

    def _located(self, x: Tensor, items: list[tuple[int | None, Any]]) -> tuple[Any, ...] | None:
        """The fixed positions, the axis of time, the position and width on it, and the other indices."""
        changing = [axis for axis, item in items if holds_varying([item])]
        moving = [axis for axis, item in items if axis in changing and not _is_steady(item)]
        axis = self._recorder.lessons.filled.get(id(x), [*moving, *changing, None])[0]
        item = next((item for each, item in items if each == axis), None)
        found: tuple[Varying, int | None] | None
        if type(item) is slice:
            found = self._window_of(item, x.shape[axis or 0])
        else:
            found = (position_in(self._recorder, item, x.shape[axis or 0]), None) if _is_whole(item) else None
        if found is None:
            return None
        fixed, rest = {}, []
        for each, other in items:
            if each == axis:
                rest += [_ALL] * (found[1] is not None)
            elif each is not None and _is_whole(other) and is_steady(other):
                fixed[each] = position_in(self._recorder, other, x.shape[each])
            else:
                rest.append(other)
        while rest and type(rest[-1]) is slice and not holds_varying(rest[-1:]) and rest[-1] == _ALL:
            rest.pop()
        return fixed, axis, *found, tuple(rest)

    def select(self, x: Tensor, dim: Any, index: Any) -> Any:
        if type(dim) is not int or not -x.ndim <= dim < x.ndim:
            return NotImplemented
        return self.get(x, (*[_ALL] * (dim % x.ndim), index))


_HALF = (torch.float16, torch.bfloat16)


def _is_whole(item: Any) -> bool:
    return is_number(item) and issubclass(class_of(item), Integral) and class_of(item) is not bool


def _is_steady(item: Any) -> bool:
    ends: list[Any] = []
    mapped([item.start, item.stop] if type(item) is slice else item, Varying, ends.append)
    return all(map(is_steady, ends))


def _like(x: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    return {"dtype": options.pop("dtype", None) or x.dtype, "device": x.device, **options}


def _typed(dtype: torch.dtype) -> Any:
    """Given a number that is in no list, these classes take it for a size."""
    return lambda self, data: self.tensor(data, dtype, "cpu") if type(data) is list else NotImplemented


_MODELS: dict[str, Any] = {
    "__getitem__": Indexing.get,
    "__setitem__": Indexing.set,
    "select": Indexing.select,
    "narrow": lambda self, x, dim, start, length: self.select(x, dim, slice(start, start + length)),
    "where": Indexing.where,
    "tensor": Indexing.tensor,
    "as_tensor": Indexing.tensor,
    "LongTensor": _typed(torch.int64),
    "FloatTensor": _typed(torch.float32),
    "new_tensor": lambda self, x, data, **options: self.tensor(data, **_like(x, options)),
    "full": Indexing.full,
    "new_full": lambda self, x, size, value, **options: self.full(size, value, **_like(x, options)),
    "full_like": lambda self, x, value, **options: self.full(x.shape, value, **_like(x, options)),
}
