"""Convolution as products of windows, so that a weight stays a matrix. Windows are joined slices."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyorder import _torch
from anyorder._ir.ops import Shape, with_size
from anyorder._lowering.table import decomposition
from anyorder._lowering.tape import ANY_BATCH, mapped

aten = torch.ops.aten

# Along the first axis, a product for each tap saves copying the windows, if it is deep enough to be quick.
_LEAST_DEPTH, _MOST_PRODUCTS = 32, 7
_MOST_STENCIL_TERMS, _MOST_STENCIL_OUTPUTS, _HALF_A_VECTOR = 27, 4, 8
_MOST_TAPS = 8  # That are joined at once. Doubling copies each twice as often.


class Sweep(NamedTuple):
    """How some windows of `size` taps move along one axis. The first starts `padding` before its start."""

    dim: int
    windows: int
    size: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def extent(self) -> int:
        return (self.windows - 1) * self.stride + (self.size - 1) * self.dilation + 1

    def tap(self, number: int) -> slice:
        """That element of every window, on the padded axis."""
        start = number * self.dilation
        return slice(start, start + (self.windows - 1) * self.stride + 1, self.stride)

    def window(self, number: int) -> range:
        """Its positions, on the axis without padding."""
        start = number * self.stride - self.padding
        return range(start, start + self.size * self.dilation, self.dilation)

    def taps(self, x: Tensor, fill: float = 0) -> list[Tensor]:
        padded = _padded(x, self.dim, self.padding, self.extent, fill)
        return [cut(padded, self.dim, self.tap(number)) for number in range(self.size)]

    def joined(self, x: Tensor, dim: int) -> Tensor:
        """The taps, side by side along `dim`. Many are joined by doubling, which takes few ops to compile."""
        if self.size <= _MOST_TAPS:
            return torch.cat(self.taps(x), dim)
        width, count = x.shape[dim], 1
        x = _padded(x, self.dim, self.padding, self.extent)
        while count < self.size:
            more = min(count, self.size - count)
            shift, step = more * self.dilation, self.stride if count + more == self.size else 1
            first = cut(x, self.dim, range(0, x.shape[self.dim] - shift, step))
            last = cut(x, self.dim, range(shift, x.shape[self.dim], step))
            x, count = (
                torch.cat([first, last.narrow(dim, (count - more) * width, more * width)], dim),
                count + more,
            )
        return x


def sweeps(first_dim: int, counts: Shape, *settings: Sequence[int]) -> list[Sweep]:
    """One for each axis, the last first. A setting of one number holds for all axes."""
    by_axis = [list(setting) * (len(counts) // len(setting)) for setting in settings]
    return [Sweep(dim, *own) for dim, own in enumerate(zip(counts, *by_axis, strict=True), first_dim)][::-1]


def cut(x: Tensor, dim: int, part: slice | range) -> Tensor:
    piece: Tensor = aten.slice(x, dim, part.start, part.stop, part.step)
    return piece


def _padded(x: Tensor, dim: int, before: int, width: int, fill: float = 0) -> Tensor:
    return F.pad(x, [0, 0] * (x.ndim - 1 - dim) + [before, width - before - x.shape[dim]], value=fill)


def shape_given_by(op: Any, *args: Any) -> Shape:
    """Runs PyTorch's own op on zeros, so that it checks the arguments. A free batch counts as one row."""

    def zeros(x: Tensor) -> Tensor:
        return torch.zeros([size // ANY_BATCH or size for size in x.shape], dtype=x.dtype)

    with _torch.undisturbed():
        result = op(*mapped(args, Tensor, zeros))
    return tuple((result if isinstance(result, Tensor) else result[0]).shape)


@decomposition("convolution.default")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    """Channels go last, where they fill vectors however narrow the image is."""
    settings = (stride, padding, dilation, transposed, output_padding, groups)
    widths = shape_given_by(aten.convolution, x, weight, bias, *settings)[2:]
    moves = sweeps(1, x.shape[2:] if transposed else widths, weight.shape[2:], stride, padding, dilation)
    if not transposed and _is_stencil(weight, groups, widths):
        y = _stencil(x, weight, groups, moves)
        return y if bias is None else y + bias.view(-1, *[1] * len(widths))
    x, weight = x.movedim(1, -1).unflatten(-1, (groups, -1)), weight.movedim(1, -1).unflatten(0, (groups, -1))
    if transposed:
        y = _by_group(x, weight.flatten(2).mT)
        for sweep in moves[::-1]:
            y = _added_back(y.chunk(sweep.size, -1), sweep, widths[sweep.dim - 1])
    elif x.shape[-1] == 1 < groups:
        y = (_windows(x.mT, moves, -2).unsqueeze(-3) * weight.flatten(2).movedim(0, -1)).sum(-2).mT
    elif math.prod(weight.shape[3:]) >= _LEAST_DEPTH and moves[-1].size <= _MOST_PRODUCTS:
        x, moves = _padded_for(x, moves)
        taps = moves[-1].taps(_windows(x, moves[:-1], -1))
        y, *others = map(_by_group, taps, weight.flatten(3).unbind(2))
        y = sum(others, y)
    else:
        y = _by_group(_windows(x, moves, -1), weight.flatten(2))
    y = y.flatten(-2)
    return (y if bias is None else y + bias).movedim(-1, 1).clone(memory_format=torch.contiguous_format)


def _is_stencil(weight: Tensor, groups: int, widths: Shape) -> bool:
    """Whether pixels fill vectors better than channels do.

    The length of a line does not count. It may change from call to call, and the step must keep its form.
    """
    terms, outputs = math.prod(weight.shape[1:]), len(weight) // groups
    is_small = terms <= _MOST_STENCIL_TERMS and max(weight.shape[2:]) <= _MOST_TAPS
    is_wide = len(widths) > 1 and widths[-1] >= _HALF_A_VECTOR
    return is_small and outputs <= _MOST_STENCIL_OUTPUTS and (is_wide or groups < _HALF_A_VECTOR)


def _stencil(x: Tensor, weight: Tensor, groups: int, moves: Sequence[Sweep]) -> Tensor:
    """A sum of shifted images, each times one number of the filter. Channels stay first."""
    x, moves = _padded_for(x.unflatten(1, (groups, -1)), [move._replace(dim=move.dim + 2) for move in moves])
    images = [x]
    for sweep in moves:
        images = [tap for taps in zip(*map(sweep.taps, images), strict=True) for tap in taps]
    images = [image.narrow(2, channel, 1) for channel in range(x.shape[2]) for image in images]
    factors = weight.reshape(groups, len(weight) // groups, len(images), *[1] * len(moves)).unbind(2)
    first, *others = map(torch.mul, images, factors)
    return sum(others, first).flatten(1, 2)


def _padded_for(x: Tensor, moves: Sequence[Sweep]) -> tuple[Tensor, list[Sweep]]:
    """With all the padding done first, every tap is a view of one array."""
    for sweep in moves:
        x = _padded(x, sweep.dim, sweep.padding, sweep.extent)
    return x, [sweep._replace(padding=0) for sweep in moves]


def _windows(x: Tensor, moves: Sequence[Sweep], dim: int) -> Tensor:
    x, moves = _padded_for(x, moves)
    for sweep in moves:
        x = sweep.joined(x, dim)
    return x


def _by_group(x: Tensor, weight: Tensor) -> Tensor:
    """(..., groups, K) and (groups, N, K) give (..., groups, N)."""
    if len(weight) == 1:
        return F.linear(x, weight[0])
    return (x.unsqueeze(-2) @ weight.mT).squeeze(-2)


def _added_back(taps: Sequence[Tensor], sweep: Sweep, width: int) -> Tensor:
    """The transpose of `Sweep.taps`."""
    zeros = taps[0].new_zeros(with_size(taps[0].shape, sweep.dim, sweep.extent))
    places = map(sweep.tap, range(sweep.size))
    first, *others = [
        zeros.slice_scatter(tap, sweep.dim, at.start, at.stop, at.step)
        for tap, at in zip(taps, places, strict=True)
    ]
    return _padded(sum(others, first), sweep.dim, -sweep.padding, width)


@decomposition("col2im.default")
def fold(
    x: Tensor,
    widths: Sequence[int],
    size: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Tensor:
    shape = shape_given_by(aten.col2im, x, widths, size, dilation, padding, stride)
    first = len(shape) - 2
    moves = [
        sweep._replace(windows=(shape[sweep.dim] + 2 * sweep.padding - sweep.extent) // sweep.stride + 1)
        for sweep in sweeps(first, (1, 1), size, stride, padding, dilation)[::-1]
    ]
    y: Tensor = x.unflatten(-1, [sweep.windows for sweep in moves]).unflatten(
        first - 1, (shape[first - 1], -1)
    )
    y = y.movedim(first, -1)
    for sweep in moves:
        y = _added_back(y.chunk(sweep.size, -1), sweep, shape[sweep.dim])
    return y.squeeze(-1).clone(memory_format=torch.contiguous_format)


@decomposition("unfold.default")
def unfold(x: Tensor, dim: int, size: int, step: int) -> Any:
    shape = shape_given_by(aten.unfold, x, dim, size, step)
    if not x.ndim or not size:
        return NotImplemented
    sweep = Sweep(dim % x.ndim, shape[dim % x.ndim], size, step)
    if size <= sweep.windows:
        return torch.stack(sweep.taps(x), -1)
    windows = [cut(x, sweep.dim, sweep.window(number)) for number in range(sweep.windows)]
    return torch.stack([window.movedim(sweep.dim, -1) for window in windows], sweep.dim)


def _padding_from_within(op: Any, reflects: bool) -> Any:
    def edge(x: Tensor, dim: int, size: int, is_first: bool) -> Tensor:
        if reflects:
            return x.narrow(dim, 1 if is_first else -1 - size, size).flip(dim)
        return x.narrow(dim, 0 if is_first else -1, 1).expand(with_size(x.shape, dim, size))

    def pad(x: Tensor, padding: Sequence[int]) -> Tensor:
        shape = shape_given_by(op, x, padding)
        for dim, before, after in zip(range(x.ndim)[::-1], padding[::2], padding[1::2], strict=False):
            first = [edge(x, dim, before, True)] if before > 0 else []
            last = [edge(x, dim, after, False)] if after > 0 else []
            x = torch.cat([*first, x, *last], dim).narrow(dim, max(0, -before), shape[dim])
        return x

    return pad


for _name in [f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)]:
    decomposition(f"{_name}.default")(_padding_from_within(getattr(aten, _name), "reflection" in _name))
