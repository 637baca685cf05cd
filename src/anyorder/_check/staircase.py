"""A second opinion on a gradient that agrees with a small step.

A path that is rounded is a staircase, and a small step stays on one stair. It then misses that path, as does
a gradient from which the path is cut, and the two agree. Long steps span many stairs, and their slopes
all differ from the small step's by the same amount. Curvature, kinks and single jumps give no such plateau.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from anyorder._check.differences import LARGEST_STEP, MARGIN, Comparison, Line, Outcome, size_of
from anyorder._check.probe import wide

_RATIO = 2.5  # Half precision leaves few steps between those that are too curved and those that are too fine.
_STAIRS = 4  # How many a step must span to see the slope of a staircase.
_PLATEAU = 2  # A gap of this many times its error is too steady to be noise.
_GROSS = 0.05  # Where only long steps can see, they rule out errors above this share.


class _Rung(NamedTuple):
    step: float
    claimed: Tensor
    measured: Tensor
    bend: Tensor


def second_opinion(line: Line, agreed: Comparison) -> Comparison:
    """`agreed` if steps that are long enough to see through rounding bear it out."""
    if not line.probe.unseen_epsilon:
        return agreed
    found = _along(line, agreed)
    if found.outcome is Outcome.AGREES and line.probe.unseen_epsilon > torch.finfo(torch.float32).eps:
        # A random direction may move a norm by less than one stair of half precision, or cancel out.
        for signs in (line.probe.values[line.index], line.gradient):
            other = replace(line, direction=line.direction.copysign(wide(signs)))
            if _along(other, agreed).outcome is not Outcome.AGREES:
                return Comparison(Outcome.UNRESOLVED)
    return found


def _along(line: Line, agreed: Comparison) -> Comparison:
    probe, scale = line.probe, line.probe.scales[line.index]
    shortest = _STAIRS * probe.unseen_epsilon * scale
    if agreed.step >= max(shortest, LARGEST_STEP * scale / _RATIO**2):
        return agreed
    fine = line.central(agreed.step) or line.one_sided(agreed.step)
    if fine is None:
        return agreed
    could_see, is_suspect = agreed.step >= shortest, False
    for rung, finer in itertools.pairwise(_rungs(line, max(agreed.step, min(shortest, 1e-6 * scale)))):
        size = max(size_of(rung.measured), size_of(fine.measured))
        gap = float((rung.measured - fine.measured).norm())
        if gap <= MARGIN * probe.rounding / agreed.step:  # Too noisy to stand in for the gradient.
            gap = abs(float(rung.measured.sum() - rung.claimed.sum()))
        floor = probe.tolerance * size + probe.rounding / rung.step
        could_see |= rung.step >= shortest and gap <= floor + _GROSS * size
        if gap <= floor:
            break
        bend = rung.bend * finer.step / rung.step - finer.bend  # Less curvature's share of it.
        error = max(float((rung.measured - finer.measured).norm()), float(bend.norm()))
        # A kink close by bends each output by just its gap.
        is_kink = float(((rung.measured - fine.measured).abs() - rung.bend.abs()).norm()) < gap / 3
        if gap > _PLATEAU * error and not is_kink and _is_steady(line, rung.step, gap / size):
            if gap > MARGIN * error:
                claimed, measured = float(rung.claimed.sum()), float(rung.measured.sum())
                return Comparison(Outcome.DIFFERS, claimed, measured, error, size, rung.step)
            is_suspect = True
    return agreed if could_see and not is_suspect else Comparison(Outcome.UNRESOLVED)


def _rungs(line: Line, shortest: float) -> Iterator[_Rung]:
    """From a tenth of the variable, or of 1 if that is more, since it may be added to a larger one."""
    step = LARGEST_STEP * max(line.probe.scales[line.index], 1)
    while step > shortest / _RATIO:
        ahead, behind = line.one_sided(step), line.one_sided(-step)
        if ahead is not None and behind is not None:
            claimed, measured = ((a + b) / 2 for a, b in zip(ahead, behind, strict=True))
            yield _Rung(step, claimed, measured, (ahead.measured - behind.measured) / 2)
        step /= _RATIO


def _is_steady(line: Line, step: float, share: float) -> bool:
    """Whether the gradient is straight over the step. With a ripple, which long steps miss, it is not."""
    try:
        ahead, behind = (wide(line.at(each).gradients[line.index]) for each in (step, -step / _RATIO))
    except Exception:
        return False
    here = wide(line.gradient)
    return float(((ahead + _RATIO * behind) / (1 + _RATIO) - here).norm()) <= share * float(here.norm()) / 4
