"""Damped, driven pendulums, integrated by the semi-implicit Euler method."""

import torch
from torch import Tensor, nn

import anyorder


class Pendulums(nn.Module):
    def __init__(self, count: int, dt: float = 0.01) -> None:
        super().__init__()
        self.dt = dt
        self.length = nn.Parameter(torch.empty(count).uniform_(0.5, 2))
        self.damping = nn.Parameter(torch.empty(count).uniform_(0.1, 0.5))

    def step(self, state: tuple[Tensor, Tensor], torque: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        angle, speed = state
        speed = speed + self.dt * (torque - 9.81 / self.length * torch.sin(angle) - self.damping * speed)
        angle = angle + self.dt * speed
        return (angle, speed), angle

    def forward(self, torques: Tensor) -> Tensor:
        """(T, B, count) to the angles, which start at rest at one radian."""
        start = torch.ones_like(torques[0]), torch.zeros_like(torques[0])
        angles: Tensor = anyorder.scan(self.step, start, torques)[1]
        return angles
