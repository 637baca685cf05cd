"""A neural differential equation, integrated by the classical Runge-Kutta method."""

import torch
from torch import Tensor, nn

import anyorder


class NeuralODE(nn.Module):
    def __init__(self, width: int, hidden: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.field = nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, width))

    def step(self, y: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        k1 = self.field(y)
        k2 = self.field(y + dt / 2 * k1)
        k3 = self.field(y + dt / 2 * k2)
        k4 = self.field(y + dt * k3)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y

    def forward(self, start: Tensor) -> Tensor:
        """(B, width) to the (steps, B, width) path from time 0 to time 1."""
        times = torch.linspace(0, 1, self.steps + 1, dtype=start.dtype, device=start.device)
        path: Tensor = anyorder.scan(self.step, start, times.diff())[1]
        return path
