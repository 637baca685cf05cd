"""The two modules that compute U in SRU++. Their parameters have the `sru` package's names."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyorder.nn._checks import check_is_tensor, check_rate, check_shape, check_sizes, check_state
from anyorder.nn._driver import Device, zero_padding
from anyorder.nn._layer_norm import LayerNorm


class LowRank(nn.Module):
    """U = dropout(norm(x W₁ᵀ)) W₂ᵀ, in the layers that have no attention."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        proj_features: int,
        dropout: float,
        layer_norm: bool,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.linear1 = nn.Linear(in_features, proj_features, False, device, dtype)
        self.linear2 = nn.Linear(proj_features, out_features, False, device, dtype)
        self.layer_norm = (
            LayerNorm(proj_features, device=device, dtype=dtype) if layer_norm else nn.Identity()
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _draw_weights([self.linear1, self.linear2], self.dropout.p)

    def forward(self, input: Tensor, **attention_arguments: Tensor | None) -> Tensor:
        u: Tensor = self.linear2(self.dropout(self.layer_norm(self.linear1(input))))
        return u


class Attention(nn.Module):
    """U = dropout(norm(Q + α · attention(Q, K, V))) W₃ᵀ, where Q = x W₁ᵀ, and K, V = [memory; x] W₁ᵀ W₂ᵀ.

    It is spelled out in products and a softmax, because PyTorch's fused attention has no second derivative.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        proj_features: int,
        dropout: float,
        layer_norm: bool,
        device: Device,
        dtype: torch.dtype | None,
        *,
        num_heads: int,
        attn_dropout: float,
    ) -> None:
        super().__init__()
        check_sizes(num_heads=num_heads)
        if proj_features % num_heads:
            raise ValueError(f"proj_size: expected a multiple of num_heads, {num_heads}, got {proj_features}")
        linear = partial(nn.Linear, bias=False, device=device, dtype=dtype)
        self.num_heads = num_heads
        self.attn_dropout = check_rate("attn_dropout", float(attn_dropout))
        self.dropout = nn.Dropout(dropout)
        self.linear1 = linear(in_features, proj_features)
        self.linear2 = linear(proj_features, 2 * proj_features)
        self.linear3 = linear(proj_features, out_features)
        self.alpha = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.layer_norm = (
            LayerNorm(proj_features, device=device, dtype=dtype) if layer_norm else nn.Identity()
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _draw_weights([self.linear1, self.linear2, self.linear3], self.dropout.p)
        nn.init.zeros_(self.alpha)

    def check_arguments(
        self, x: Tensor, attn_mask: Tensor | None, memory: Tensor | None, memory_mask_pad: Tensor | None
    ) -> None:
        """`x` gives the steps, the batch, the dtype and the device."""
        steps, batch = x.shape[:2]
        remembered = 0
        if memory is not None:
            check_is_tensor("memory", memory)
            remembered = memory.shape[0] if memory.dim() else 0
            check_state("memory", memory, (remembered, batch, self.linear1.in_features), x, ValueError)
            if memory_mask_pad is not None:
                check_shape("memory_mask_pad", memory_mask_pad, (remembered, batch), ValueError)
        if attn_mask is not None:
            check_shape("attn_mask", attn_mask, (steps, remembered + steps), ValueError)
            if attn_mask.dtype == torch.bool:
                raise ValueError(
                    "attn_mask: expected numbers to add to the scores, such as -inf, got booleans"
                )

    def forward(
        self,
        input: Tensor,
        mask_pad: Tensor | None = None,
        attn_mask: Tensor | None = None,
        memory: Tensor | None = None,
        memory_mask_pad: Tensor | None = None,
    ) -> Tensor:
        self.check_arguments(input, attn_mask, memory, memory_mask_pad)
        context, live = input, None if mask_pad is None else mask_pad == 0
        if memory is not None:
            remembered = None if memory_mask_pad is None else memory_mask_pad.to(memory.device) == 0
            context = torch.cat((zero_padding(memory, remembered), input))
            if live is not None or remembered is not None:
                live = torch.cat((_or_all(remembered, memory), _or_all(live, input)))
        projected = self.linear1(context)
        queries = projected[context.shape[0] - input.shape[0] :]
        keys, values = self.linear2(projected).chunk(2, -1)
        attended = self._attend(queries, keys, values, attn_mask, live)
        u: Tensor = self.linear3(self.dropout(self.layer_norm(queries + self.alpha * attended)))
        return u

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, attn_mask: Tensor | None, live: Tensor | None
    ) -> Tensor:
        q, k, v = [x.unflatten(-1, (self.num_heads, -1)).permute(1, 2, 0, 3) for x in (queries, keys, values)]
        scores = (q / math.sqrt(q.shape[-1])) @ k.mT  # (B, heads, queries, keys)
        if attn_mask is not None:
            scores = scores + attn_mask.to(scores)
        if live is not None:
            scores = torch.where(live.T[:, None, None, :], scores, -math.inf)
        if attn_mask is None and live is None:
            mixed = self._weigh(scores, v)
        else:
            # A query with no key to see, such as padding in an empty row, reads zeros instead of NaN.
            blind = scores.isneginf().all(-1, keepdim=True)
            mixed = self._weigh(scores.masked_fill(blind, 0), v).masked_fill(blind, 0)
        return mixed.permute(2, 0, 1, 3).flatten(2)

    def _weigh(self, scores: Tensor, values: Tensor) -> Tensor:
        return F.dropout(scores.softmax(-1), self.attn_dropout, self.training) @ values


@torch.no_grad()
def _draw_weights(chain: list[nn.Linear], dropout: float) -> None:
    for linear in chain:
        nn.init.xavier_uniform_(linear.weight)
    chain[-1].weight.mul_(math.sqrt(1 - dropout))  # Dropout raises the variance of this one's input.


def _or_all(live: Tensor | None, x: Tensor) -> Tensor:
    return torch.ones(x.shape[:2], dtype=torch.bool, device=x.device) if live is None else live
