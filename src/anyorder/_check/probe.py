"""A function at one point, with fixed random cotangents.

A function's backward is another function, of its variables and cotangents. So each check is written once,
for a first derivative, and `Probe.next_order` takes it to any order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from anyorder._check.subject import Call

_JITTER = 0.02  # Far beyond the small steps of a finite difference, yet still near the user's point.
NOISE_MARGIN = 10  # How many times a sample of rounding noise a difference must be, to count.


class Draws:
    """Random numbers from a generator of the checker's own, so that a report can be reproduced."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(20_011)

    def like(self, x: Tensor) -> Tensor:
        """Either sign, with sizes from 0.5 to 1.5: no element is left out and none dominates."""
        uniform = torch.rand(x.shape, generator=self._generator, dtype=torch.float32, device="cpu") * 2 - 1
        return (uniform + torch.where(uniform < 0, -0.5, 0.5)).to(x)


class Run(NamedTuple):
    """A call whose graph is alive."""

    leaves: list[Tensor]
    call: Call

    @property
    def outputs(self) -> list[Tensor]:
        return list(self.call.outputs.values())

    def backward(self, cotangents: Sequence[Tensor], create_graph: bool = False) -> list[Tensor]:
        """The gradient of every leaf, with zeros where none arrives."""
        live = [
            (y, cotangent) for y, cotangent in zip(self.outputs, cotangents, strict=True) if y.requires_grad
        ]
        gradients: Sequence[Tensor | None] = [None] * len(self.leaves)
        if live:
            outputs, seeds = zip(*live, strict=True)
            gradients = torch.autograd.grad(
                outputs, self.leaves, seeds, retain_graph=True, create_graph=create_graph, allow_unused=True
            )
        pairs = zip(self.leaves, gradients, strict=True)
        return [torch.zeros_like(x) if gradient is None else gradient.to_dense() for x, gradient in pairs]


@dataclass(frozen=True, eq=False)
class Probe:
    """`epsilon` is that of the coarsest type that the function computes in.

    `hidden_rounding` is error in the outputs that their size does not show, since terms have cancelled.
    `unseen_epsilon` is that of the type that a path outside autograd may round to, or 0 if there is none.
    """

    function: Callable[[Sequence[Tensor]], AbstractContextManager[Call]]
    names: list[str]
    values: list[Tensor]
    cotangents: list[Tensor]
    epsilon: float
    draws: Draws
    order: int = 1
    hidden_rounding: float = 0.0
    unseen_epsilon: float = 0.0

    @property
    def tolerance(self) -> float:
        """Relative errors below this are never reported."""
        return max(1e-5, 1.5 * math.sqrt(self.epsilon))

    @contextmanager
    def run(self) -> Iterator[Run]:
        leaves = [value.clone().requires_grad_() for value in self.values]
        with self.function(leaves) as call:
            yield Run(leaves, call)

    def fresh_cotangents(self) -> list[Tensor]:
        return [cotangent.clone() for cotangent in self.cotangents]

    @cached_property
    def outputs(self) -> dict[str, Tensor]:
        with self.run() as run:
            return {name: y.detach() for name, y in run.call.outputs.items()}

    @cached_property
    def gradients(self) -> list[Tensor]:
        with self.run() as run:
            return snapshot(run.backward(self.fresh_cotangents()))

    @cached_property
    def scales(self) -> list[float]:
        return [typical_size(value) for value in self.values]

    def weighted_change(self, other: Probe) -> Tensor:
        """How far each output moves on the way to another point, times its cotangent, as one vector."""
        if any(y.shape != other.outputs[name].shape for name, y in self.outputs.items()):
            raise ValueError("an output changed its shape")
        outputs, cotangents = self._flat
        change = (_flatten(other.outputs.values()) - outputs) * cotangents
        return change.masked_fill_(cotangents == 0, 0)  # Infinite outputs have no cotangent.

    @cached_property
    def _flat(self) -> tuple[Tensor, Tensor]:
        return _flatten(self.outputs.values()), _flatten(self.cotangents)

    @cached_property
    def rounding(self) -> float:
        """The size of the error in a weighted change."""
        outputs, cotangents = self._flat
        return max(self.hidden_rounding, self.epsilon * norm(outputs.nan_to_num(0, 0, 0) * cotangents))

    @property
    def is_chaotic(self) -> bool:
        """Whether the last bits of the variables decide the leading digits of the outputs."""
        outputs, _ = self._flat
        return self.rounding > self.tolerance * max(1, norm(outputs.nan_to_num(0, 0, 0)))

    @cached_property
    def noise(self) -> list[float]:
        """For each gradient, a difference that rounding explains, even if the true gradient is zero."""
        rescaled = replace(self, cotangents=[cotangent * 0.7 for cotangent in self.cotangents]).gradients
        largest = max(norm(g) * scale for g, scale in zip(self.gradients, self.scales, strict=True))
        limits = []
        for gradient, again, scale in zip(self.gradients, rescaled, self.scales, strict=True):
            expected = max(self.epsilon * largest / scale, self.rounding / max(scale, 1))
            # A backward that is not linear in its cotangent is wrong, not noisy.
            observed = min(norm(wide(again) / 0.7 - wide(gradient)), 100 * expected)
            limits.append(NOISE_MARGIN * (expected + observed))
        return limits

    def differing(self, gradients: Sequence[Tensor], expected: Sequence[Tensor]) -> dict[int, float]:
        """The relative difference of each gradient that differs from the expected by more than rounding."""
        return {
            index: relative_difference(got, wanted)
            for index, (got, wanted) in enumerate(zip(gradients, expected, strict=True))
            if not (gap := norm(wide(got) - wide(wanted))) <= self.tolerance * norm(wanted)
            and not gap <= self.noise[index]
        }

    @cached_property
    def nearby(self) -> Probe:
        """A random point close by, which is on no kink or tie even if this one is.

        Signs are kept and large values shrink, so as to stay within domains such as x > 0 and |x| ≤ 1.
        """
        values = []
        for x, scale in zip(self.values, self.scales, strict=True):
            share = _JITTER * self.draws.like(x).abs()
            outward = torch.where(x < 0, -scale, scale).to(x)
            values.append(torch.where(x.abs() < _JITTER * scale, x + share * outward, x * (1 - share)))
        return replace(self, values=values)

    def shaken(self) -> Probe:
        """A random point a few units in the last place away."""
        return replace(self, values=[x * (1 + 4 * self.epsilon * self.draws.like(x)) for x in self.values])

    def next_order(self) -> Probe:
        """The backward of this function. Its outputs are this one's gradients."""
        count = len(self.values)

        @contextmanager
        def backward(leaves: Sequence[Tensor]) -> Iterator[Call]:
            with self.function(leaves[:count]) as call:
                pairs = zip(call.outputs.values(), leaves[count:], strict=True)
                cotangents = [cotangent * y.isfinite() for y, cotangent in pairs]
                gradients = Run(list(leaves[:count]), call).backward(cotangents, create_graph=True)
                outputs = {
                    f"the gradient of {name}": g for name, g in zip(self.names, gradients, strict=True)
                }
                yield Call(outputs, call.given)

        names = [*self.names, *(f"the cotangent of {name}" for name in self.outputs)]
        # A gradient has the inverse units of its variable, so these weights give each an equal say.
        weights = [scale / max(self.scales) for scale in self.scales]
        cotangents = [self.draws.like(x) * weight for x, weight in zip(self.values, weights, strict=True)]
        values = [*self.values, *self.cotangents]
        rounding = self.rounding * max(
            w / max(scale, 1) for w, scale in zip(weights, self.scales, strict=True)
        )
        following = replace(self, function=backward, names=names, values=values, cotangents=cotangents)
        return replace(following, order=self.order + 1, hidden_rounding=rounding)

    def like(self, other: Probe) -> Probe:
        """This function with the other's cotangents."""
        pairs = zip(other.cotangents, self.outputs.values(), strict=True)
        return replace(self, cotangents=[cotangent.to(y) for cotangent, y in pairs])


def snapshot(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A faulty backward may return memory that it later writes to."""
    return [x.detach().clone() for x in tensors]


def wide(x: Tensor) -> Tensor:
    return x.detach().cpu().double()


def norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(wide(x)))


def relative_difference(a: Tensor, b: Tensor) -> float:
    gap = norm(wide(a) - wide(b))
    return gap and gap / (norm(b) or norm(a))


def typical_size(x: Tensor) -> float:
    """The upper quartile of a sample, leaving out zeros and infinities. A few outliers do not move it."""
    sizes = x.flatten()[:: x.numel() // 4096 | 1].abs()
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    return float(sizes.kthvalue(math.ceil(0.75 * len(sizes))).values) if len(sizes) else 1.0


def _flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([wide(x).flatten() for x in tensors])
