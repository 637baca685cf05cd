"""The plain loop, with lengths and resets as the manual defines them. It uses nothing of anyorder's."""

import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten


def plain_loop(
    step, init, xs, *, carry_axes, output_axes, reverse=False, lengths=None, reset=None, reset_state=None
):
    inputs, structure = tree_flatten(xs)
    slices = list(zip(*[x.unbind() for x in inputs], strict=True))
    carry, ys = init, [None] * len(slices)
    for t in reversed(range(len(slices))) if reverse else range(len(slices)):
        entering = carry
        if reset is not None:
            fresh = tree_map(torch.zeros_like, carry) if reset_state is None else reset_state
            entering = _by_row(_cut_before(t, reset, lengths, reverse), carry_axes, fresh, carry)
        leaving, y = step(entering, tree_unflatten(slices[t], structure))
        if lengths is not None:
            leaving = _by_row(t < lengths, carry_axes, leaving, carry)
            y = _by_row(t < lengths, output_axes, y, None)
        carry, ys[t] = leaving, y
    return carry, tree_map(lambda *parts: None if parts[0] is None else torch.stack(parts), *ys)


def _cut_before(t, reset, lengths, reverse):
    """Backwards, the boundary that a step marks is crossed on the way to the step before it."""
    if not reverse:
        return reset[t]
    if t + 1 == len(reset):
        return torch.zeros_like(reset[t])
    return reset[t + 1] if lengths is None else reset[t + 1] & (t + 1 < lengths)


def _by_row(rows, axes, chosen, others):
    """With no `others`, the other rows are zero."""
    axes = iter(axes)

    def select(new, old=None):
        if new is None:
            return None
        mask = rows.view(-1, *[1] * (new.ndim - 1 - next(axes)))
        return torch.where(mask, new, torch.zeros_like(new) if old is None else old)

    return tree_map(select, chosen) if others is None else tree_map(select, chosen, others)
