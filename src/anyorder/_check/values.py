"""Whether each gradient has the right value, and if not, why not."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from anyorder._check import graph
from anyorder._check.differences import Comparison, Line, Outcome
from anyorder._check.probe import Probe, wide
from anyorder._check.report import Fault, Finding
from anyorder._check.staircase import second_opinion

_BEYOND_DOUBT = 50  # A mismatch of this many times its estimated error needs no third opinion.


class Verdict(NamedTuple):
    """`line` is where the comparison was made. `only_here` marks a mismatch that no nearby point shares."""

    comparison: Comparison
    line: Line
    only_here: bool = False

    @property
    def outcome(self) -> Outcome:
        return self.comparison.outcome

    @property
    def is_beyond_doubt(self) -> bool:
        found = self.comparison
        return found.outcome is Outcome.DIFFERS and found.mismatch > _BEYOND_DOUBT * found.error


def judge(probe: Probe, index: int) -> Verdict:
    """Agreement counts only if its step could have shown a fault. A fault must recur nearby."""
    verdict = _by_best_step(probe, index)
    if verdict.outcome is not Outcome.AGREES:
        return verdict
    line = verdict.line
    here = second_opinion(line, verdict.comparison)
    if here.outcome is Outcome.AGREES:
        return verdict
    try:
        nearby = line.probe.nearby
        again = compare(nearby, index, nearby.gradients[index])
    except Exception:  # The point is outside the function's domain.
        return Verdict(Comparison(Outcome.UNRESOLVED), line)
    there = (
        second_opinion(again.line, again.comparison) if again.outcome is Outcome.AGREES else again.comparison
    )
    return Verdict(here if here.outcome is there.outcome else Comparison(Outcome.UNRESOLVED), line)


def _by_best_step(probe: Probe, index: int) -> Verdict:
    """A kink or an unlucky estimate spoils the comparison at one point, and a fault spoils it nearby too."""
    here = compare(probe, index, probe.gradients[index])
    if here.outcome is Outcome.AGREES:
        return here
    against = [here] if here.outcome is Outcome.DIFFERS else []
    for _ in range(2):
        probe = probe.nearby
        try:
            there = compare(probe, index, probe.gradients[index])
        except Exception:  # The point is outside the function's domain.
            break
        if there.outcome is Outcome.AGREES:
            if here.is_beyond_doubt and here.line.is_differentiable(here.comparison):
                return here._replace(only_here=True)
            return there
        against += [there] if there.outcome is Outcome.DIFFERS else []
        if len(against) == 3 or (len(against) == 2 and any(each.is_beyond_doubt for each in against)):
            return against[0]
    if len(against) > 1 or (here.is_beyond_doubt and here.line.is_differentiable(here.comparison)):
        return against[0]
    return here._replace(comparison=Comparison(Outcome.UNRESOLVED))


def compare(probe: Probe, index: int, gradient: Tensor) -> Verdict:
    """Along two random directions. The second goes uphill, where a small error of scale adds up."""
    anywhere, sizes = (wide(probe.draws.like(gradient)) for _ in range(2))
    uphill = torch.where(wide(gradient) == 0, sizes, sizes.copysign(wide(gradient)))
    verdicts = []
    for direction in (anywhere, uphill):
        line = Line(probe, index, gradient, direction)
        verdicts.append(Verdict(line.compare(), line))
        if verdicts[-1].outcome is Outcome.DIFFERS:
            return verdicts[-1]
    return next((each for each in verdicts if each.outcome is Outcome.AGREES), verdicts[0])


class Diagnosis:
    """Names the fault behind a mismatch. `lower` is the probe whose backward this probe is."""

    def __init__(self, probe: Probe, lower: Probe | None) -> None:
        self._probe, self._lower = probe, lower

    def __call__(self, index: int, verdict: Verdict) -> Finding:
        fault, cause = self._explain(index, verdict)
        return Finding(fault, self._probe.names[index], self._probe.order, describe(verdict), cause)

    def _explain(self, index: int, verdict: Verdict) -> tuple[Fault, str]:
        if self._opaque:
            ops = "; ".join(f"the backward of {name} {why}" for name, why in self._opaque.items())
            return Fault.NOT_DIFFERENTIABLE, (
                f"{ops}. Write it in differentiable PyTorch ops, outside no_grad and NumPy, or as a second "
                "autograd.Function."
            )
        if verdict.only_here:
            return Fault.WRONG_VALUE, (
                "a special case in the backward. The function is smooth here and the gradient is right at "
                "nearby points, so look at how exact zeros or ties are treated."
            )
        if places := self._guilty_detaches(index):
            return Fault.CUT, f"the .detach() or .data at {places}. Without it, the gradient is right."
        is_absent = not verdict.line.gradient.any()
        if self._lower is not None:
            if is_absent:
                return Fault.CUT, (
                    "the backward uses this value detached, or through a result that the forward computed "
                    "and saved. Only saved inputs and outputs carry a graph: recompute the rest from them."
                )
            return Fault.WRONG_VALUE, (
                "the backward's own derivative is wrong. Either it is hand-written, or the backward uses a "
                "value that has no graph: one that is detached, or that the forward computed and saved."
            )
        ops = " or ".join(self._custom_ops[index])
        if is_absent and ops:
            return Fault.CUT, f"the backward of {ops} returns None or zeros for this argument."
        if not ops:
            return Fault.CUT, (
                f"{'every' if is_absent else 'some'} path to the output leaves autograd, by .detach(), "
                ".data, .item(), no_grad, NumPy or torch.tensor(...). Otherwise a hook or a write through "
                ".data changes the gradient."
            )
        return Fault.WRONG_VALUE, (
            f"the backward of {ops} has a wrong formula or leaves out a path. An argument that is used in "
            "several places needs the sum of the gradients from all of them."
        )

    @cached_property
    def _opaque(self) -> dict[str, str]:
        return {} if self._lower is None else graph.opaque_backwards(self._lower)

    @cached_property
    def _custom_ops(self) -> list[list[str]]:
        return graph.custom_ops_by_variable(self._probe)

    @cached_property
    def _reattached(self) -> tuple[str, list[Tensor]]:
        """Where the function detaches, and its gradients if it did not."""
        mode = graph.Reattaching()
        try:
            with mode, self._probe.run() as run:
                gradients = run.backward(self._probe.fresh_cotangents())
        except Exception:  # As when the detached tensor goes on to NumPy.
            return "", []
        return ", ".join(mode.places), gradients

    def _guilty_detaches(self, index: int) -> str:
        places, gradients = self._reattached
        return (
            places
            if places and compare(self._probe, index, gradients[index]).outcome is Outcome.AGREES
            else ""
        )


def describe(verdict: Verdict) -> str:
    found, line = verdict.comparison, verdict.line
    slopes = f"autograd gives {found.claimed:.6g} and finite differences {found.measured:.6g}"
    text = f"along a random direction {slopes}"
    other = replace(line, direction=wide(line.probe.draws.like(line.direction))).central(found.step)
    if other is not None and found.claimed and found.measured and line.gradient.numel() > 1:
        factor = found.claimed / found.measured
        residual = float(other.claimed.sum() - factor * other.measured.sum())
        if abs(residual) < 0.002 * abs(factor - 1) * float(other.measured.norm()):
            return f"{text}: the whole gradient is {factor:.5g} times what it should be"
    return f"{text} (off by {found.mismatch:.2g})"
