"""Mamba's selective scan: a diagonal state-space model whose step size and maps depend on the input."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import anyorder


class SelectiveScan(nn.Module):
    def __init__(self, channels: int, states: int, rank: int) -> None:
        super().__init__()
        self.sizes = [rank, states, states]
        self.x_proj = nn.Linear(channels, sum(self.sizes), bias=False)
        self.dt_proj = nn.Linear(rank, channels)
        self.A_log = nn.Parameter(torch.arange(1.0, states + 1).log().repeat(channels, 1))
        self.D = nn.Parameter(torch.ones(channels))

    def forward(self, u: Tensor) -> Tensor:
        """(T, B, channels) to the same shape."""
        A = -self.A_log.exp()
        dt, B, C = self.x_proj(u).split(self.sizes, -1)

        def step(h: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
            u, dt, B, C = inputs
            h = torch.exp(dt[..., None] * A) * h + torch.einsum("bd,bn->bdn", dt * u, B)
            return h, torch.einsum("bdn,bn->bd", h, C)

        _, y = anyorder.scan(step, u.new_zeros(u.shape[1], *A.shape), (u, F.softplus(self.dt_proj(dt)), B, C))
        output: Tensor = y + self.D * u
        return output
