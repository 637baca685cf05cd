"""A GRU over images, whose gates are convolutions."""

import torch
from torch import Tensor, nn

import anyorder


class ConvGRU(nn.Module):
    def __init__(self, channels: int, hidden: int, kernel: int = 3) -> None:
        super().__init__()
        self.gates = nn.Conv2d(channels + hidden, 2 * hidden, kernel, padding="same")
        self.candidate = nn.Conv2d(channels + hidden, hidden, kernel, padding="same")

    def step(self, h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        update, reset = self.gates(torch.cat([x, h], 1)).sigmoid().chunk(2, 1)
        candidate = self.candidate(torch.cat([x, reset * h], 1)).tanh()
        h = (1 - update) * h + update * candidate
        return h, h

    def forward(self, video: Tensor) -> Tensor:
        """(T, B, channels, height, width) to (T, B, hidden, height, width)."""
        blank = video.new_zeros(video.shape[1], self.candidate.out_channels, *video.shape[3:])
        states: Tensor = anyorder.scan(self.step, blank, video)[1]
        return states
