"""What stands between a call and its kernel, and so may change what a recording would find."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from anyorder._torch.forward_mode import forward_mode_active, is_forward_grad_enabled
from anyorder._torch.modes import count_dispatch_modes, function_modes
from anyorder._torch.names import optional
from anyorder._torch.operators import DISABLED_TORCH_FUNCTION
from anyorder._torch.torchscript import tracing_state
from anyorder._torch.transforms import running_transforms, transforms_active

_are_functions_on: Callable[[], bool] = optional("torch._C._is_torch_function_enabled", bool)
_has_function_modes: Callable[[], bool] = optional("torch._C._is_torch_function_mode_enabled", lambda: True)
_DeviceContext = optional("torch.utils._device.DeviceContext", None)


def interposed() -> tuple[Any, ...] | None:
    """As data, the default device and the transforms. None under a tracer or any other mode."""
    if count_dispatch_modes() or tracing_state() or not _are_functions_on():
        return None
    modes = function_modes() if _has_function_modes() else ()
    if modes and any(type(mode) is not _DeviceContext for mode in modes):
        return None
    return (
        modes and [mode.device for mode in modes],
        transforms_active() and running_transforms(),
        forward_mode_active(),
        is_forward_grad_enabled(),
    )


def has_no_function_override(cls: type[Tensor]) -> bool:
    return cls is Tensor or cls.__torch_function__ is DISABLED_TORCH_FUNCTION
