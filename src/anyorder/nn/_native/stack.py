"""Consecutive layers, as one call of PyTorch's op and as scans."""

import contextlib
import warnings
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder._functional.equations import run_equations
from anyorder._functional.native import common_dtype
from anyorder.nn._driver import State, run_layers
from anyorder.nn._equations import EQUATIONS
from anyorder.nn._packing import Packing

WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
_GATES = {"RNN_TANH": 1, "RNN_RELU": 1, "GRU": 3, "LSTM": 4}


class Stack(NamedTuple):
    """Its tensors are the input, the members of the state, and the weights in torch.nn's order."""

    mode: str
    input_size: int
    hidden_size: int
    proj_size: int
    layers: int
    bias: bool
    bidirectional: bool

    @property
    def units(self) -> int:
        return self.layers * (1 + self.bidirectional)

    @property
    def state_widths(self) -> tuple[int, ...]:
        return (self.proj_size or self.hidden_size, self.hidden_size)[: 1 + (self.mode == "LSTM")]

    @property
    def output_size(self) -> int:
        return self.state_widths[0] * (1 + self.bidirectional)

    @property
    def weight_names(self) -> tuple[str, ...]:
        """Of each unit."""
        return WEIGHT_NAMES[: 4 if self.bias else 2] + WEIGHT_NAMES[4:] * bool(self.proj_size)

    def weight_shapes(self) -> list[tuple[int, ...]]:
        gates = _GATES[self.mode] * self.hidden_size
        rest = [(gates, self.state_widths[0]), *[(gates,)] * (2 * self.bias)]
        rest += [(self.proj_size, self.hidden_size)] * bool(self.proj_size)
        widths = [self.input_size] + [self.output_size] * (self.layers - 1)
        return [shape for width in widths for shape in [(gates, width), *rest] * (1 + self.bidirectional)]

    def parts(self, has_dropout: bool) -> list["Stack"]:
        """No scan could draw the masks of the op's own dropout, so ours runs between calls of it."""
        if not has_dropout:
            return [self]
        first = self._replace(layers=1)
        return [first] + [first._replace(input_size=self.output_size)] * (self.layers - 1)

    def split(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
        end = 1 + len(self.state_widths)
        return tensors[0], tensors[1:end], tensors[end:]


def by_op(stack: Stack, packing: Packing | None, tensors: Sequence[Tensor], trains: bool) -> Sequence[Tensor]:
    """With a packing, the input and the output are packed data. cuDNN has a backward only if `trains`."""
    x, state, weights = stack.split(tensors)
    if packing is None:
        return _call(stack, (x,), state, weights, trains, False)
    _, sizes, order, ranks = packing.packed
    if order is None or ranks is None:
        return _call(stack, (x, sizes), state, weights, trains)
    output, *finals = _call(stack, (x, sizes), [h.index_select(1, order) for h in state], weights, trains)
    return output, *[h.index_select(1, ranks) for h in finals]


def _call(
    stack: Stack,
    input: Sequence[Tensor],
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    trains: bool,
    *batch_first: bool,
) -> Sequence[Tensor]:
    op: Any = getattr(torch, stack.mode.lower())
    hx = state if stack.mode == "LSTM" else state[0]
    arguments = (
        *input,
        hx,
        weights,
        stack.bias,
        stack.layers,
        0.0,
        trains,
        stack.bidirectional,
        *batch_first,
    )
    if not stack.proj_size or not (state[0].is_cpu or torch.version.hip):
        return op(*arguments)  # type: ignore[no-any-return]
    with warnings.catch_warnings():  # oneDNN and MIOpen have no projections, so PyTorch runs its own loop.
        warnings.filterwarnings("ignore", "LSTM with projections is not supported")
        return op(*arguments)  # type: ignore[no-any-return]


def by_scans(
    stack: Stack, packing: Packing | None, dtype: torch.dtype, tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Takes what `by_op` takes, in any mix of dtypes, and returns what it returns, in `dtype`."""
    wide = widest(tensors)
    x, state, weights = stack.split([tensor.to(wide) for tensor in tensors])
    initial = list(zip(*[member.unbind(0) for member in state], strict=True))
    step, settings = EQUATIONS[stack.mode]
    names = stack.weight_names

    def unit(index: int, x: Tensor, reverse: bool) -> tuple[Tensor, State]:
        own = dict(zip(names, weights[index * len(names) :], strict=False))
        final, (output,) = run_equations(
            step,
            initial[index],
            (x,),
            {name: own.get(name) for name in WEIGHT_NAMES},
            state_shapes=[(width,) for width in stack.state_widths],
            settings=settings,
            reverse=reverse,
            live=None if packing is None else packing.live,
        )
        return output, final

    # The op's dtype is narrower only under autocast, which is over by the time of a backward.
    with contextlib.nullcontext() if dtype is wide else torch.autocast(x.device.type, dtype):
        output, finals = run_layers(
            unit, x if packing is None else packing.pad(x), stack.layers, stack.bidirectional
        )
    results = [
        output if packing is None else packing.pack(output).data,
        *map(torch.stack, zip(*finals, strict=True)),
    ]
    return [result.to(dtype) for result in results]


def widest(tensors: Sequence[Tensor]) -> torch.dtype:
    return reduce(common_dtype, {tensor.dtype for tensor in tensors})
