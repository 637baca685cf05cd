"""The linear recurrent unit: a diagonal recurrence of complex numbers just inside the unit circle."""

import math

import torch
from torch import Tensor, nn

import anyorder


class LRU(nn.Module):
    def __init__(self, width: int, states: int) -> None:
        super().__init__()
        self.nu_log = nn.Parameter(torch.empty(states).uniform_(0.9, 0.99).log().neg().log())
        self.theta_log = nn.Parameter(torch.empty(states).uniform_(0.01, math.pi).log())
        self.B_re, self.B_im = nn.Linear(width, states, bias=False), nn.Linear(width, states, bias=False)
        self.C_re, self.C_im = nn.Linear(states, width, bias=False), nn.Linear(states, width, bias=False)

    def forward(self, u: Tensor) -> Tensor:
        """(T, B, width) to the same shape."""
        eigenvalues = torch.exp(torch.complex(-self.nu_log.exp(), self.theta_log.exp()))
        gamma = torch.sqrt(1 - eigenvalues.abs() ** 2)

        def step(h: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
            h = eigenvalues * h + gamma * torch.complex(self.B_re(u), self.B_im(u))
            return h, self.C_re(h.real) - self.C_im(h.imag)

        output: Tensor = anyorder.scan(step, eigenvalues.new_zeros(u.shape[1], len(gamma)), u)[1]
        return output
