"""The first probe of a subject, and of its twin in float64."""

import copy
from dataclasses import replace

import torch

from anyorder._check.graph import Narrowing, custom_nodes
from anyorder._check.probe import Draws, Probe, norm, relative_difference, typical_size
from anyorder._check.report import list_unopened
from anyorder._check.subject import Subject

_SAME_FUNCTION = 0.01  # Outputs that differ by more in float64 come from other code or other random draws.


def first_probe(subject: Subject) -> Probe:
    draws, values = Draws(), subject.values()
    probe = Probe(subject.call, list(subject.variables), values, [], 0.0, draws)
    outputs = list(probe.outputs.values())
    if not outputs:
        found = f", but returned only {list_unopened(subject.unopened)}" if subject.unopened else ""
        raise ValueError(f"fn must return a floating-point tensor, alone or in a container or object{found}")
    with Narrowing() as narrowing, probe.run() as run:
        leaves_autograd = narrowing.has_cut or subject.is_scripted or bool(custom_nodes(run))
        epsilon = max(narrowing.epsilon, *(torch.finfo(x.dtype).eps for x in (*values, *outputs)))
    # Small outputs get large cotangents, so that large ones do not hide their faults. The limit is for
    # outputs that are nothing but rounding noise.
    sizes = [typical_size(y) for y in outputs]
    weights = [min(max(sizes) / size, epsilon**-0.5) for size in sizes]
    cotangents = [draws.like(y) * weight * y.isfinite() for y, weight in zip(outputs, weights, strict=True)]
    probe = replace(probe, cotangents=[each.contiguous() for each in cotangents], epsilon=epsilon)
    if leaves_autograd:
        probe = replace(probe, unseen_epsilon=max(narrowing.coarsest, torch.finfo(torch.float32).eps))
    # Rounding is the same nearby. A jump at this very point is not.
    return replace(probe, hidden_rounding=min(_roughness(probe), _roughness(probe.nearby)))


def _roughness(probe: Probe) -> float:
    """Over steps of a few units in the last place a smooth function is straight, so any bend is rounding."""
    bends = []
    for _ in range(3):
        ahead = probe.shaken().values
        behind = [x - (y - x).nan_to_num(0, 0, 0) for x, y in zip(probe.values, ahead, strict=True)]
        try:
            a, b = (probe.weighted_change(replace(probe, values=values)) for values in (ahead, behind))
        except Exception:  # The step left the function's domain, or changed a shape.
            continue
        bends.append(norm((a + b).nan_to_num(0, 0, 0)) / 2)
    return max(bends, default=0.0)


def twin_in_float64(subject: Subject, probe: Probe) -> Probe | None:
    """The same function where finite differences are sharp, if it will run there."""
    if all(value.dtype == torch.float64 for value in probe.values):
        return None
    widened = copy.copy(subject)
    widened.dtype = torch.float64
    try:
        twin = first_probe(widened).like(probe)
        pairs = zip(probe.outputs.values(), twin.outputs.values(), strict=True)
        gaps = [relative_difference(a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)) for a, b in pairs]
    except Exception:
        return None
    return twin if twin.epsilon < probe.epsilon and max(gaps) < max(_SAME_FUNCTION, probe.tolerance) else None
