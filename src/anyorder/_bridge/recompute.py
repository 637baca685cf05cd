"""Trades time for memory: a long scan runs in chunks, and only the carries between them are kept.

A chunk's derivative is again a function that keeps only its arguments, so the saving holds at every order.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anyorder._backends.warning import warn_once
from anyorder._bridge import derivatives, torch_private
from anyorder._bridge.batching import Run
from anyorder._bridge.choice import setting
from anyorder._bridge.execute import Call
from anyorder._bridge.vetting import Operands
from anyorder._ir.scan import Role

Pure = Callable[[Operands], Operands]

chunk_steps_in_force: ContextVar[int | None] = ContextVar("chunk_steps", default=None)


def recompute(chunk_steps: int = 256) -> contextlib.AbstractContextManager[None]:
    """Layers and scans that run within this `with` block save almost nothing for their derivatives.

    They keep their state once every `chunk_steps` steps, and each derivative, of any order, repeats the work
    of one chunk at a time. Only the forward call need be inside the block.
    """
    if isinstance(chunk_steps, bool) or not hasattr(chunk_steps, "__index__"):
        raise TypeError(f"chunk_steps must be an int, got {type(chunk_steps).__name__}")
    if chunk_steps < 1:
        raise ValueError(f"chunk_steps must be at least 1, got {chunk_steps}")
    return setting(chunk_steps_in_force, operator.index(chunk_steps))


def run_in_chunks(run: Run, call: Call, operands: Operands, chunk_steps: int) -> Sequence[Tensor]:
    if not torch.is_grad_enabled() or not any(x is not None and x.requires_grad for x in operands):
        return run(call, operands)
    if torch_private.transforms_active() or torch_private.forward_mode_active():
        warn_once(
            "anyorder.recompute has no effect under torch.func or forward mode, so it saves no memory here"
        )
        return run(call, operands)
    scan, steps, count = call.scan, call.extent.steps, len(call.scan.results)
    if scan.tracks_absence and not scan.input_witnesses:  # A row may end in any chunk.
        scan = derivatives.with_carry_witnesses(scan)
        call = call.of(scan, len(scan.results))
    order = slice(None, None, -1 if scan.reverse else 1)
    current = [*operands, *[None] * (len(scan.inputs) - len(operands))]
    pieces = {
        i: x.split(chunk_steps) for i in scan.positions[Role.SEQUENCE] if (x := operands[i]) is not None
    }
    chunks = []
    for number, start in list(enumerate(range(0, steps, chunk_steps)))[order]:
        for position, split in pieces.items():
            current[position] = split[number]
        chunk = replace(call, extent=call.extent._replace(steps=min(chunk_steps, steps - start)))
        constant = chunk.constant_results(tuple([x is not None and x.requires_grad for x in current]))
        results = _Recomputed.apply(functools.partial(run, chunk), *current)  # type: ignore[no-untyped-call]
        chunks.append([x.detach() if position in constant else x for position, x in enumerate(results)])
        for carry, position in scan.carries.items():
            current[carry] = chunks[-1][position]
    return [
        parts[-1]
        if role is Role.CARRY
        else torch.cat(parts[order])
        if role is Role.SEQUENCE
        else sum(parts[1:], parts[0])
        for (role, _), parts in zip(scan.results[:count], zip(*chunks, strict=True), strict=False)
    ]


class _Recomputed(torch.autograd.Function):
    """Calls a function of tensors, and keeps only its arguments."""

    @staticmethod
    def forward(ctx: Any, function: Pure, *arguments: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.function = function
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*arguments)
        return tuple(function([x if x is None else x.detach() for x in arguments]))

    @staticmethod
    @torch_private.never_compile_alone
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments = ctx.saved_tensors
        nodes = torch_private.input_nodes(ctx, arguments)
        wanted = [
            needed and torch_private.will_execute(node) is not False
            for needed, node in zip(ctx.needs_input_grad[1:], nodes, strict=True)
        ]
        pullback = functools.partial(_pull_back, ctx.function, wanted)
        is_mapped = any(x is not None and torch_private.is_legacy_batched(x) for x in cotangents)
        if torch.is_grad_enabled() and not is_mapped:
            return (None, *_Recomputed.apply(pullback, *arguments, *cotangents))  # type: ignore[no-untyped-call]
        return (None, *pullback([*arguments, *cotangents]))


def _pull_back(function: Pure, wanted: Sequence[bool], tensors: Operands) -> Operands:
    """Takes the function's arguments, then its results' cotangents. Differentiable when grad mode is on."""
    create_graph = torch.is_grad_enabled()

    def own(x: Tensor, is_wanted: bool) -> Tensor:
        # An alias, so that a gradient holds no share of paths that pass through the other arguments.
        return x.view_as(x) if create_graph and x.requires_grad else x.detach().requires_grad_(is_wanted)

    with torch.enable_grad():
        arguments = [x if x is None else own(x, flag) for x, flag in zip(tensors, wanted, strict=False)]
        results = function(arguments)
    seeds = zip(results, tensors[len(wanted) :], strict=True)
    pairs = [(y, seed) for y, seed in seeds if y is not None and seed is not None and y.requires_grad]
    inputs = [x for x, flag in zip(arguments, wanted, strict=True) if flag and x is not None]
    if not pairs or not inputs:
        return [None] * len(wanted)
    outputs, cotangents = zip(*pairs, strict=True)
    gradients = iter(
        torch.autograd.grad(outputs, inputs, cotangents, create_graph=create_graph, allow_unused=True)
    )
    return [next(gradients) if flag else None for flag in wanted]
