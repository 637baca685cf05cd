"""Turns a user's cell into a step for `scan`. Each option wraps it, so that an unused one costs nothing."""

from __future__ import annotations  # Dynamo cannot evaluate those of nested functions.

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder.nn._driver import State
from anyorder.nn._state_layout import StateLayout, members_of

# (the members of the state, or None; the input) -> the members of the new state
Advance = Callable[[Any, Tensor], State]


def calling(cell: Callable[..., Any], layout: StateLayout) -> Advance:
    def advance(state: State | None, x: Tensor) -> State:
        return members_of(cell(x, None if state is None else layout.build(state)))

    return advance


def with_mask(advance: Advance, mask: Tensor) -> Advance:
    def masked(state: State | None, x: Tensor) -> State:
        return advance(None if state is None else (state[0] * mask, *state[1:]), x)

    return masked


def with_own_start(advance: Advance) -> Advance:
    """Passes None until a row has taken a step, which one more member of the state, (B, 1), records."""

    def started(state: State, x: Tensor) -> State:
        # Rows start at different steps, so every step computes both cases. The discarded one gets a real
        # state too, since zeros could make it NaN, and the gradients with it.
        flag, first = state[-1], advance(None, x)
        later = advance(_select(flag, state[:-1], first), x)
        return (*_select(flag, later, first), torch.ones_like(flag))

    return started


def with_zoneout(advance: Advance, rates: Sequence[float], training: bool) -> Advance:
    """Members of the state beyond those with a rate always take their new value."""

    def zoned_out(state: State, x: Tensor) -> State:
        new, draw = list(advance(state, x)), None
        for i, rate in enumerate(rates):
            if not training:
                if new[i].is_floating_point():  # A counter or a mask cannot be mixed.
                    new[i] = new[i] + rate * (state[i] - new[i])
                continue
            # Members of one shape share a draw, so that a unit is kept whole, as sLSTM's c, n and m must be.
            if draw is None or draw.shape != new[i].shape:
                like = new[i].contiguous()  # So that the draws do not depend on a cell's strides.
                draw = torch.rand_like(like, dtype=None if like.is_floating_point() else new[0].dtype)
            new[i] = torch.where(draw < rate, state[i], new[i])
        return tuple(new)

    return zoned_out


def as_step(advance: Advance) -> Callable[[State, Tensor], tuple[State, Tensor]]:
    def step(state: State, x: Tensor) -> tuple[State, Tensor]:
        new = advance(state, x)
        return new, new[0]

    return step


def _select(flag: Tensor, if_set: State, otherwise: State) -> State:
    pairs = zip(if_set, otherwise, strict=True)
    return tuple([torch.where(flag.reshape(-1, *[1] * (a.dim() - 1)) > 0, a, b) for a, b in pairs])
