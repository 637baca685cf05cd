"""The gated delta rule: linear attention whose memory decays, and is corrected towards each new value."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import anyorder


class GatedDeltaRule(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.gates = nn.Linear(width, 2 * heads)

    def forward(self, x: Tensor) -> Tensor:
        """(T, B, width) to (T, B, heads, width / heads)."""
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        alpha, beta = self.gates(x).sigmoid().chunk(2, -1)

        def step(S: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
            q, k, v, alpha, beta = inputs
            S = alpha[..., None, None] * S
            error = beta[..., None] * (v - torch.einsum("bhk,bhkv->bhv", k, S))
            S = S + k[..., :, None] * error[..., None, :]
            return S, torch.einsum("bhk,bhkv->bhv", q, S)

        empty = x.new_zeros(*k.shape[1:], v.shape[-1])
        inputs = F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, alpha, beta
        output: Tensor = anyorder.scan(step, empty, inputs)[1]
        return output
