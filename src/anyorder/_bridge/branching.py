"""Gives each branch of a launch its node in autograd's graph, and the operands that the node may keep."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._bridge import derivatives
from anyorder._bridge.checkpointing import as_first_run
from anyorder._bridge.execute import Call
from anyorder._bridge.vetting import Operands
from anyorder._ir.scan import Scan
from anyorder._transforms.branches import Branch, Branching

_NONE: frozenset[int] = frozenset()


class Made(NamedTuple):
    """What one of several nodes is given in place of a launch of its own."""

    results: Operands  # None for those of other branches.
    family: list[weakref.ref[Any]]
    differentiated: set[int]  # The results of the whole family whose gradients were given a graph.
    saved: Operands = ()  # If another node returns these.


def has_branches(call: Call) -> bool:
    """Whether it is a user's launch under plain autograd. Transforms and tracers free nothing in between."""
    if call.order or call.visible < len(call.scan.results) or _torch.is_recording():
        return False
    return call.extent.steps > 0 and not (_torch.transforms_active() or _torch.forward_mode_active())


def branching_for(call: Call, operands: Operands, wanted: tuple[bool, ...]) -> Branching:
    found: Branching | None = call.decided.get((wanted, _NONE))
    if found is None:
        found = call.decided[wanted, _NONE] = derivatives.branching(
            call.scan, call.extent.steps, wanted, _NONE
        )
    if found.partial:
        exposed = as_first_run(frozenset([at for at in found.partial if _is_exposed(operands[at])]))
        if exposed:
            return derivatives.branching(call.scan, call.extent.steps, wanted, exposed)
    return found


def operands_of(branch: Branch, operands: Operands, copied: Iterable[int]) -> Operands:
    own: list[Any] = list(operands)
    for position in branch.cut:
        own[position] = own[position].detach()
    for position in copied:
        own[position] = own[position] if own[position] is None else own[position].clone()
    return own


def in_branches(
    branches: Sequence[Branch],
    visible: int,
    execute: Callable[[], Sequence[Tensor]],
    apply: Callable[[Branch, Made], Operands],
) -> list[Tensor]:
    """Launches once, and applies a Function for each branch. Returns the visible results."""
    with torch.no_grad():
        results = list(execute())
    shared = Made((), [], set())
    for branch in branches:
        own = [
            None if at not in branch.results else x if at < visible else x.detach()
            for at, x in enumerate(results)
        ]
        made = shared._replace(results=own)
        if branch.spared and own[visible:]:
            hidden = shared._replace(results=[None] * visible + own[visible:])
            saved = apply(branch.for_saved(), hidden)[visible:]
            made = shared._replace(results=own[:visible] + [None] * len(saved), saved=saved)
        for at, x in enumerate(apply(branch, made)[:visible]):
            results[at] = results[at] if x is None else x
    return results[:visible]


def with_own_copies(scan: Scan, operands: Operands, wanted: tuple[bool, ...]) -> tuple[Scan, Operands]:
    """For a launch that keeps all its operands: copies those that the loop would let the caller change."""
    if not scan.borrowed:
        return scan, operands
    scan, copied = derivatives.copying(scan, wanted)
    return scan, [x.clone() if x is not None and at in copied else x for at, x in enumerate(operands)]


def _is_exposed(operand: Any) -> bool:
    """Whether anything could tell that a backward came to this tensor without a gradient for it."""
    base = _torch.base_of(operand)
    base = operand if base is None else base
    return not base.is_leaf or bool(_torch.count_of_hooks(operand) or _torch.count_of_hooks(base))
