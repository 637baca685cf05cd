"""What a tensor keeps to itself: its version, its base and its memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder._torch.names import needed, optional

needed("torch.Tensor._version")
needed("torch.Tensor._base")
# Unlike `as_subclass`, this dispatches no operator that a mode or a transform could see.
make_tensor_subclass: Callable[[type, Tensor], Any] = needed("torch.Tensor._make_subclass")
_is_alias_of: Callable[[Tensor, Tensor], bool] = needed("torch._C._is_alias_of")
_TensorGuards = optional("torch._C._dynamo.guards.TensorGuards", None)
# What Inductor's code calls. It skips the dispatcher, and so takes half as long.
empty_on_cpu: Callable[..., Tensor] = optional(
    "torch._C._dynamo.guards._empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)
_use_count = optional("torch._C._storage_Use_Count", None)
COUNTS_HOLDERS = _use_count is not None and hasattr(torch.UntypedStorage, "_cdata")


def _copy_in_turn(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


copy_each = optional("torch._foreach_copy_", _copy_in_turn)


def version_of(tensor: Tensor) -> int:
    """How often it has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(view: Tensor) -> Tensor | None:
    return getattr(view, "_base", None)


def share_memory(x: Tensor, y: Tensor) -> bool:
    return x is y or (x.layout is y.layout is torch.strided and _is_alias_of(x, y))


def is_borrowed(tensor: Tensor) -> bool:
    """Whether its memory is a NumPy array's or a buffer's, which others may read."""
    return type(tensor) is Tensor and not tensor.is_sparse and not tensor.untyped_storage().resizable()


def is_zero_tensor(tensor: Tensor) -> bool:
    """Nested forward mode passes these. They have no memory behind them."""
    return bool(getattr(tensor, "_is_zerotensor", bool)())


def likeness_test(tensors: Sequence[Tensor | None]) -> Callable[..., bool]:
    """Tells whether other tensors have the same types, dispatch keys, dtypes, devices, shapes and strides."""
    last = {id(tensor): position for position, tensor in enumerate(tensors) if tensor is not None}
    if len(last) < len(tensors):  # Dynamo's guards refuse None, and a tensor that comes twice.
        places, is_alike = list(last.values()), likeness_test([tensors[at] for at in last.values()])
        others = [(at, last.get(id(tensor))) for at, tensor in enumerate(tensors) if at not in places]

        def test(*xs: Tensor | None) -> bool:
            for at, twin in others:
                if xs[at] is not (twin if twin is None else xs[twin]):
                    return False
            return is_alike(*map(xs.__getitem__, places))

        return test
    try:
        guards = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    except TypeError:  # It is missing, or takes other arguments.
        return lambda *_: False
    return guards.check  # type: ignore[no-any-return]


def count_holders(storage: torch.UntypedStorage) -> int:
    """Those in C++, such as tensors. Only if `COUNTS_HOLDERS`."""
    return _use_count(storage._cdata)  # type: ignore[no-any-return]
