"""Dual levels and tangents."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.autograd import forward_ad

from anyorder._torch.names import needed

needed("torch.autograd.forward_ad._current_level")
is_forward_grad_enabled: Callable[[], bool] = needed("torch._C._is_fwd_grad_enabled", lambda: True)
_enable_tangents = needed("torch.autograd.forward_ad._set_fwd_grad_enabled", None)


def forward_mode_active() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def tangent_as(tangent: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """PyTorch gives a float32 scalar a float64 tangent once it has met a Python number.

    Outer forward levels must see the cast. Where they cannot, it is left undone, and the launch refuses it.
    """
    if tangent is None or tangent.dtype is dtype or _enable_tangents is None:
        return tangent
    with _enable_tangents(True):
        return tangent.to(dtype)


def has_tangent(tensor: Tensor) -> bool:
    """Within a Function's forward, where tangents are hidden."""
    if _enable_tangents is None:
        return True
    with _enable_tangents(True):
        return tensor.is_floating_point() and forward_ad.unpack_dual(tensor).tangent is not None


@contextlib.contextmanager
def at_dual_level(is_open: bool) -> Iterator[None]:
    """A graph opens `dual_level` without telling Python, so a scan would not look for tangents."""
    if not is_open or forward_mode_active():
        yield
        return
    forward_ad._current_level = 0
    try:
        yield
    finally:
        forward_ad._current_level = -1
