"""Turns a mapped axis into part of one launch: more rows where that is possible, and otherwise groups."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from anyorder._bridge.execute import Call
from anyorder._bridge.vetting import Operands
from anyorder._ir.scan import Role
from anyorder._torch import is_legacy_batched, legacy_batch, legacy_unbatch, legacy_vmap_depth

Run = Callable[[Call, Operands], Sequence[Tensor]]


def run_mapped(
    run: Run, call: Call, operands: Operands, axes: Sequence[int | None], size: int
) -> tuple[list[Tensor], list[int]]:
    """Returns the results, and the mapped axis of each."""
    scan, extent = call.scan, call.extent
    mapped_roles = {port.role for port, axis in zip(scan.inputs, axes, strict=True) if axis is not None}
    has_totals = any(role is Role.INVARIANT for role, _ in scan.results)
    as_rows = extent.groups is None and Role.INVARIANT not in mapped_roles and not has_totals
    # The mapped axis goes just outside the axis that it is merged with, if there is one.
    inner = extent.batch if as_rows else extent.groups

    def place(role: Role) -> int:
        return int(as_rows and role is Role.SEQUENCE)

    def merged(operand: Tensor | None, role: Role, axis: int | None) -> Tensor | None:
        if operand is None or (as_rows and role is Role.INVARIANT):
            return operand
        at = place(role)
        if axis is None:
            operand = operand.unsqueeze(at).expand(*operand.shape[:at], size, *operand.shape[at:])
        else:
            operand = operand.movedim(axis, at)
        return operand if inner is None else operand.flatten(at, at + 1)

    count = size * (1 if inner is None else inner)
    results = run(
        replace(call, extent=extent._replace(batch=count) if as_rows else extent._replace(groups=count)),
        [
            merged(operand, port.role, axis)
            for operand, port, axis in zip(operands, scan.inputs, axes, strict=True)
        ],
    )
    places = [place(role) for role, _ in scan.results]
    if inner is None:
        return list(results), places
    return [
        result.reshape(*result.shape[:at], size, inner, *result.shape[at + 1 :])
        for result, at in zip(results, places, strict=True)
    ], places


def run_under_legacy_vmap(run: Run, call: Call, operands: Operands) -> Sequence[Tensor]:
    """`vectorize=True` and `is_grads_batched=True` use PyTorch's old vmap, which ignores `Function.vmap`."""

    def peel(level: int, call: Call, operands: Operands) -> Sequence[Tensor]:
        batched = [operand is not None and is_legacy_batched(operand) for operand in operands]
        if not any(batched):
            return run(call, operands)
        peeled = [
            legacy_unbatch(operand, level) if operand is not None and flag else None
            for operand, flag in zip(operands, batched, strict=True)
        ]
        sizes = {len(operand) for operand in peeled if operand is not None}
        size = next(iter(sizes - {1}), 1)
        results, places = run_mapped(
            lambda call, operands: peel(level - 1, call, operands),
            call,
            [
                old if new is None else new.expand(size, *new.shape[1:])
                for old, new in zip(operands, peeled, strict=True)
            ],
            [0 if flag else None for flag in batched],
            size,
        )
        if size == 1:  # Perhaps no operand had this level, and then no result may have it.
            return [result.select(at, 0) for result, at in zip(results, places, strict=True)]
        # The old vmap can only make a tangent of a tensor whose mapped axis comes first in memory.
        moved = [result.transpose(0, at).contiguous() for result, at in zip(results, places, strict=True)]
        return [legacy_batch(result, level) for result in moved]

    return peel(legacy_vmap_depth(), call, operands)
