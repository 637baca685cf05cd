"""Draws from other laws, as functions of uniform and normal noise. None has a derivative, as in PyTorch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder._lowering.decompositions.creation import uniform_like
from anyorder._lowering.rules.creation import require
from anyorder._lowering.table import decomposition

# Integers come from the 53 bits of a uniform double. Up to this many, each has its share to within 0.1%.
_MOST_INTEGERS = 2**43


def _open_uniform(like: Tensor) -> Tensor:
    """Never 0 or 1, so that no logarithm of it, nor of an exponential draw, is infinite."""
    noise = uniform_like(like)
    return noise.clamp(min=torch.finfo(noise.dtype).eps / 4)


def _standard_exponential(like: Tensor) -> Tensor:
    return -torch.log1p(-_open_uniform(like))


def _check_law(x: Tensor, is_valid: bool) -> None:
    if not is_valid or not x.is_floating_point():
        raise ValueError("expected a tensor of floats, and parameters in range")


@decomposition("exponential.default")
def exponential(x: Tensor, rate: float = 1, generator: None = None) -> Tensor:
    _check_law(x, rate > 0)
    return (_standard_exponential(x) / rate).to(x.dtype)


@decomposition("log_normal.default")
def log_normal(x: Tensor, mean: float = 1, std: float = 2, generator: None = None) -> Tensor:
    _check_law(x, std > 0)
    return (torch.randn_like(x) * std + mean).exp()


@decomposition("cauchy.default")
def cauchy(x: Tensor, median: float = 0, sigma: float = 1, generator: None = None) -> Tensor:
    _check_law(x, sigma > 0)
    angle = math.pi * _open_uniform(x)
    return (median + sigma * angle.cos() / angle.sin()).to(x.dtype)


@decomposition("geometric.default")
def geometric(x: Tensor, p: float, generator: None = None) -> Tensor:
    if not 0 < p < 1:
        raise ValueError("p is not between 0 and 1")
    return ((_standard_exponential(x) / -math.log1p(-p)).floor() + 1).to(x.dtype)


@decomposition("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def normal(mean: Tensor | float, std: Tensor | float = 1, generator: None = None) -> Tensor:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    _check_law(tensors[0], isinstance(std, Tensor) or std >= 0)
    if isinstance(std, Tensor):
        require(std >= 0, "a standard deviation is negative")
    noise = torch.randn_like(sum(tensors[1:], tensors[0]), dtype=tensors[0].dtype)
    return (noise * std + mean).to(noise.dtype).detach()


@decomposition("normal.float_float")
def normal_of_size(mean: float, std: float, size: Sequence[int], **options: Any) -> Tensor:
    return torch.empty(size, dtype=options.get("dtype")).normal_(mean, std)


@decomposition("multinomial.default")
def multinomial(weights: Tensor, count: int, replacement: bool = False, generator: None = None) -> Tensor:
    """A race of exponential clocks, each running at its category's rate."""
    _check_law(weights, weights.ndim in (1, 2) and count > 0)
    weights = weights.detach()
    peak = weights.amax(-1, keepdim=True)
    require((weights >= 0) & (peak > 0) & (peak < math.inf), "the weights of a draw are not a distribution")
    rates = weights / peak
    if replacement or count == 1:
        rates = rates.unsqueeze(-2).expand(*rates.shape[:-1], count, -1)
        return (rates / _standard_exponential(rates)).argmax(-1)
    return (rates / _standard_exponential(rates)).topk(count)[1]


@decomposition("random.from")
def integers(x: Tensor, low: int, high: int | None, generator: None = None) -> Any:
    if high is None or high - low > _MOST_INTEGERS:
        return NotImplemented
    if x.is_floating_point():
        most = int(2 / torch.finfo(x.dtype).eps)
        least = -most
    else:
        least, most = (
            (0, 1) if x.dtype is torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        )
    if not least <= low < high <= most + 1:
        raise ValueError("the range is empty, or does not fit the dtype")
    return ((torch.rand_like(x, dtype=torch.float64) * (high - low)).long() + low).to(x.dtype)


@decomposition("randint_like.low_dtype")
def randint_like(x: Tensor, low: int, high: int, **options: Any) -> Any:
    return integers(torch.zeros_like(x, dtype=options.get("dtype")), low, high)


@decomposition("randint.low", "randint.low_generator")
def randint(low: int, high: int, size: Sequence[int], **options: Any) -> Any:
    return integers(torch.zeros(size, dtype=options.get("dtype") or torch.int64), low, high)


decomposition("random.to")(lambda x, high, generator=None: integers(x, 0, high))
decomposition("randint_like.default")(lambda x, high, **options: randint_like(x, 0, high, **options))
decomposition("randint.default", "randint.generator")(
    lambda high, size, **options: randint(0, high, size, **options)
)


@decomposition("randperm.default", "randperm.generator")
def randperm(count: int, **options: Any) -> Tensor:
    return torch.rand(count, dtype=torch.float64).argsort().to(options.get("dtype") or torch.int64)
