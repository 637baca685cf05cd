"""Finite differences along one direction, with an estimate of their own error.

No one step suits every function: large steps cross kinks and small ones drown in rounding. So steps go down a
ladder, and a gradient is called wrong only where neighbouring steps agree with each other and not with it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from anyorder._check.probe import Probe, wide

LARGEST_STEP = 0.1
_RUNGS = 10
MARGIN = 6  # A mismatch counts when it is this many times the estimated error.
_SETTLED = 0.1  # An estimate whose own error is a larger share than this says nothing.


class Outcome(Enum):
    AGREES = auto()
    DIFFERS = auto()
    UNRESOLVED = auto()


class Comparison(NamedTuple):
    """Two values of one directional derivative.

    `error` and `size` belong to `measured`. A size of zero means that the outputs moved by rounding at most.
    """

    outcome: Outcome
    claimed: float = 0.0
    measured: float = 0.0
    error: float = 0.0
    size: float = 0.0
    step: float = 0.0

    @property
    def mismatch(self) -> float:
        return abs(self.claimed - self.measured)


class Slopes(NamedTuple):
    """Terms whose sums are one directional derivative: by the gradient, and by a difference of outputs."""

    claimed: Tensor
    measured: Tensor


@dataclass(frozen=True)
class Line:
    """The points reached by moving one variable along `direction`, which is in float64."""

    probe: Probe
    index: int
    gradient: Tensor
    direction: Tensor

    def compare(self) -> Comparison:
        probe = self.probe
        step = 4 * math.sqrt(probe.epsilon) * probe.scales[self.index]
        quick = self.one_sided(step)
        if quick is not None and self._agree_closely(quick):
            return Comparison(Outcome.AGREES, step=step)
        estimates: list[Comparison] = []
        for estimate in self._estimates():
            if estimate.outcome is Outcome.AGREES and not (
                estimate.size == 0 and any(map(self._refutes, estimates))
            ):
                return estimate
            estimates.append(estimate)
        return self._weigh(estimates)

    def central(self, step: float) -> Slopes | None:
        ahead, behind = self.one_sided(step), self.one_sided(-step)
        return None if ahead is None or behind is None else _mean(ahead, behind)

    def is_differentiable(self, found: Comparison) -> bool:
        """Whether slopes add up over directions. A kink such as a tied median is smooth along any line."""
        other = wide(self.probe.draws.like(self.direction))
        directions = (self.direction, other, self.direction + other)
        a, b, both = (replace(self, direction=direction).central(found.step) for direction in directions)
        if a is None or b is None or both is None:
            return False
        return size_of(a.measured + b.measured - both.measured) < found.mismatch / MARGIN**2

    def at(self, step: float) -> Probe:
        values = list(self.probe.values)
        x = values[self.index]
        values[self.index] = torch.empty_like(x).copy_(wide(x) + step * self.direction)
        return replace(self.probe, values=values)

    def one_sided(self, step: float) -> Slopes | None:
        """None if the step leaves the function's domain, or changes the shape of an output."""
        x, there = self.probe.values[self.index], self.at(step)
        try:
            measured = self.probe.weighted_change(there) / step
        except Exception:
            return None
        moved = (wide(there.values[self.index]) - wide(x)).nan_to_num(0, 0, 0)  # The step as it was rounded.
        return Slopes(wide(self.gradient) * moved / step, measured) if math.isfinite(measured.sum()) else None

    def _steps(self) -> list[float]:
        """In proportion to the variable, and to 1, since a tiny variable may be added to a larger one."""
        ratio = max(2, self.probe.epsilon ** (-1 / 12))
        ladder = [LARGEST_STEP / ratio**rung for rung in range(_RUNGS)]
        relative = [step * self.probe.scales[self.index] for step in ladder]
        return [step for step in ladder if step > ratio * relative[0]] + relative

    def _estimates(self) -> Iterator[Comparison]:
        """From the largest step down. Each is judged by the steps on either side of it."""
        epsilon, rounding = self.probe.epsilon, self.probe.rounding
        coarser: _Rung | None = None
        for position, step in enumerate(self._steps()):
            ahead, behind = self.one_sided(step), self.one_sided(-step)
            if ahead is None or behind is None:
                continue
            slopes, bend = _mean(ahead, behind), (ahead.measured - behind.measured) / 2
            effect = max(size_of(ahead.measured), size_of(behind.measured), size_of(slopes.claimed)) * step
            is_idle = position == 0 and effect <= rounding * epsilon**-0.25
            if is_idle or not (effect or self.gradient.any()):
                yield Comparison(Outcome.AGREES, step=step)
            elif self._agree_closely(slopes):
                yield Comparison(Outcome.AGREES, size=size_of(slopes.claimed), step=step)
            roughness = size_of(bend)
            if coarser is not None:
                drift = size_of(slopes.measured - coarser.slopes.measured)
                error = max(coarser.roughness, drift, rounding / coarser.step)
                claimed, measured = (float(terms.sum()) for terms in coarser.slopes)
                size = size_of(coarser.slopes.measured)
                if size * coarser.step <= MARGIN * rounding and not self.probe.is_chaotic:
                    size = 0.0
                yield Comparison(Outcome.UNRESOLVED, claimed, measured, error, size, coarser.step)
                # Curvature bends the line in proportion to the step, and is harmless. Kinks and noise do not.
                shrink = step / coarser.step
                roughness = max(size_of(bend - coarser.bend * shrink), drift * shrink**2)
            coarser = _Rung(step, slopes, bend, roughness)

    def _agree_closely(self, slopes: Slopes) -> bool:
        return abs(float(slopes.claimed.sum() - slopes.measured.sum())) < self.probe.tolerance * size_of(
            slopes.claimed
        )

    def _refutes(self, estimate: Comparison) -> bool:
        if estimate.mismatch <= MARGIN * estimate.error + self.probe.tolerance * estimate.size:
            return False
        if estimate.size == 0:  # A saturated function may have a true slope too slight to move its output.
            return estimate.mismatch * estimate.step > MARGIN * self.probe.epsilon
        return estimate.error < _SETTLED * estimate.size

    def _weigh(self, estimates: list[Comparison]) -> Comparison:
        against = min(filter(self._refutes, estimates), key=lambda estimate: estimate.error, default=None)
        if against is not None and not any(
            each.mismatch + each.error < against.mismatch / 2 and each.size for each in estimates
        ):
            return against._replace(outcome=Outcome.DIFFERS)
        steps = [each.step for each in estimates if each.mismatch + each.error < each.size * _SETTLED / 2]
        return Comparison(Outcome.AGREES, step=steps[0]) if steps else Comparison(Outcome.UNRESOLVED)


class _Rung(NamedTuple):
    step: float
    slopes: Slopes
    bend: Tensor
    roughness: float


def _mean(a: Slopes, b: Slopes) -> Slopes:
    return Slopes((a.claimed + b.claimed) / 2, (a.measured + b.measured) / 2)


def size_of(terms: Tensor) -> float:
    """How large their sum is, or would be but for a lucky cancellation."""
    return max(float(terms.norm()), abs(float(terms.sum())))
