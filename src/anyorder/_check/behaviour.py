"""Faults that a single backward on a contiguous cotangent does not show."""

import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd import forward_ad

from anyorder._check import graph
from anyorder._check.probe import NOISE_MARGIN, Probe, norm, snapshot, wide
from anyorder._check.report import Fault, Finding, first_line


def mutations(probe: Probe) -> Iterator[Finding]:
    with probe.run() as run:
        culprits = graph.watch_for_writes_to_cotangents(run)
        cotangents = probe.fresh_cotangents()
        named_cotangents = {
            f"the cotangent of {name}": g for name, g in zip(run.call.outputs, cotangents, strict=True)
        }
        watched = {**run.call.given, **run.call.outputs, **named_cotangents}
        before = snapshot(list(watched.values()))
        run.backward(cotangents)
        changed = [
            name for name, old in zip(watched, before, strict=True) if not graph.identical(watched[name], old)
        ]
    if culprits and not named_cotangents.keys() & changed:
        changed += [f"the cotangent of {name}" for name in dict.fromkeys(culprits)]
    cause = (
        "an in-place op (mul_, +=, out=) on grad_output or on a saved tensor. Both are shared with the "
        "caller and with other ops: write to a new tensor."
    )
    for name in changed:
        yield Finding(Fault.MUTATION, name, probe.order, "it holds other values after the backward", cause)


def second_backward(probe: Probe) -> Iterator[Finding]:
    """The same cotangents twice on one graph, with others in between."""
    cause = (
        "the backward overwrites or frees what the forward saved, or keeps state between calls. This breaks "
        "retain_graph=True, several losses on one graph, and Jacobians."
    )
    try:
        with probe.run() as run:
            first = snapshot(run.backward(probe.fresh_cotangents()))
            run.backward([cotangent * probe.draws.like(cotangent) for cotangent in probe.cotangents])
            again = snapshot(run.backward(probe.fresh_cotangents()))
    except Exception as error:
        yield from _raised(probe, Fault.SECOND_BACKWARD, f"it raises {first_line(error)}", cause)
        return
    for index, difference in probe.differing(again, first).items():
        detail = (
            f"the same cotangent on the same graph gives a gradient that differs by {percent(difference)}"
        )
        yield Finding(Fault.SECOND_BACKWARD, probe.names[index], probe.order, detail, cause)


def strided_cotangents(probe: Probe) -> Iterator[Finding]:
    cause = (
        "the backward assumes that grad_output is contiguous, by .view(), .data_ptr() or fixed strides. Call "
        ".contiguous() on it first."
    )
    for kind, lay_out in _LAYOUTS.items():
        cotangents = [lay_out(cotangent) for cotangent in probe.cotangents]
        expected = replace(probe, cotangents=[cotangent.contiguous() for cotangent in cotangents]).gradients
        try:
            with probe.run() as run:
                gradients = run.backward(cotangents)
        except Exception as error:
            yield from _raised(probe, Fault.STRIDES, f"{kind} cotangent raises {first_line(error)}", cause)
            return
        differences = probe.differing(gradients, expected)
        for index, difference in differences.items():
            detail = f"with {kind} cotangent and its contiguous copy, it differs by {percent(difference)}"
            yield Finding(Fault.STRIDES, probe.names[index], probe.order, detail, cause)
        if differences:
            return


def _transposed(x: Tensor) -> Tensor:
    axes = list(reversed(range(x.ndim)))
    return x.permute(axes).clone(memory_format=torch.contiguous_format).permute(axes)


def _expanded(x: Tensor) -> Tensor:
    """The storage is of full size, so that a kernel that ignores strides still reads memory of ours."""
    return x.clone().as_strided(x.shape, [0] * x.ndim) if x.all() else x.clone()


_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "a transposed": _transposed,
    "a sliced": lambda x: torch.stack([-x, x], dim=-1)[..., 1],
    "an expanded (stride 0, as from .sum())": _expanded,
}


def forward_mode(probe: Probe, indices: Sequence[int], notes: list[str]) -> Iterator[Finding]:
    """Having no forward mode is no fault, since it fails loudly."""
    cause = (
        "the jvp of a hand-written op is wrong, or a custom op has none and silently gives zero. Reverse "
        "mode agrees with finite differences."
    )
    if graph.is_torchscript(probe):
        notes.append("Forward mode was not checked, since TorchScript drops tangents.")
        return
    missing = {}
    for index in indices:
        try:
            # At a kink the two modes may choose different slopes.
            detail = _tangent_mismatch(probe, index) and _tangent_mismatch(probe.nearby, index)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            if isinstance(error, NotImplementedError) or all(
                not frame.name.endswith("jvp") for frame in frames
            ):
                missing[probe.names[index]] = first_line(error)
                continue
            detail = f"forward mode raises {first_line(error)}"
        if detail:
            yield Finding(Fault.FORWARD_MODE, probe.names[index], probe.order, detail, cause)
    if missing:
        which = "" if len(missing) == len(indices) else f" for {', '.join(missing)}"
        notes.append(
            f"Forward mode is not available{which}, so it was not checked ({next(iter(missing.values()))})"
        )


def _tangent_mismatch(probe: Probe, index: int) -> str | None:
    direction = probe.draws.like(probe.values[index])
    leaves = [value.clone().requires_grad_() for value in probe.values]
    with warnings.catch_warnings(), forward_ad.dual_level():
        warnings.filterwarnings("ignore", ".*torch.jit.script")  # PyTorch's own rules load with it.
        leaves[index] = forward_ad.make_dual(leaves[index], direction.clone())
        with probe.function(leaves) as call:
            tangents = [forward_ad.unpack_dual(y).tangent for y in call.outputs.values()]
    forward = forward_size = 0.0
    for tangent, cotangent in zip(tangents, probe.cotangents, strict=True):
        if tangent is not None:
            terms = (wide(tangent) * wide(cotangent))[wide(cotangent) != 0]
            forward, forward_size = forward + float(terms.sum()), forward_size + norm(terms)
    terms = wide(probe.gradients[index]) * wide(direction)
    reverse = float(terms.sum())
    gap = abs(forward - reverse)
    if gap <= probe.tolerance * max(norm(terms), forward_size) or gap <= NOISE_MARGIN * probe.noise[index]:
        return None
    return f"along a random direction forward mode gives {forward:.6g} and reverse mode {reverse:.6g}"


def _raised(probe: Probe, fault: Fault, detail: str, cause: str) -> Iterator[Finding]:
    """An exception belongs to no one variable, so it is laid on those that a hand-written op serves."""
    ops = graph.custom_ops_by_variable(probe)
    for name in [name for name, served in zip(probe.names, ops, strict=True) if served] or probe.names:
        yield Finding(fault, name, probe.order, detail, cause)


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"
