"""Comparison with another implementation, device or dtype."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anyorder._check.behaviour import percent
from anyorder._check.probe import NOISE_MARGIN, Probe, norm, relative_difference, wide
from anyorder._check.report import Fault, Finding, first_line
from anyorder._check.start import first_probe
from anyorder._check.subject import Subject

Reference = Callable[..., Any] | torch.dtype | torch.device | str


def pair_with(subject: Subject, inputs: Any, reference: Reference) -> tuple[Subject, Subject]:
    """Copies of the subject and the reference whose variables correspond one to one."""
    ours, theirs = copy.copy(subject), copy.copy(subject)
    if isinstance(reference, torch.dtype):
        if not reference.is_floating_point:
            raise ValueError(f"reference must be a floating-point dtype, not {reference}")
        theirs.dtype = reference
    elif isinstance(reference, torch.device | str):
        try:
            theirs.device = torch.empty(0, device=reference).device
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"reference must name a device that is available, not {reference!r}") from error
    elif callable(reference):
        theirs = Subject(reference, inputs)
        if model := next(([x] for x in theirs.parameters.values() if x.is_floating_point()), None):
            theirs.device = model[0].device
            if {x.dtype for x in theirs.parameters.values()} != {x.dtype for x in ours.parameters.values()}:
                theirs.dtype = model[0].dtype
        matches = _matching_variables(ours, theirs)
        ours.variables = {name: ours.variables[name] for name in matches}
        theirs.variables = matches
    else:
        raise TypeError(f"reference must be a callable, a dtype or a device, not {type(reference).__name__}")
    return ours, theirs


def _matching_variables(ours: Subject, theirs: Subject) -> dict[str, Tensor]:
    """Parameters are matched by name, or else by value."""
    matches = {}
    shared = {id(x) for x in (*theirs.inputs.values(), *theirs.parameters.values())}
    spare = {name: x for name, x in theirs.parameters.items() if name not in ours.parameters}
    for name, x in ours.variables.items():
        if id(x) in shared:
            matches[name] = x
        elif name in theirs.parameters and theirs.parameters[name].shape == x.shape:
            matches[name] = theirs.parameters[name]
        elif twin := next((key for key, other in spare.items() if _same_weights(x, other)), None):
            matches[name] = spare.pop(twin)
    return matches


def compare_with(ours: Subject, theirs: Subject, order: int, notes: list[str]) -> Iterator[Finding]:
    probe, other = first_probe(ours), first_probe(theirs)
    findings = list(_compare_outputs(probe, other, ours, theirs))
    if findings and (ours.is_random or theirs.is_random) and not ours.in_eval_mode:
        ours.in_eval_mode = theirs.in_eval_mode = True
        notes.append("The reference draws other random numbers, so the two were compared in eval mode.")
        yield from compare_with(ours, theirs, order, notes)
    elif findings and ours.is_random and theirs.is_random:
        notes[-1] = "The reference draws other random numbers, even in eval mode, so it was not compared."
    elif findings:
        yield from findings
    elif probe.values:
        yield from _compare_gradients(probe, other, order, notes)


def _compare_outputs(probe: Probe, other: Probe, ours: Subject, theirs: Subject) -> Iterator[Finding]:
    shapes, other_shapes = ([tuple(y.shape) for y in each.outputs.values()] for each in (probe, other))
    if shapes != other_shapes:
        detail = f"its shapes are {shapes}, and the reference's are {other_shapes}"
        yield Finding(
            Fault.REFERENCE, "output", 0, detail, "the two return different things, or in another order."
        )
        return
    pairs = zip(ours.variables.items(), theirs.variables.values(), strict=True)
    if unequal := [name for (name, x), y in pairs if not _same_weights(x, y)]:
        cause = f"the two hold different weights, such as {unequal[0]}. Copy them with load_state_dict."
    else:
        cause = "the two compute different functions, so their gradients were not compared."
    differences = _beyond_rounding(probe, other, of_outputs=True)
    for index, detail in differences.items():
        yield Finding(Fault.REFERENCE, list(probe.outputs)[index], 0, detail, cause)


def _compare_gradients(probe: Probe, other: Probe, order: int, notes: list[str]) -> Iterator[Finding]:
    cause = (
        "the outputs agree, so one of the two backwards is wrong or loses precision. If finite differences "
        "find nothing at this order, check the reference."
    )
    while True:
        try:
            other = other.like(probe)
            differences = _beyond_rounding(probe, other)
            if differences:  # At a kink the two may choose different slopes.
                moved = replace(
                    other, values=[a.to(b) for a, b in zip(probe.nearby.values, other.values, strict=True)]
                )
                confirmed = _beyond_rounding(probe.nearby, moved)
                for index in sorted(differences.keys() & confirmed.keys()):
                    yield Finding(Fault.REFERENCE, probe.names[index], probe.order, differences[index], cause)
                if confirmed:
                    return
            if probe.order == order:
                return
            probe, other = probe.next_order(), other.next_order()
        except Exception as error:
            notes.append(f"The reference was not compared from order {probe.order} on ({first_line(error)})")
            return


def _beyond_rounding(probe: Probe, other: Probe, of_outputs: bool = False) -> dict[int, str]:
    """Rounding is measured, by moving every variable a few units in the last place of the coarser side."""
    coarse = max(probe, other, key=lambda each: each.epsilon)
    shaken = coarse.shaken()
    columns = [
        each.outputs.values() if of_outputs else each.gradients for each in (probe, other, coarse, shaken)
    ]
    differences = {}
    for index, tensors in enumerate(zip(*columns, strict=True)):
        got, expected, base, moved = map(wide, tensors)
        gap = torch.where((got == expected) | (got.isnan() & expected.isnan()), 0, got - expected)
        expected = expected.nan_to_num(0, 0, 0)
        noise = NOISE_MARGIN * norm((moved - base).nan_to_num(0, 0, 0))
        noise += NOISE_MARGIN * coarse.hidden_rounding if of_outputs else coarse.noise[index]
        if not norm(gap) <= coarse.tolerance * norm(expected) + noise:
            share = percent(relative_difference(expected + gap, expected))
            differences[index] = f"it differs by {share} overall, and by up to {float(gap.abs().max()):.3g}"
    return differences


def _same_weights(a: Tensor, b: Tensor) -> bool:
    """Either may have been rounded to the other's type."""
    return a.shape == b.shape and (torch.equal(a, b.to(a)) or torch.equal(a.to(b), b))
