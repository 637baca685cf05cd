"""The two ops of the core that ATen lacks. Their kernels serve stand-ins, and work before a launch."""

from collections.abc import Callable

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("anyorder", "FRAGMENT")
_LIBRARY.define("recur(Tensor x, Tensor addend, int dim, bool reverse) -> Tensor")
_LIBRARY.define("with_history(Tensor x, Tensor history) -> Tensor")


def _recur(factors: Tensor, addends: Tensor, dim: int, reverse: bool) -> Tensor:
    """h[i] = factors[i] h[i-1] + addends[i], by doubling the span that each element covers."""
    a, h = [(x.flip(dim) if reverse else x.clone()).movedim(dim, 0) for x in (factors, addends)]
    span = 1
    while span < len(h):
        h = torch.cat([h[:span], a[span:] * h[:-span] + h[span:]])
        a, span = torch.cat([a[:span], a[span:] * a[:-span]]), 2 * span
    h = h.movedim(0, dim)
    return (h.flip(dim) if reverse else h).contiguous()


def with_history(x: Tensor, history: Tensor) -> Tensor:
    """One value, with the derivatives of another."""
    return x.detach() + torch.where(history.isfinite(), history - history.detach(), 0).to(x.dtype)


_LIBRARY.impl("recur", _recur, "CompositeImplicitAutograd")
_LIBRARY.impl("with_history", with_history, "CompositeImplicitAutograd")

recur: Callable[[Tensor, Tensor, int, bool], Tensor] = torch.ops.anyorder.recur.default
