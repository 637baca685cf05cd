"""Other ways to a scan's gradients, for when deriving them has met a bug of ours.

By then the forward pass is over, so it is too late to run the loop as written.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder._backends.kernel import TORCH_DTYPES, Extent
from anyorder._backends.torch_ops import LEADING, evaluate
from anyorder._bridge.choice import report_fallback
from anyorder._bridge.execute import Call
from anyorder._bridge.faults import Fault, fault_in_words
from anyorder._bridge.vetting import Operands
from anyorder._ir.ops import Node, Op
from anyorder._ir.scan import Role, Scan
from anyorder._ir.signatures import TERMS
from anyorder._transforms.derivation import Derivative, Origin


def gradients_by_autograd(
    fault: Fault, call: Call, operands: Operands, cotangents: Operands, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Raises the fault where autograd's answer might not be the loop's."""
    scan = call.scan
    if any(node.op is Op.CUSTOM for node in scan.nodes):
        raise fault
    _report(fault, call)
    varied = {at: x for at, x in enumerate(operands) if x is not None and wanted[at]}
    seeds = {at: seed for at, seed in enumerate(cotangents) if seed is not None}

    def seeded_results(varied: dict[int, Tensor]) -> dict[int, Tensor]:
        results = _interpret(scan, [varied.get(at, x) for at, x in enumerate(operands)], call.extent)
        return {at: results[at] for at in seeds}

    with torch.autocast(next(iter(varied.values())).device.type, enabled=False):
        (gradients,) = torch.func.vjp(seeded_results, varied)[1](seeds)
    check_finite(fault, gradients.values())
    for _, witness in scan.input_witnesses:  # Each gradient counts as present.
        if witness in varied:
            gradients[witness] = torch.ones_like(varied[witness])
    return [gradients.get(at) for at in range(len(operands))]


def seeds_for_spare(fault: Fault, call: Call, spare: Derivative, cotangents: Operands) -> Operands:
    """A launch that did not keep all its operands has a spare derivative, which takes every cotangent."""
    taken = {position for origin, position in spare.sources if origin is Origin.SEED}
    given = {at: seed for at, seed in enumerate(cotangents) if seed is not None}
    if not given or not given.keys() <= taken:
        raise fault
    _report(fault, call)
    model, witnessed = next(iter(given.values())), {b: a for a, b in call.scan.result_witnesses}
    seeds = list(cotangents)
    for at, shape in enumerate(call.scan.result_shapes(*call.extent[:2])):
        if at in taken and at not in given:
            number, dtype = int(witnessed.get(at) in given), TORCH_DTYPES[call.scan.result_dtypes[at]]
            seeds[at] = torch.full(call.extent.group_axis + shape, number, dtype=dtype, device=model.device)
    return seeds


def check_finite(fault: Fault, gradients: Iterable[Tensor | None]) -> None:
    """Both fallbacks multiply by zero where the loop has no derivative at all, as at padding."""
    if not all(gradient is None or gradient.isfinite().all() for gradient in gradients):
        raise fault


def _report(fault: Fault, call: Call) -> None:
    report_fallback(
        f"the derivative of the step {fault_in_words(fault)}", "a general derivative", call.forced
    )


def _interpret(scan: Scan, operands: Operands, extent: Extent) -> list[Tensor]:
    """One step at a time, with the axes that `evaluate` takes. Unlike a backend, it heeds DETACH."""
    groups, model = extent.groups or 1, next(x for x in operands if x is not None)
    given = []
    for (role, shape, dtype), x in zip(scan.inputs, operands, strict=True):
        full = (groups, *(1, 1, *role.leading_axes(extent.steps, extent.batch))[-2:], *shape)
        given.append((model.new_zeros(full) if x is None else x.reshape(full)).to(TORCH_DTYPES[dtype]))
    slices = {at: given[at].split(1, 1) for at in scan.positions[Role.SEQUENCE]}
    history: list[list[Tensor]] = [[] for _ in scan.results]
    order = slice(None, None, -1 if scan.reverse else 1)

    def if_live(value: Tensor, otherwise: Any = 0) -> Tensor:
        value = value.expand(groups, 1, extent.batch, *value.shape[LEADING:])
        return value if scan.live is None else _select(values[scan.live], value, otherwise)

    for step in range(extent.steps)[order]:
        values = [slices[at][step] if at in slices else x for at, x in enumerate(given)]
        for node in scan.nodes[len(given) :]:
            args = [values[arg] for arg in node.args]
            if node.op is Op.CONST:
                number = model.new_full((), node.number, dtype=TORCH_DTYPES[node.dtype])
                values.append(number.expand(groups, 1, 1, *node.shape))
            else:
                values.append(_apply(node, list(map(if_live, args)) if node.op in TERMS else args))
        for carry in scan.carries:
            given[carry] = if_live(values[scan.next_value(carry)], given[carry])
        for steps, (role, terms) in zip(history, scan.results, strict=True):
            if role is Role.INVARIANT:
                steps += [
                    values[at] if scan.nodes[at].op in TERMS else if_live(values[at]).sum(2, keepdim=True)
                    for at in terms
                ]
            elif role is not Role.CARRY:
                steps.append(if_live(values[terms[0]]))

    results = {at: given[carry] for carry, at in scan.carries.items()}
    for at, (role, _) in enumerate(scan.results):
        if role is not Role.CARRY:
            joined = torch.cat(history[at][order], 1)
            results[at] = joined if role is Role.SEQUENCE else joined.sum(1)
    shapes = scan.result_shapes(extent.steps, extent.batch)
    return [results[at].reshape(extent.group_axis + shape) for at, shape in enumerate(shapes)]


def _apply(node: Node, args: Sequence[Tensor]) -> Tensor:
    if node.op is Op.DETACH:
        return args[0].detach()
    if node.op is Op.GUARD:
        return _select(args[1], args[0], 0)
    return args[0] if node.op is Op.ALIAS else evaluate(node, args)


def _select(condition: Tensor, value: Tensor, otherwise: Any) -> Tensor:
    condition = condition.reshape(*condition.shape, *[1] * (value.ndim - condition.ndim))
    return torch.where(condition, value, otherwise).to(value.dtype)
