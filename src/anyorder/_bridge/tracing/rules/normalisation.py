"""Layer, RMS and group normalisation, and batch normalisation by its running statistics."""

from collections.abc import Sequence

import torch

from anyorder._bridge.promotion import common_dtype
from anyorder._bridge.tracing.rules.arithmetic import add, mul, sub
from anyorder._bridge.tracing.rules.broadcasting import pointwise
from anyorder._bridge.tracing.rules.movement import reshape, sizes_of, unflatten
from anyorder._bridge.tracing.rules.reductions import Dims, mean
from anyorder._bridge.tracing.symbols import MIXES_ROWS, Operand, Symbol, Unfusable
from anyorder._bridge.tracing.table import rule


def _trailing(x: Symbol, shape: Sequence[int]) -> tuple[int, ...]:
    shape = sizes_of(shape)
    if x.shape[-len(shape) :] != shape:
        raise Unfusable("normalises over a shape that its input does not end with")
    return tuple(range(-len(shape), 0))


def _unit_rms(x: Symbol, dims: Dims, eps: Operand) -> Symbol:
    return pointwise(lambda x, power, eps: x * (power + eps).power(-0.5), x, mean(mul(x, x), dims, True), eps)


def _affine(x: Symbol, weight: Symbol | None, bias: Symbol | None) -> Symbol:
    scaled = x if weight is None else mul(x, weight)
    shifted = scaled if bias is None else add(scaled, bias)
    return shifted.holding(shifted.value, x.dtype)


@rule("layer_norm")
def layer_norm(
    x: Symbol,
    normalized_shape: Sequence[int],
    weight: Symbol | None = None,
    bias: Symbol | None = None,
    eps: Operand = 1e-5,
    cudnn_enable: bool = True,
) -> Symbol:
    dims = _trailing(x, normalized_shape)
    return _affine(_unit_rms(sub(x, mean(x, dims, True)), dims, eps), weight, bias)


@rule("rms_norm")
def rms_norm(
    x: Symbol, normalized_shape: Sequence[int], weight: Symbol | None = None, eps: Operand | None = None
) -> Symbol:
    eps = torch.finfo(common_dtype(x.dtype, torch.float32)).eps if eps is None else eps
    return _affine(_unit_rms(x, _trailing(x, normalized_shape), eps), weight, None)


@rule("F.group_norm")
def group_norm(
    x: Symbol, num_groups: int, weight: Symbol | None = None, bias: Symbol | None = None, eps: Operand = 1e-5
) -> Symbol:
    groups = unflatten(x, 1, (num_groups, -1))
    normalised = reshape(layer_norm(groups, groups.shape[2:], eps=eps), x.shape)
    return _channel_affine(normalised, weight, bias)


@rule("F.batch_norm")
def batch_norm(
    x: Symbol,
    running_mean: Symbol,
    running_var: Symbol,
    weight: Symbol | None = None,
    bias: Symbol | None = None,
    training: bool = False,
    momentum: Operand = 0.1,
    eps: Operand = 1e-5,
) -> Symbol:
    if training:
        raise Unfusable(f"{MIXES_ROWS} in batch_norm")
    statistics = [_by_channel(statistic, x) for statistic in (running_mean, running_var)]
    normalised = pointwise(
        lambda x, mean, var, eps: (x - mean) * (var + eps).power(-0.5), x, *statistics, eps
    )
    return _channel_affine(normalised, weight, bias)


def _by_channel(parameter: Symbol, x: Symbol) -> Symbol:
    return reshape(parameter, (x.shape[1],) + (1,) * (x.rank - 2))


def _channel_affine(x: Symbol, weight: Symbol | None, bias: Symbol | None) -> Symbol:
    return _affine(
        x, *[None if parameter is None else _by_channel(parameter, x) for parameter in (weight, bias)]
    )
