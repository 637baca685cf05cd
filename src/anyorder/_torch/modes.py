"""Dispatch modes, function modes and autocast: which are on, and how to get out of their sight."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from anyorder._torch.names import missing, needed, optional
from anyorder._torch.transforms import transforms_active

count_dispatch_modes: Callable[[], int] = needed("torch._C._len_torch_dispatch_stack", int)
_is_any_autocast_enabled: Callable[[], bool] = optional("torch._C._is_any_autocast_enabled", lambda: True)
below_autograd = needed("torch._C._AutoDispatchBelowAutograd", torch.no_grad)
without_functions = without_torch_function = needed("torch._C.DisableTorchFunction", contextlib.nullcontext)
without_autocast = needed("torch._C._DisableAutocast", contextlib.nullcontext)

_DispatchMode: Any = needed("torch.utils._python_dispatch.TorchDispatchMode", object)
_TRACERS = needed("torch._C._TorchDispatchModeKey.FAKE"), needed("torch._C._TorchDispatchModeKey.PROXY")
_dispatch_mode_at = needed("torch._C._get_dispatch_mode", lambda _: None)
_dispatch_modes = optional("torch.utils._python_dispatch._get_current_dispatch_mode_stack", tuple)
_count_early_modes = needed("torch._ops._len_torch_dispatch_stack_pre_dispatch", int)
_without_dispatch_modes = needed("torch.utils._python_dispatch._disable_current_modes")

_count_function_modes = needed("torch._C._len_torch_function_stack", int)
_function_mode_at = needed("torch._C._get_function_stack_at")
_pop_function_mode = needed("torch._C._pop_torch_function_stack")
_push_function_mode = needed("torch._C._push_on_torch_function_stack")
_with_functions = needed("torch._C._EnableTorchFunction", contextlib.nullcontext)

_force_keys = needed("torch._C._ForceDispatchKeyGuard", None)
_KeySet = needed("torch._C.DispatchKeySet")
_BACKEND_SELECT = needed("torch._C.DispatchKey.BackendSelect")
_IN_PLACE_OR_VIEW = needed("torch._C.DispatchKey.ADInplaceOrView")
_UNDEFINED = needed("torch._C.DispatchKey.Undefined")


@functools.cache
def _keys_of_a_new_thread() -> tuple[object, object]:
    """Those that are included, and those that are excluded."""
    return _KeySet(_BACKEND_SELECT).add(_IN_PLACE_OR_VIEW), _KeySet(_UNDEFINED)


def _is_any_autocast_enabled_with_mps() -> bool:
    return _is_any_autocast_enabled() or torch.is_autocast_enabled("mps")


# PyTorch's own answer leaves MPS out.
is_any_autocast_enabled = (
    _is_any_autocast_enabled_with_mps if torch.backends.mps.is_built() else _is_any_autocast_enabled
)


def is_recording() -> bool:
    """Whether ops are being traced or faked, so that values cannot be read and sizes may be symbols."""
    return count_dispatch_modes() > 0 and any(_dispatch_mode_at(key) for key in _TRACERS)


class QuickDispatchMode(_DispatchMode):  # type: ignore[misc]
    """A mode that does not import Dynamo, which takes seconds, only to tell it to stay out."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """As on a new thread: no mode, transform, tracer or autocast sees the ops in this block."""
    with (
        _without_function_modes(),
        _with_functions(),
        _without_dispatch_modes() if _has_dispatch_modes() else contextlib.nullcontext(),
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext(),
        contextlib.nullcontext() if missing else _force_keys(*_keys_of_a_new_thread()),
        without_autocast(),
    ):
        yield


@contextlib.contextmanager
def _without_function_modes() -> Iterator[None]:
    """Switching them off would also silence a mode that is entered within the block."""
    modes = [_pop_function_mode() for _ in range(_count_function_modes())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _push_function_mode(mode)


def function_modes() -> list[Any]:
    return [_function_mode_at(at) for at in range(_count_function_modes())]


def _has_dispatch_modes() -> bool:
    return bool(count_dispatch_modes() or _count_early_modes())


def any_in_any_sample(tensor: Tensor) -> bool:
    """Whether any element is not zero, in any of the samples that `vmap` hides."""
    if type(tensor) is Tensor and not (count_dispatch_modes() or transforms_active()):
        return bool(tensor.any())
    with undisturbed():
        return bool(torch.func.debug_unwrap(tensor).any())


def flop_registries() -> list[dict[Any, Any]]:
    """The formulas of each `FlopCounterMode` that is running."""
    counters: list[Any] = [getattr(mode, "counter", None) for mode in _dispatch_modes()]
    return [counter.flop_registry for counter in counters if hasattr(counter, "flop_registry")]
