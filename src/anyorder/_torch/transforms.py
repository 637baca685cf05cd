"""`torch.func`, and the older vmap behind `is_grads_batched`."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyorder._torch.names import needed, optional

TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"
transforms_active: Callable[[], bool] = needed("torch._C._are_functorch_transforms_active", lambda: True)
outside_transforms = needed(
    "torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack", contextlib.nullcontext
)
vmap_impl = needed("torch._functorch.vmap.vmap_impl")
grad_impl = needed("torch._functorch.eager_transforms.grad_impl")
grad_and_value_impl = needed("torch._functorch.eager_transforms.grad_and_value_impl")
_levels = needed("torch._C._functorch.get_interpreter_stack", tuple)
_interpreters = optional("torch._functorch.pyfunctorch.retrieve_all_functorch_interpreters", tuple)
_unwrap_if_dead = optional("torch._C._functorch.unwrap_if_dead", None)

is_legacy_batched: Callable[[Tensor], bool] = needed(
    "torch._C._functorch.is_legacy_batchedtensor", lambda _: False
)
_enter_legacy_vmap = needed("torch._C._vmapmode_increment_nesting")
_leave_legacy_vmap = needed("torch._C._vmapmode_decrement_nesting")
_remove_batch_dim: Callable[..., Tensor] = needed("torch._remove_batch_dim")
_add_batch_dim: Callable[..., Tensor] = needed("torch._add_batch_dim")


def alive(tensor: Tensor) -> Tensor:
    """A tensor that outlives its `torch.func` transform keeps a wrapper, which has no storage."""
    return tensor if _unwrap_if_dead is None else _unwrap_if_dead(tensor)


def quick_apply(function: type[torch.autograd.Function], first: object, *tensors: Tensor | None) -> Any:
    """`function.apply`, less the binding of default arguments, which costs more than a small kernel."""
    if _unwrap_if_dead is None or transforms_active():
        return function.apply(first, *tensors)
    unwrapped = [tensor if tensor is None else _unwrap_if_dead(tensor) for tensor in tensors]
    return bare_apply(function)(first, *unwrapped)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`quick_apply`, for tensors that are known to have no transform's wrapper."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def mapped_size() -> int:
    """The product of the sizes of the calls of `torch.func.vmap` that enclose this one."""
    return math.prod(level.batch_size() for level in _interpreters() if hasattr(level, "batch_size"))


def running_transforms() -> set[str]:
    """The kinds of `torch.func` transform that enclose this call: Grad, Jvp, Vmap or Functionalize."""
    return {level.key().name for level in _levels() or ()}


def arguments_of_jacrev(made: Any) -> list[Any]:
    """The function, `argnums` and `has_aux` that `torch.func.jacrev` made this function from."""
    cells = dict(zip(made.__code__.co_freevars, made.__closure__, strict=True))
    return [cells[name].cell_contents for name in ("func", "argnums", "has_aux")]


def legacy_vmap_depth() -> int:
    """How many calls of the old vmap enclose this one."""
    depth: int = _enter_legacy_vmap()
    _leave_legacy_vmap()
    return depth - 1


def legacy_unbatch(tensor: Tensor, level: int) -> Tensor:
    """The old vmap's axis of that level comes first, with size 1 if the tensor lacks it."""
    return _remove_batch_dim(tensor, level, 1, 0)


def legacy_batch(tensor: Tensor, level: int) -> Tensor:
    return _add_batch_dim(tensor, 0, level)
