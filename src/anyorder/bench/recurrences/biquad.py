"""A biquad filter with learned coefficients, in transposed direct form II."""

import torch
from torch import Tensor, nn

import anyorder


class Biquad(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.b = nn.Parameter(torch.tensor([0.07, 0.13, 0.07]))
        self.a = nn.Parameter(torch.tensor([-1.14, 0.41]))

    def forward(self, audio: Tensor) -> Tensor:
        """(T, B) samples to the same shape."""
        (b0, b1, b2), (a1, a2) = self.b, self.a

        def step(delays: tuple[Tensor, Tensor], x: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
            z1, z2 = delays
            y = b0 * x + z1
            return (b1 * x - a1 * y + z2, b2 * x - a2 * y), y

        silence = torch.zeros_like(audio[0])
        filtered: Tensor = anyorder.scan(step, (silence, silence), audio)[1]
        return filtered
