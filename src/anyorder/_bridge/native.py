"""Runs a function by one of PyTorch's own ops, and by scans for the derivatives which that op lacks.

The op's graph lies between two nodes. A plain backward passes through both, so what the op saves is kept,
freed, checkpointed and offloaded as it is for torch.nn. Any other backward goes round it.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._bridge.choice import NATIVE
from anyorder._bridge.explain import Launch, record, recorders
from anyorder._bridge.settings import setting

Stage = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Routes(NamedTuple):
    """Two ways to the same results. Neither may draw random numbers."""

    # Gives tensors of the same values, in the dtype and the memory that the op wants.
    prepare: Stage
    # Also takes whether a backward may follow.
    by_op: Callable[[Sequence[Tensor], bool], Sequence[Tensor]]
    by_scans: Stage
    description: str


def run_natively(routes: Routes, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Takes plain tensors with no tangents. The results are not views, and may be changed in place."""
    record(Launch(NATIVE, 0, description=routes.description))
    with _torch.without_autocast(), _outside_transforms():
        if not needs_backward(tensors):
            return [y.detach() for y in routes.by_op(routes.prepare([x.detach() for x in tensors]), False)]
        results = routes.by_op(_torch.quick_apply(_Entry, routes.prepare, *tensors), True)
        return _torch.quick_apply(_Exit, (routes, len(tensors)), *tensors, *results)  # type: ignore[no-any-return]


def needs_backward(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _outside_transforms() -> contextlib.AbstractContextManager[object]:
    """A backward under `vmap` may repeat a forward that ran outside it, for a checkpoint or for the scans."""
    is_inside = _torch.transforms_active()
    return _torch.outside_transforms() if is_inside else contextlib.nullcontext()


class _Entry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prepare: Stage, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        prepared = tuple(prepare([x.detach() for x in tensors]))
        pairs = zip(prepared, ctx.needs_input_grad[1:], strict=True)
        ctx.mark_non_differentiable(*[x for x, is_needed in pairs if not is_needed])
        return prepared

    @staticmethod
    @_torch.never_compile_alone
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        # Given no cotangents, MPS's op still returns zeros, and they would refuse to be differentiated.
        return (None, *([None] * len(gradients) if torch.is_grad_enabled() else gradients))


class _Exit(torch.autograd.Function):
    """Takes the function's arguments, then the op's results."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Routes, int], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.routes, ctx.count = call
        ctx.recorders = recorders.get()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[: ctx.count])
        return tuple([y.clone() for y in tensors[ctx.count :]])  # The op has saved its own.

    @staticmethod
    @_torch.never_compile_alone
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if _is_plain(cotangents):
            record(Launch(NATIVE, 1, description=ctx.routes.description), ctx.recorders)
            return (None, *[None] * ctx.count, *cotangents)
        edges = zip(ctx.needs_input_grad[1 : 1 + ctx.count], ctx.next_functions, strict=False)
        wanted = [needed and _torch.will_execute(node) is not False for needed, (node, _) in edges]
        with setting(recorders, recorders.get() or ctx.recorders):
            gradients = _pull_back(ctx.routes.by_scans, ctx.saved_tensors, wanted, cotangents)
        return (None, *gradients, *[None] * len(cotangents))


def _is_plain(cotangents: Sequence[Tensor | None]) -> bool:
    """Whether this backward is neither differentiated, in either mode, nor mapped."""
    return not (
        torch.is_grad_enabled()
        or _torch.forward_mode_active()
        or _torch.transforms_active()
        or any(x is not None and _torch.is_legacy_batched(x) for x in cotangents)
    )


def _pull_back(
    function: Stage, tensors: Sequence[Tensor], wanted: Sequence[bool], cotangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    seeds = [seed for seed in cotangents if seed is not None]
    if not seeds or True not in wanted:
        return [None] * len(wanted)
    with _outside_transforms(), torch.enable_grad(), _torch.without_autocast():
        # Aliases, so that a tensor that is given twice, or made from another, gets only its own share.
        aliases = [x.view_as(x) for x in tensors]
        results = [y for y, seed in zip(function(aliases), cotangents, strict=True) if seed is not None]
    inputs = [x for x, is_wanted in zip(aliases, wanted, strict=True) if is_wanted]
    found = iter(
        torch.autograd.grad(results, inputs, seeds, create_graph=torch.is_grad_enabled(), allow_unused=True)
    )
    return [next(found) if is_wanted else None for is_wanted in wanted]
