"""Calls that PyTorch carries out in C++ by reading a tensor directly, where stand-ins would not show it."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from anyorder import _torch
from anyorder._lowering.decomposing import possible_view
from anyorder._lowering.refusal import ReadsValues
from anyorder._tracing.log import NO_LOG, Log
from anyorder._tracing.recording.proxy import Proxy, holds_proxy

# Lists of at most this many positions become slices, which fuse with their neighbours.
_MOST_SLICES = 16
_STACK = "join the list of tensors with torch.stack"


def _shaped_like(x: Any) -> Any:
    return torch.empty((0,) * bool(x.ndim), dtype=x.dtype) if isinstance(x, Tensor) else x


def _from_data(data: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(data, Proxy):
        raise ReadsValues(_STACK)
    return NotImplemented


def _reads_second(x: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(arg, Tensor) or holds_proxy(arg) for arg in (*args, *kwargs.values())):
        raise ReadsValues
    return NotImplemented


def _is_whole_scalar(item: Any) -> bool:
    return isinstance(item, Tensor) and not item.ndim and item.dtype not in (torch.bool, torch.uint8)


def _axis_of(x: Tensor, index: tuple[Any, ...], position: int) -> int:
    def covered(items: tuple[Any, ...]) -> int:
        masks = [
            item for item in items if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)
        ]
        others = [item for item in items if item is not None and not isinstance(item, bool)]
        return len(others) + sum([mask.ndim - 1 for mask in masks])

    before = index[:position]
    return x.ndim - covered(index[position:]) if any(item is ... for item in before) else covered(before)


def _counts_rows(x: Tensor, item: Any, log: Log) -> bool:
    """Whether it is `torch.arange(len(x))`, as far as can be seen without waiting for a device."""
    if type(item) is not Tensor or _torch.is_recording() or _torch.transforms_active():
        return False
    with _torch.without_functions():
        is_list = item.is_cpu and item.dtype is torch.int64 and item.shape == x.shape[:1] and item.ndim == 1
        if not is_list:
            return False
        return bool(log.same(_is_count, item))


def _is_count(item: Tensor) -> bool:
    return torch.equal(item, torch.arange(len(item), device="cpu"))


def _from_each_row(x: Tensor, index: tuple[Any, ...]) -> Tensor | None:
    """`x[torch.arange(len(x)), *index]` as a gather, which shows that rows stay apart."""
    at = next((at for at, item in enumerate(index) if type(item) is not int), None)
    if at is None or not isinstance(index[at], Tensor) or len(index) >= x.ndim:
        return None
    places, rest = index[at], index[at + 1 :]
    if places.shape != x.shape[:1] or places.dtype is not torch.int64 or places.device != x.device:
        return None
    if not all(type(item) in (int, slice) for item in rest):
        return None
    x = x[(slice(None), *index[:at], slice(None), *rest)]
    places = torch.where(places < 0, places + x.shape[1], places).view(-1, *[1] * (x.ndim - 1))
    return x.gather(1, places.expand(-1, 1, *x.shape[2:])).squeeze(1)


def _getitem(x: Tensor, index: Any) -> Any:
    """A tensor of one integer selects, as a Python integer does."""
    index = index if type(index) is tuple else (index,)
    lists = [position for position, item in enumerate(index) if isinstance(item, (list, tuple))]
    if any(holds_proxy(index[position]) for position in lists):
        raise ReadsValues(_STACK)
    for position, item in enumerate(index):
        if type(item) is slice and Tensor in (type(item.start), type(item.stop)):  # Not traced, so constant.
            start, stop = [None if at is None else operator.index(at) for at in (item.start, item.stop)]
            return x[(*index[:position], slice(start, stop, item.step), *index[position + 1 :])]
        if _is_whole_scalar(item):
            picked = x[(*[slice(None)] * _axis_of(x, index, position), item[None])]
            picked = handle_torch_function(possible_view, [picked], picked, x)
            return picked[(*index[:position], 0, *index[position + 1 :])]
    log = next((each.recorder.log for each in (x, *index) if type(each) is Proxy), NO_LOG)
    if index and _counts_rows(x, index[0], log) and (own := _from_each_row(x, index[1:])) is not None:
        return own
    if len(lists) == 1 and len(index) > 1 and not any(isinstance(item, (Tensor, int)) for item in index):
        places, axis = index[lists[0]], _axis_of(x, index, lists[0])
        if 0 < len(places) <= _MOST_SLICES and all(type(place) is int for place in places):
            picked = torch.stack([x.select(axis, place) for place in places], axis)
            return picked[(*index[: lists[0]], slice(None), *index[lists[0] + 1 :])]
    return NotImplemented


def _setitem(x: Tensor, index: Any, value: Any) -> Any:
    items = (*(index if type(index) is tuple else (index,)), value)
    if any(isinstance(item, (list, tuple)) and holds_proxy(item) for item in items):
        raise ReadsValues(_STACK)
    index = items[:-1]
    scalars = [position for position, item in enumerate(index) if _is_whole_scalar(item)]
    others = [item for item in index if not _is_whole_scalar(item)]
    if not scalars or not all(item is None or item is ... or type(item) in (int, slice) for item in others):
        return NotImplemented
    if not isinstance(x, Proxy):  # A real view of it would not pass on a write that is only recorded.
        with _torch.without_functions():
            x = next(item for item in items if isinstance(item, Proxy)).recorder.take_over(x)
    x = x.movedim([_axis_of(x, index, position) for position in scalars], list(range(len(scalars))))
    part = x[(*[slice(None)] * len(scalars), *others)]
    part[tuple([index[at][None] for at in scalars])] = (
        value.to(x.dtype) if isinstance(value, Tensor) else value
    )
    return None


def _name_of_type(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if args or kwargs else torch.empty(0, dtype=x.dtype, device=x.device).type()


def _to_cuda(x: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    target = torch.device("cuda", device) if type(device) is int else device or "cuda"
    return x.to(target, non_blocking=non_blocking, **options)


def _made_alike(restate: Callable[[Tensor, Proxy], Tensor]) -> Callable[..., Any]:
    """An outside tensor that takes only a proxy's type or shape stays outside."""

    def respell(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_plain = len(args) == 1 and not kwargs and isinstance(args[0], Proxy) and not isinstance(x, Proxy)
        return restate(x, args[0]) if is_plain else NotImplemented

    return respell


def _reshaped_in_place(view: Callable[..., Any]) -> Callable[..., Any]:
    """The proxy comes to stand for the view. That will not do for one that also stands for something else."""

    def respell(x: Any, *args: Any, **kwargs: Any) -> Any:
        if type(x) is not Proxy or x.is_standing_in:
            return NotImplemented
        result = view(x, *args, **kwargs)
        x.slot, x.spec = result.slot, result.spec
        return x

    return respell


# Each gives the call's result by other calls, which are recorded, or NotImplemented if it needs none.
RESPELLINGS: dict[Any, Callable[..., Any]] = {
    Tensor.__getitem__: _getitem,
    Tensor.__setitem__: _setitem,
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray), _from_data),
    Tensor.new_tensor: lambda x, data, **options: _from_data(data),
    **dict.fromkeys((torch.tensor_split, Tensor.tensor_split, Tensor.new), _reads_second),
    **dict.fromkeys((Tensor.to, Tensor.type_as), _made_alike(lambda x, like: x.to(like.device, like.dtype))),
    Tensor.type: _name_of_type,
    Tensor.cuda: _to_cuda,
    **{
        getattr(Tensor, f"{name}_"): _reshaped_in_place(getattr(Tensor, name))
        for name in ("squeeze", "unsqueeze", "transpose", "t")
    },
    Tensor.view_as: _made_alike(lambda x, like: x.view(like.shape)),
    Tensor.reshape_as: _made_alike(lambda x, like: x.reshape(like.shape)),
}
ANSWERS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(Tensor, name).__get__: getattr(Proxy, name).fget
        for name in ("shape", "ndim", "dtype", "itemsize", "device", "is_cpu", "is_cuda", "is_meta", "is_mps")
    },
    **{
        getattr(Tensor, name): getattr(Proxy, name)
        for name in ("size", "dim", "__len__", "element_size", "get_device")
    },
    **{
        getattr(owner, name): getattr(Proxy, name)
        for owner in (torch, Tensor)
        for name in ("numel", "is_floating_point", "is_complex")
    },
    torch.result_type: lambda *args: torch.result_type(*map(_shaped_like, args)),
}
