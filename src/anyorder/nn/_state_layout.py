"""Finds out what the state of a user's cell looks like, which torch's protocol for cells does not declare."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyorder.nn._cells import GRUCell, LSTMCell, RNNCell
from anyorder.nn._driver import State

_TRIAL_ROWS = 2  # Not 1, which would hide a missing batch axis by broadcasting.


class StateLayout(NamedTuple):
    container: type | None  # tuple, list or a NamedTuple; None for a bare tensor
    shapes: tuple[tuple[int, ...], ...]  # Of each member, without the batch axis
    # Given None for its state, the cell starts from something other than zeros.
    starts_itself: bool = False

    def build(self, members: Sequence[Any]) -> Any:
        if self.container is None:
            return members[0]
        return self.container(*members) if hasattr(self.container, "_fields") else self.container(members)

    def zeros(self, like: Tensor, batch: int) -> State:
        return tuple([like.new_zeros(batch, *shape) for shape in self.shapes])


def members_of(state: Any) -> State:
    return tuple(state) if isinstance(state, (tuple, list)) else (state,)


def layout_of(state: Any) -> StateLayout:
    members = members_of(state)
    if not members or not all(isinstance(member, Tensor) and member.dim() for member in members):
        raise TypeError(f"expected a cell's state to be a tensor or a tuple of tensors, got {state!r}")
    container = type(state) if isinstance(state, (tuple, list)) else None
    return StateLayout(container, tuple([tuple(member.shape[1:]) for member in members]))


def discover_layout(cell: Any, input_size: int, hidden_size: int) -> StateLayout | None:
    """Asks `initial_state`, or else tries the cell on one step. None if it takes none of the usual states.

    The trial is in eval mode with no gradients, so it changes no statistics and draws no dropout.
    """
    initial_state = getattr(cell, "initial_state", None)
    if initial_state is not None:
        return layout_of(initial_state(_TRIAL_ROWS))
    if type(cell) in (nn.LSTMCell, LSTMCell):
        return StateLayout(tuple, ((cell.hidden_size,),) * 2)
    if type(cell) in (nn.RNNCell, nn.GRUCell, RNNCell, GRUCell):
        return StateLayout(None, ((cell.hidden_size,),))
    modes = {module: module.training for module in cell.modules()}
    try:
        with torch.no_grad():
            return _try_states(cell.eval(), input_size, hidden_size)
    finally:
        for module, training in modes.items():
            module.training = training


def _try_states(cell: nn.Module, input_size: int, hidden_size: int) -> StateLayout | None:
    like = next(cell.parameters(), torch.empty(0))
    x = torch.ones(_TRIAL_ROWS, input_size, dtype=like.dtype, device=like.device)
    zeros = x.new_zeros(_TRIAL_ROWS, hidden_size)
    for state in (None, (zeros, zeros), zeros):  # A pair first: `h, c = state` would unpack a tensor's rows.
        try:
            result = cell(x, state)
        except Exception:  # Any error says that the cell does not take this state.
            continue
        layout = layout_of(result)
        return layout._replace(starts_itself=state is None and not _none_means_zeros(cell, x, layout))
    return None


def _none_means_zeros(cell: nn.Module, x: Tensor, layout: StateLayout) -> bool:
    if x.is_meta:  # There are no values to compare, and starting the cell from None is right either way.
        return False
    # Other weights than the cell's own, among which a learned initial state is likely to be still zero.
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: (torch.rand(weight.shape, generator=generator, device="cpu") - 0.5).to(weight)
        / weight.shape[-1:].numel()
        for name, weight in cell.named_parameters()
    }
    zeros = layout.build(layout.zeros(x, _TRIAL_ROWS))
    results = [members_of(torch.func.functional_call(cell, weights, (x, state))) for state in (None, zeros)]
    return all(map(torch.equal, *results))
