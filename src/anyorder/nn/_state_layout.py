"""Finds out what the state of a user's cell looks like, which torch's protocol for cells does not declare."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyorder._tracing.trees import describe
from anyorder.nn._cells import GRUCell, LSTMCell, RNNCell
from anyorder.nn._driver import State

_TRIAL_ROWS = 2  # Not 1, which would hide a missing batch axis by broadcasting.


class StateLayout(NamedTuple):
    container: type | None  # tuple, list or a NamedTuple; None for a bare tensor
    shapes: tuple[tuple[int, ...], ...]  # Of each member, without the batch axis
    # The cell takes None for its state, and may then start from something other than zeros.
    starts_itself: bool = False
    # (position, dtype) of each counter or mask. The other members take the input's dtype.
    own_dtypes: tuple[tuple[int, torch.dtype], ...] = ()

    def build(self, members: Sequence[Any]) -> Any:
        if self.container is None:
            return members[0]
        return self.container(*members) if hasattr(self.container, "_fields") else self.container(members)

    def zeros(self, like: Tensor, batch: int) -> State:
        return tuple([self.typed(i, like).new_zeros(batch, *shape) for i, shape in enumerate(self.shapes)])

    def typed(self, position: int, like: Tensor) -> Tensor:
        """A tensor with the dtype and device that a member has, given the input."""
        dtype = dict(self.own_dtypes).get(position)
        return like if dtype is None else torch.empty(0, dtype=dtype, device=like.device)


def members_of(state: Any) -> State:
    return tuple(state) if isinstance(state, (tuple, list)) else (state,)


def layout_of(state: Any, name: str, rows: int | None = None) -> StateLayout:
    members = members_of(state)
    if not members or not all(isinstance(x, Tensor) and x.dim() and rows in (None, len(x)) for x in members):
        batch = "" if rows is None else f" with the batch, here {rows}, as axis 0"
        found = " and ".join([describe(member) for member in members or [state]])
        raise TypeError(f"{name}: expected a tensor or a flat tuple of tensors{batch}, got {found}")
    container = type(state) if isinstance(state, (tuple, list)) else None
    own_dtypes = [
        (i, x.dtype) for i, x in enumerate(members) if not (x.is_floating_point() or x.is_complex())
    ]
    return StateLayout(container, tuple([tuple(x.shape[1:]) for x in members]), False, tuple(own_dtypes))


def discover_layout(cell: Any, input_size: int, hidden_size: int) -> StateLayout | str:
    """Asks `initial_state`, or else tries the cell on one step. If every usual state fails, says how.

    The trial is in eval mode with no gradients, so it changes no statistics and draws no dropout.
    """
    initial_state = getattr(cell, "initial_state", None)
    if initial_state is not None:
        return layout_of(initial_state(_TRIAL_ROWS), "what initial_state returned", _TRIAL_ROWS)
    if type(cell) in (nn.LSTMCell, LSTMCell):
        return StateLayout(tuple, ((int(cell.hidden_size),),) * 2)
    if type(cell) in (nn.RNNCell, nn.GRUCell, RNNCell, GRUCell):
        return StateLayout(None, ((int(cell.hidden_size),),))
    modes = {module: module.training for module in cell.modules()}
    try:
        with torch.no_grad():
            return _try_states(cell.eval(), input_size, hidden_size)
    finally:
        for module, training in modes.items():
            module.training = training


def _try_states(cell: nn.Module, input_size: int, hidden_size: int) -> StateLayout | str:
    like = next(cell.parameters(), torch.empty(0))
    x = torch.ones(_TRIAL_ROWS, input_size, dtype=like.dtype, device=like.device)
    zeros = x.new_zeros(_TRIAL_ROWS, hidden_size)
    failures = []
    # A pair comes before a tensor, whose rows `h, c = state` would unpack.
    for name, state in {"None": None, "a pair of zeros": (zeros, zeros), "zeros": zeros}.items():
        try:
            result = cell(x, state)
        except Exception as error:  # Any error says that the cell does not take this state.
            failures.append(f"With {name}: {type(error).__name__}: {error}")
            continue
        layout = layout_of(result, "the state that the cell returned", _TRIAL_ROWS)
        return layout._replace(starts_itself=state is None)
    return "\n".join(failures)
