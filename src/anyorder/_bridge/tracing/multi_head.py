"""`nn.MultiheadAttention` in simpler PyTorch ops, which a step's proxies then record.

It is no rule, so that the keys and values of a memory outside the step are projected once, before the launch.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyorder._bridge.tracing.symbols import Unfusable

# The plain loop then raises PyTorch's own error, where broadcasting would hide the mistake.
_WRONG_SHAPES = "gives attention tensors whose shapes do not match"


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    rate: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes what `F.multi_head_attention_forward` hands to `__torch_function__`."""
    extras = (bias_k, bias_v, options["static_k"], options["static_v"])
    if add_zero_attn or options["is_causal"] or any(extra is not None for extra in extras):
        raise Unfusable("asks attention for a causal mask, or for extra keys")
    if query.shape[1:-1] != key.shape[1:-1] or key.shape[:-1] != value.shape[:-1]:
        raise Unfusable(_WRONG_SHAPES)
    is_separate = options["use_separate_proj_weight"]
    weights = [options[f"{part}_proj_weight"] for part in "qkv"] if is_separate else in_weight.chunk(3)
    biases = [None] * 3 if in_bias is None else in_bias.chunk(3)
    q, k, v = [  # (B, heads, steps, width / heads), with no B if unbatched.
        F.linear(x, weight, bias).unflatten(-1, (heads, -1)).movedim(0, -2)
        for x, weight, bias in zip((query, key, value), weights, biases, strict=True)
    ]
    mask = _mask(options["attn_mask"], options["key_padding_mask"], q, len(key))
    rate = rate if options["training"] else 0.0
    attention = None
    if options["need_weights"]:
        scores = q @ k.mT / math.sqrt(width // heads)
        attention = F.dropout((scores if mask is None else scores + mask).softmax(-1), rate)
        read = attention @ v
        attention = attention.mean(-3) if options["average_attn_weights"] else attention
    else:
        read = F.scaled_dot_product_attention(q, k, v, mask, rate)
    return F.linear(read.movedim(-2, 0).flatten(-2), out_weight, out_bias), attention


def _mask(by_pair: Tensor | None, by_key: Tensor | None, q: Tensor, keys: int) -> Tensor | None:
    """What is added to the scores."""
    *rows, heads, queries, _ = q.shape
    masks = []
    if by_pair is not None:
        if by_pair.shape not in ((queries, keys), (math.prod(rows) * heads, queries, keys)):
            raise Unfusable(_WRONG_SHAPES)
        masks.append(by_pair if by_pair.dim() == 2 else by_pair.unflatten(0, (*rows, heads)))
    if by_key is not None:
        if by_key.shape != (*rows, keys):
            raise Unfusable(_WRONG_SHAPES)
        masks.append(by_key[..., None, None, :])
    masks = [torch.where(x, -math.inf, 0).to(q.dtype) if x.dtype is torch.bool else x for x in masks]
    return sum(masks[1:], masks[0]) if masks else None
