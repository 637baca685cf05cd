"""Recurrent leaky integrate-and-fire neurons, trained through a surrogate gradient."""

from typing import Any

import torch
from torch import Tensor, nn

import anyorder


class Spike(torch.autograd.Function):
    """A step function, with the slope of a fast sigmoid."""

    @staticmethod
    def forward(ctx: Any, v: Tensor) -> Tensor:
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (v,) = ctx.saved_tensors
        return grad / (1 + 10 * v.abs()) ** 2


class SpikingLayer(nn.Module):
    def __init__(self, inputs: int, neurons: int) -> None:
        super().__init__()
        self.feedforward = nn.Linear(inputs, neurons, bias=False)
        self.recurrent = nn.Linear(neurons, neurons, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """(T, B, inputs) to (T, B, neurons) spikes."""

        def step(state: tuple[Tensor, ...], x: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
            current, voltage, spikes = state
            current = 0.8 * current + self.feedforward(x) + self.recurrent(spikes)
            voltage = (0.9 * voltage + 0.5 * current) * (1 - spikes.detach())
            spikes = Spike.apply(voltage - 1)  # type: ignore[no-untyped-call]
            return (current, voltage, spikes), spikes

        rest: tuple[Tensor, ...] = (x.new_zeros(x.shape[1], self.recurrent.in_features),) * 3
        spikes: Tensor = anyorder.scan(step, rest, x)[1]
        return spikes
