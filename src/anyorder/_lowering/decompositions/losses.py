"""Losses whose own kernels check their inputs, or have other derivatives than their formulas."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anyorder._lowering.rules.creation import require
from anyorder._lowering.table import decomposition

_NONE, _MEAN, _SUM = range(3)
_LEAST_VARIANCE = 9.999999960041972e-13  # PyTorch's floor under p (1 - p): 1e-12, as a float32.


def _reduced(loss: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    loss = loss if weight is None else (loss * weight.expand(loss.shape)).to(loss.dtype)
    return loss if reduction == _NONE else loss.mean() if reduction == _MEAN else loss.sum()


@decomposition("binary_cross_entropy.default")
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    """PyTorch keeps each logarithm above -100, and the slope's divisor above a floor."""
    if x.dtype != target.dtype or not x.is_floating_point():
        raise TypeError("the dtypes differ")

    def formula(p: Tensor) -> Tensor:
        return (target - 1) * (-p).log1p().clamp_min(-100) - target * p.log().clamp_min(-100)

    require((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1), "a probability is not between 0 and 1")
    is_sure = x * (1 - x) < _LEAST_VARIANCE
    sure = formula(x.detach()) + (x - x.detach()) * (x - target).detach() / _LEAST_VARIANCE
    return _reduced(torch.where(is_sure, sure, formula(torch.where(is_sure, 0.5, x))), weight, reduction)


@decomposition("binary_cross_entropy_with_logits.default")
def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    log_p = F.logsigmoid(x)
    if pos_weight is not None:
        log_p = log_p.mul_((pos_weight - 1) * target + 1)
    return _reduced((1 - target).mul_(x).sub_(log_p), weight, reduction)


@decomposition("nll_loss_nd", "nll_loss.default", "nll_loss2d.default")
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN, ignore_index: int = -100
) -> Tensor:
    dim = min(1, x.ndim - 1)
    if target.dtype not in (torch.int64, torch.uint8) or not x.is_floating_point():
        raise TypeError("expected scores, and indices of torch.int64")
    if target.shape != x.shape[:dim] + x.shape[dim + 1 :] and (dim or target.shape != (1,)):
        raise ValueError("the shapes differ")
    if weight is not None and (weight.shape != x.shape[dim : dim + 1] or weight.dtype != x.dtype):
        raise ValueError("the weights do not fit the classes")
    target = target.long() if dim else target.long().view(())
    counts = target != ignore_index
    chosen = torch.where(counts, target, 0)
    loss, shares = -x.gather(dim, chosen.unsqueeze(dim)).squeeze(dim), counts.to(x.dtype)
    if weight is not None:
        shares = torch.where(counts, weight.detach()[chosen[..., None]][..., 0], 0)
    loss = torch.where(counts, loss if weight is None else loss * shares, 0)
    return loss if reduction == _NONE else loss.sum() / shares.sum() if reduction == _MEAN else loss.sum()


def _quadratic_within(x: Tensor, target: Tensor, edge: float) -> Tensor:
    gap = x - target
    return torch.where(gap.abs() < edge, 0.5 * gap * gap, edge * (gap.abs() - 0.5 * edge))


@decomposition("huber_loss.default", checked=True)
def huber_loss(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1) -> Tensor:
    return _reduced(_quadratic_within(x, target, delta), None, reduction)


@decomposition("smooth_l1_loss.default", checked=True)
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1) -> Tensor:
    return _reduced(
        _quadratic_within(x, target, beta) / beta if beta else (x - target).abs(), None, reduction
    )


@decomposition("multi_margin_loss.default", checked=True)
def multi_margin_loss(
    x: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    scores, classes = torch.atleast_2d(x), target.reshape(-1, 1)
    lack = margin - scores.gather(1, classes) + scores
    loss = torch.where((lack > 0) & (classes != torch.arange(scores.shape[1])), lack, 0) ** p
    weighted = loss if weight is None else loss * weight.detach().take(classes)
    return _reduced(weighted.mean(1).view(target.shape), None, reduction)
