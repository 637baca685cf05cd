"""What every framework's autograd does alike: derive a scan once, and route tensors to it and from it."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from anyorder._bridge.faults import Fault, never_fails
from anyorder._ir.limits import LAST_UNLIMITED_ORDER, MOST_DERIVED_OPS
from anyorder._ir.ops import DType
from anyorder._ir.scan import Scan
from anyorder._transforms import branches, dependence, hazards, keeping, presence, saving
from anyorder._transforms.derivation import Derivative, Origin
from anyorder._transforms.jvp import jvp as _jvp
from anyorder._transforms.vjp import vjp as _vjp

T = TypeVar("T")


def _remember(transform: Callable[..., T]) -> "functools._lru_cache_wrapper[T]":
    return functools.lru_cache(maxsize=512)(never_fails(transform))


with_saved, vjp, _checked_jvp = _remember(saving.with_saved), _remember(_vjp), _remember(_jvp)
tracking_absence = _remember(hazards.tracking_absence)
with_carry_witnesses = _remember(presence.with_carry_witnesses)
without_idle_witnesses = _remember(presence.without_idle_witnesses)
constant_results, inputs_behind = _remember(dependence.constant_results), _remember(dependence.inputs_behind)
copying = _remember(keeping.copying)
owning_its_inputs = _remember(keeping.owning_its_inputs)
_branching, _links_of = _remember(branches.branching), never_fails(branches.links_of)


@functools.lru_cache(maxsize=512)
def branching(
    scan: Scan, steps: int, wanted: tuple[bool, ...], exposed: frozenset[int]
) -> branches.Branching:
    """Nearly all numbers of steps give the same links, and so share the costly part."""
    return _branching(scan, _links_of(scan, steps, wanted), wanted, exposed)


def jvp(scan: Scan, seeded: tuple[bool, ...]) -> Derivative:
    try:
        return _checked_jvp(scan, seeded)
    except Fault as fault:
        if isinstance(fault.__cause__, NotImplementedError):  # A backward of the user's own, and no bug.
            raise fault.__cause__ from None
        raise


def check_size(scan: Scan, order: int) -> None:
    """Before the derivative of a scan of that order is taken."""
    if order >= LAST_UNLIMITED_ORDER and len(scan.nodes) > MOST_DERIVED_OPS:
        raise RuntimeError(
            f"anyorder cannot take a derivative of order {order + 1} of this step: its derivative of "
            f"order {order} already has {len(scan.nodes):,} ops, and the limit is "
            f"{MOST_DERIVED_OPS:,}. Use a smaller step, or write the loop in plain PyTorch."
        )


def run_derivative(
    derivative: Derivative,
    count: int,
    *,
    operands: Sequence[T | None],
    results: Sequence[T | None],
    seeds: Sequence[T | None],
    ones: Callable[[DType], T],
    run: Callable[[list[T | None]], Sequence[T]],
) -> list[T | None]:
    """Returns `count` derivatives, in the order of their targets, with None for those that are absent.

    `operands` and `results` are the original scan's. `ones` makes a one for each row, and `run` launches the
    derived scan.
    """
    derivatives: list[T | None] = [None] * count
    if derivative.scan.results:
        pools = {Origin.OPERAND: operands, Origin.RESULT: results, Origin.SEED: seeds, Origin.ZERO: (None,)}
        tensors = [
            ones(port.dtype) if origin is Origin.ONE else pools[origin][position]
            for (origin, position), port in zip(derivative.sources, derivative.scan.inputs, strict=True)
        ]
        for target, value in zip(derivative.targets, run(tensors), strict=False):
            if target is not None:
                derivatives[target] = value
    return derivatives
