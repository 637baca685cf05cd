"""Medians, running extremes and searches, from sorts, comparisons and gathers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyorder._lowering.operators import recur, with_history
from anyorder._lowering.table import decomposition

Picked = tuple[Tensor, Tensor]


def _picked(x: Tensor, dim: int, index: Tensor, keepdim: bool) -> Picked:
    values = x.gather(dim, index)
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))


@decomposition("kthvalue.default", checked=True)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Picked:
    order = x.argsort(dim=dim, stable=True)
    return _picked(x, dim, order.narrow(dim, k - 1, 1) if x.ndim else order, keepdim)


@decomposition("median.dim", checked=True)
def median(x: Tensor, dim: int, keepdim: bool = False) -> Picked:
    """The lower of two middles, or the first NaN."""
    has_nan, first_nan = x.isnan().max(dim, keepdim=True)
    _, middle = kthvalue(x, (x.shape[dim] + 1) // 2 if x.ndim else 1, dim, keepdim=True)
    return _picked(x, dim, torch.where(has_nan, first_nan, middle), keepdim)


@decomposition("nanmedian.dim", checked=True)
def nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> Picked:
    rank = ((x == x).sum(dim, keepdim=True) - 1).clamp_min(0) // 2
    return _picked(x, dim, x.argsort(dim=dim, stable=True).gather(dim, rank), keepdim)


def _of_all(along: Callable[[Tensor, int], Picked]) -> Callable[[Tensor], Tensor]:
    """Elements that tie share the gradient evenly."""

    def middle(x: Tensor) -> Tensor:
        value, _ = along(x.flatten(), 0)
        if not x.is_floating_point():
            return value
        is_tied = x == value
        return with_history(value, torch.where(is_tied, x, 0).sum() / is_tied.sum().clamp_min(1))

    return middle


decomposition("median.default", checked=True)(_of_all(median))
decomposition("nanmedian.default", checked=True)(_of_all(nanmedian))


def _earlier(x: Tensor, dim: int, span: int) -> Tensor:
    """The element `span` places back, or the element itself if there is none."""
    return torch.cat([x.narrow(dim, 0, span), x.narrow(dim, 0, x.shape[dim] - span)], dim)


def _running(prevails: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, int], Picked]:
    """Of elements that tie, or are NaN, the last is taken."""

    def extreme(x: Tensor, dim: int) -> Picked:
        if not x.ndim:
            return x.clone(), torch.zeros_like(x, dtype=torch.int64)
        best, span = x.movedim(dim, -1), 1
        index = torch.zeros_like(best, dtype=torch.int64) + torch.arange(best.shape[-1])
        while span < best.shape[-1]:
            stays = prevails(best, _earlier(best, -1, span)) | best.isnan()
            best, index = [torch.where(stays, part, _earlier(part, -1, span)) for part in (best, index)]
            span *= 2
        return best.movedim(-1, dim).clone(), index.movedim(-1, dim)

    return extreme


decomposition("cummax.default", checked=True)(_running(torch.ge))
decomposition("cummin.default", checked=True)(_running(torch.le))


@decomposition("logcumsumexp.default", checked=True)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Each partial sum is scaled by its own largest term."""
    if not x.ndim:
        return x.clone()
    peak = x.detach().cummax(dim).values

    def scaled(term: Tensor) -> Tensor:
        return torch.where((term == peak) & peak.isinf(), 0, term - peak).exp()

    return recur(scaled(_earlier(peak, dim, 1)), scaled(x), dim, False).log() + peak


@decomposition("searchsorted.Tensor", checked=True)
def searchsorted(
    edges: Tensor,
    x: Tensor,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """The same bisection as PyTorch's, so the two agree even where the edges are not in order."""
    width, dtype = edges.shape[-1], torch.result_type(edges, x)
    if sorter is not None:
        edges = edges.gather(-1, sorter)
    low = torch.zeros_like(x, dtype=torch.int64)
    high = low + width
    for _ in range(width.bit_length()):
        middle = (low + high) // 2
        place = middle.clamp_max(width - 1)
        edge = (edges.take(place) if edges.ndim == 1 else edges.gather(-1, place)).to(dtype)
        is_before = (edge > x.to(dtype) if right or side == "right" else edge >= x.to(dtype)) | (low == high)
        low, high = torch.where(is_before, low, middle + 1), torch.where(is_before, middle, high)
    return low.int() if out_int32 else low


@decomposition("isin.Tensor_Tensor", checked=True)
def isin(x: Tensor, members: Tensor, assume_unique: bool = False, invert: bool = False) -> Tensor:
    return (x.unsqueeze(-1) == members.reshape(-1)).any(-1) ^ invert


@decomposition("bucketize.Tensor", checked=True)
def bucketize(x: Tensor, edges: Tensor, **options: Any) -> Tensor:
    return searchsorted(edges, x, **options)
