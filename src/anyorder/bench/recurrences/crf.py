"""The forward algorithm of a linear-chain conditional random field."""

import torch
from torch import Tensor, nn

import anyorder


class CRF(nn.Module):
    def __init__(self, tags: int) -> None:
        super().__init__()
        self.transitions = nn.Parameter(torch.randn(tags, tags))
        self.start, self.end = nn.Parameter(torch.randn(tags)), nn.Parameter(torch.randn(tags))

    def step(self, alpha: Tensor, emission: Tensor) -> tuple[Tensor, None]:
        return torch.logsumexp(alpha.unsqueeze(2) + self.transitions, dim=1) + emission, None

    def forward(self, emissions: Tensor) -> Tensor:
        """(T, B, tags) scores to the (B,) logarithm of the sum over all paths."""
        alpha, _ = anyorder.scan(self.step, self.start + emissions[0], emissions[1:])
        return torch.logsumexp(alpha + self.end, dim=1)
