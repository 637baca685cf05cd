"""Fetches what a launch saved, and objects to a change in place only where the loop's backward would."""

from collections.abc import Callable, Container
from typing import Any

from torch import Tensor

from anyorder import _torch

_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: "
    "a scan's weight, state or input has changed since its forward pass"
)


def saved_tensors(ctx: Any) -> tuple[Tensor, ...]:
    """Layers save pieces of their weights and states, for which PyTorch's error speaks only of views."""
    try:
        return ctx.saved_tensors  # type: ignore[no-any-return]
    except RuntimeError as error:
        if "is a view and its base" not in str(error):
            raise
        raise RuntimeError(_CHANGED) from error


def saved_despite_changes(
    ctx: Any, operands: int, needed: Callable[..., Container[int]], *args: Any
) -> tuple[Tensor, ...]:
    """An operand may have changed if this backward does not need it, as when it serves only an unused result.

    `needed(ctx, *args)` gives the positions of those that it does need. It is called only after a change.
    """
    if not ctx.changed:
        try:
            return ctx.saved_tensors  # type: ignore[no-any-return]
        except RuntimeError as error:
            if "inplace" not in str(error):
                raise
    changed, kept = [*ctx.changed, *_torch.changed_since_saved(ctx, operands)], needed(ctx, *args)
    if any(position in kept for position in ctx.changed):
        raise RuntimeError(_CHANGED)
    if not any(position in kept for position in changed):
        for position in changed[len(ctx.changed) :]:
            _torch.excuse_change(ctx, position)
        ctx.changed = changed
    return saved_tensors(ctx)
