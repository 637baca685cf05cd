"""Scaled dot-product attention, spelled out so that it has derivatives of every order."""

import math
from collections.abc import Sequence

import torch

from anyorder._bridge.tracing.rules.arithmetic import add, mul, where
from anyorder._bridge.tracing.rules.creation import dropout
from anyorder._bridge.tracing.rules.movement import transpose
from anyorder._bridge.tracing.rules.products import matmul
from anyorder._bridge.tracing.rules.reductions import over, softmax_of
from anyorder._bridge.tracing.symbols import Operand, Symbol, Unfusable
from anyorder._bridge.tracing.table import rule
from anyorder._ir.graph import Value
from anyorder._ir.ops import Op


@rule("scaled_dot_product_attention", static=lambda number: number == 0)
def attention(
    query: Symbol,
    key: Symbol,
    value: Symbol,
    attn_mask: Symbol | None = None,
    dropout_p: Operand = 0,
    is_causal: bool = False,
    *,
    scale: Operand | None = None,
) -> Symbol:
    if is_causal:
        raise Unfusable("asks attention for a causal mask")
    scores = mul(matmul(query, transpose(key, -2, -1)), query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = (
            where(attn_mask, scores, -math.inf) if attn_mask.dtype is torch.bool else add(scores, attn_mask)
        )
    return matmul(dropout(over(_weights, scores, -1), dropout_p), value)


def _weights(scores: Value, axes: Sequence[int]) -> Value:
    """As in PyTorch, a query whose keys are all masked attends to nothing."""
    is_masked = scores.max(axes).apply(Op.EQ, -math.inf)
    return is_masked.where(0, softmax_of(is_masked.where(0, scores), axes))
