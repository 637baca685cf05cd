"""A fused step never applies its `autograd.Function`s, so each launch tells a penalty's audit of them."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._tracing.purity.inert import ATOMS


class _Like(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    needs_gradient: bool

    def sample(self, generator: torch.Generator, device: torch.device) -> Tensor:
        if not self.dtype.is_floating_point:
            return torch.zeros(self.shape, dtype=self.dtype, device=device)
        values = torch.randn(self.shape, generator=generator, device="cpu")
        return values.to(device, self.dtype).requires_grad_(self.needs_gradient)


def announcement(
    function: type, args: Sequence[Any], needs: Sequence[bool], device: torch.device
) -> Callable[[Any], None]:
    """A check before a launch. Since it is cached, it holds no tensor, and none of the user's objects."""
    likes = [
        _Like(tuple(x.shape), x.dtype, need) if isinstance(x, Tensor) else x if type(x) in ATOMS else None
        for x, need in zip(args, needs, strict=True)
    ]
    return functools.partial(_announce, weakref.ref(function), likes, device)


def _announce(function: Callable[[], Any], likes: list[Any], device: torch.device, given: Any) -> None:
    show = _torch.observer_of(function(), None)
    if show is not None:
        generator = torch.Generator().manual_seed(0)
        show([x.sample(generator, device) if isinstance(x, _Like) else x for x in likes])
