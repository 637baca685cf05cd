"""Makes the random numbers of a launch beforehand: those that the seed gives the plain loop, in its order.

A *draw* is a call of one of PyTorch's samplers that no value of the step enters. `decompositions/sampling.py`
restates the others as functions of draws.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._lowering.devices import is_capturing
from anyorder._lowering.operators import SURVIVORS

aten = torch.ops.aten


def _fill_with_survivors(out: Tensor, rate: float, generator: torch.Generator | None) -> Tensor:
    if out.is_cpu:
        return out.bernoulli_(1 - rate, generator=generator)
    # An accelerator's dropout is one kernel, with numbers of its own.
    return out.copy_(torch.dropout(torch.ones_like(out), rate, True) != 0)


# The samplers that take only a shape and a dtype from their first argument, each with its in-place form.
FILLS: dict[Any, Callable[..., Tensor]] = {
    aten.uniform.default: Tensor.uniform_,
    aten.normal_functional.default: Tensor.normal_,
    aten.bernoulli.p: Tensor.bernoulli_,
    aten.exponential.default: Tensor.exponential_,
    aten.cauchy.default: Tensor.cauchy_,
    aten.log_normal.default: Tensor.log_normal_,
    aten.geometric.default: Tensor.geometric_,
    **dict.fromkeys((aten.random.default, aten.random.to, getattr(aten.random, "from")), Tensor.random_),
    SURVIVORS: _fill_with_survivors,
}


def is_draw(op: Any) -> bool:
    return op is not None and torch.Tag.nondeterministic_seeded in op.tags


class Draw(NamedTuple):
    """One step's call. The arguments of a fill leave out its tensor."""

    op: Any
    shape: tuple[int, ...]
    dtype: torch.dtype
    args: tuple[Any, ...]
    options: dict[str, Any]
    generator: torch.Generator | None

    def device_for(self, device: torch.device) -> torch.device:
        """A loop on an accelerator may draw on the host."""
        return self.generator.device if self.generator and self.generator.device.type == "cpu" else device

    def once(self, device: torch.device) -> Tensor:
        device = self.device_for(device)
        if self.op in FILLS:
            # Under vmap, a random tensor is mapped if each sample is to have its own numbers.
            blank = torch.rand(0, device=device).new_empty(self.shape, dtype=self.dtype)
            return FILLS[self.op](blank, *self.args, generator=self.generator)
        options = self.options | {"device": device} if "device" in self.options else self.options
        drawn: Tensor = self.op(*self.args, **options, generator=self.generator)
        return drawn


def draw_steps(draws: Sequence[Draw], steps: int, reverse: bool, device: torch.device) -> list[Tensor]:
    """For each draw, the numbers of all steps, time first. With `reverse`, the last step draws first."""
    if _torch.is_recording() or device.type == "meta" or not steps:
        return [_for_a_graph(draw, steps, device) for draw in draws]
    order = slice(None, None, -1 if reverse else 1)
    if _torch.transforms_active() or not all(draw.op in FILLS for draw in draws):
        drawn = [[draw.once(device) for draw in draws] for _ in range(steps)]
        return [torch.stack(column) for column in zip(*drawn[order], strict=True)]
    if device.type == "cpu" and (stream := _as_one_stream(draws, steps)) is not None:
        parts = (stream.flip(0) if reverse else stream).split([math.prod(draw.shape) for draw in draws], 1)
        return [part.view(steps, *draw.shape) for part, draw in zip(parts, draws, strict=True)]
    noise = [torch.empty(steps, *d.shape, dtype=d.dtype, device=d.device_for(device)) for d in draws]
    calls = [(FILLS[draw.op], draw.args, draw.generator) for draw in draws]
    for parts in zip(*[whole.unbind()[order] for whole in noise], strict=True):
        for part, (fill, args, generator) in zip(parts, calls):  # noqa: B905 - `strict` costs as much as a fill.
            fill(part, *args, generator=generator)
    return noise


def _as_one_stream(draws: Sequence[Draw], steps: int) -> Tensor | None:
    """One row for each step, from one call, if that gives the numbers of the loop's many calls."""
    first, sizes = draws[0], [math.prod(draw.shape) for draw in draws]
    if any(draw._replace(shape=first.shape) != first for draw in draws[1:]):
        return None
    fill = FILLS[first.op]
    stride = _torch.stride_of_one_stream(fill, first.dtype, sizes)
    if stride is None:
        return None
    width = sum(sizes)
    blank = torch.empty_strided((steps, width), (width * stride, stride), dtype=first.dtype, device="cpu")
    return fill(blank, *first.args, generator=first.generator).contiguous()


def _for_a_graph(draw: Draw, steps: int, device: torch.device) -> Tensor:
    """A graph cannot hold a call for each step, and compilers have generators of their own anyway.

    Every compiler and exporter knows `rand`, `randn` and `randint`.
    """
    size, fill = (steps, *draw.shape), FILLS.get(draw.op)
    options: dict[str, Any] = {"device": draw.device_for(device)}
    options |= {} if draw.generator is None else {"generator": draw.generator}
    if fill is Tensor.normal_:
        mean, std = draw.args
        return torch.randn(size, dtype=draw.dtype, **options).mul(std).add(mean)
    if fill is Tensor.random_ and draw.args and draw.args[-1] is not None:
        return torch.randint(*draw.args, size, **options).to(draw.dtype)  # type: ignore[call-overload, no-any-return]
    if draw.op in _FROM_UNIFORM:
        uniform = torch.rand(size, dtype=torch.promote_types(draw.dtype, torch.float32), **options)
        return _FROM_UNIFORM[draw.op](uniform, *draw.args).to(draw.dtype)
    if fill is not None:
        return draw._replace(shape=size).once(device)
    drawn = [draw.once(device) for _ in range(steps)]
    return torch.stack(drawn) if drawn else torch.empty(size, dtype=draw.dtype, device=device)


_FROM_UNIFORM: dict[Any, Callable[..., Tensor]] = {
    aten.uniform.default: lambda u, low, high: u * (high - low) + low,
    aten.bernoulli.p: lambda u, p: u < p,
    SURVIVORS: lambda u, rate: u >= rate,
    # Never zero, whose logarithm a Gumbel draw would take.
    aten.exponential.default: lambda u, rate: (-u.clamp(min=torch.finfo(u.dtype).eps / 4)).log1p() / -rate,
    aten.randperm.generator: lambda u, count: u.argsort(),
}


def remember(generators: Sequence[torch.Generator | None], device: torch.device) -> Callable[[], None]:
    """A function that puts the generators back as they are now. None stands for the device's own."""
    setters: list[Callable[[], Any]] = []
    is_deferred = _torch.is_recording() or device.type == "meta" or is_capturing(device)
    for generator in () if is_deferred else set(generators):
        if generator is None and device.type != "cpu":
            module = torch.get_device_module(device)
            setters.append(functools.partial(module.set_rng_state, module.get_rng_state(device), device))
        else:
            own = generator or torch.default_generator
            setters.append(functools.partial(own.set_state, own.get_state()))

    def put_back() -> None:
        for setter in setters:
            setter()

    return put_back
