"""Runs a chain of scans as one differentiable call, which keeps only its operands."""

import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._backends.kernel import TORCH_DTYPES
from anyorder._bridge.batching import Run, run_mapped, run_under_legacy_vmap
from anyorder._bridge.branching import Made, branching_for, has_branches, in_branches, operands_of
from anyorder._bridge.choice import forced_backend
from anyorder._bridge.derivatives import check_size, owning_its_inputs
from anyorder._bridge.execute import Call, execute
from anyorder._bridge.siblings import Sibling
from anyorder._bridge.unpacking import saved_despite_changes
from anyorder._bridge.vetting import Operands
from anyorder._bridge.wanted import wanted_gradients
from anyorder._ir.scan import Input, Result, Scan
from anyorder._transforms import chains
from anyorder._transforms.analysis import upstream
from anyorder._transforms.branches import Branch
from anyorder._transforms.chains import GIVEN, Chain, Derived, Filled, Place, Sum, Term

_remember = functools.lru_cache(maxsize=256)
_chain_of, _tasks = _remember(chains.chain_of), _remember(chains.tasks)
_pull_back, _push_forward = _remember(chains.pull_back), _remember(chains.push_forward)
_constant_results, _unread_inputs = _remember(chains.constant_results), _remember(chains.unread_inputs)


@dataclass(slots=True)
class _Job:
    chain: Chain
    call: Call  # Of its scan, only the roles of the ports are read.
    branch: Branch | None = None  # These two are given if the call has several branches.
    made: Made | None = None


def run_without_saving(call: Call, operands: Operands) -> Sequence[Tensor]:
    scan = owning_its_inputs(call.scan)
    job = _Job(_chain_of(scan, call.order, tuple([x is not None for x in operands])), call)
    if not has_branches(call):
        return _apply(job, operands)
    branches = branching_for(
        call, operands, tuple([x is not None and x.requires_grad for x in operands])
    ).branches
    if len(branches) == 1:
        return _apply(job, operands_of(branches[0], operands, copied=()))

    def apply(branch: Branch, made: Made) -> Operands:
        own = operands_of(branch, operands, copied=call.scan.borrowed - branch.keep.referenced)
        return _apply(replace(job, branch=branch, made=made), own)

    return in_branches(branches, call.visible, lambda: _execute(job, operands), apply)


def _runner(chain: Chain) -> Run:
    return lambda call, operands: _apply(_Job(chain, call), operands)


def _apply(job: _Job, operands: Operands) -> Sequence[Tensor]:
    if torch.is_grad_enabled() or _torch.transforms_active() or _torch.forward_mode_active():
        return _torch.quick_apply(_ChainFunction, job, *operands)  # type: ignore[no-any-return]
    return _execute(job, operands)


def _execute(job: _Job, operands: Operands) -> list[Tensor]:
    chain, call = job.chain, job.call
    values: dict[Term, Any] = {Place(GIVEN, at): x for at, x in enumerate(operands)}

    def total(terms: Sum) -> Tensor:
        first, *rest = [_filled(*t, call, operands) if isinstance(t, Filled) else values[t] for t in terms]
        return sum(rest, first)

    for link, places, spent in _tasks(chain):
        own = Call(link.scan, link.visible, call.extent, link.order, call.forced, call.recorders)
        results = execute(own, [total(terms) if terms else None for terms in link.operands])
        values.update(zip(places, results, strict=True))
        del results
        for term in spent:  # Its memory is still in the cache, for the next task to write.
            values.pop(term, None)
    # A Function may not return one tensor twice.
    return [
        total(terms).clone() if terms in chain.results[:at] else total(terms)
        for at, terms in enumerate(chain.results)
    ]


def _filled(number: int, port: Input, call: Call, operands: Operands) -> Tensor:
    shape = call.extent.group_axis + port.role.leading_axes(*call.extent[:2]) + port.shape
    device = next(x for x in operands if x is not None).device
    return torch.full(shape, number, dtype=TORCH_DTYPES[port.dtype], device=device)


class _ChainFunction(torch.autograd.Function):
    @staticmethod
    def forward(job: _Job, *operands: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(_execute(job, operands) if job.made is None else job.made.results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        job, *operands = inputs
        ctx.chain, ctx.call, ctx.changed = job.chain, job.call, ()
        ctx.sibling = job.made and Sibling(ctx, job.branch, job.made.family)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        varying = ctx.needs_input_grad[1:]
        if _torch.forward_mode_active():
            ctx.save_for_forward(*operands)
            pairs = zip(varying, operands, strict=True)
            varying = tuple([flag or (x is not None and _torch.has_tangent(x)) for flag, x in pairs])
        ctx.constant = _constant_results(ctx.chain, ctx.call.extent.steps, varying)
        ctx.mark_non_differentiable(*[output[at] for at in ctx.constant if output[at] is not None])

    @staticmethod
    @_torch.never_compile_alone
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        operands = saved_despite_changes(ctx, len(ctx.chain.inputs), _needed_operands, cotangents)
        if ctx.sibling is not None:
            work = ctx.sibling.share((operands, (), cotangents))
            cotangents = (None,) * len(cotangents) if work is None else tuple(work[2])
        seeded = tuple([cotangent is not None for cotangent in cotangents])
        wanted = wanted_gradients(ctx, ctx.call.scan, operands)
        derived = _pull_back(_differentiable(ctx.chain), ctx.call.extent.steps, seeded, wanted)
        found = _run_derived(ctx.call, derived, operands, cotangents)
        return (None, *map(found.get, range(len(operands))))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # An outer forward level cannot see ordinary ops here, so this must stay a single call.
        chain, operands = _differentiable(ctx.chain), ctx.saved_tensors
        derived = _push_forward(chain, tuple([tangent is not None for tangent in tangents]))
        seeds = [
            tangent if x is None else _torch.tangent_as(tangent, x.dtype)
            for tangent, x in zip(tangents, operands, strict=True)
        ]
        found = _run_derived(ctx.call, derived, operands, seeds)
        for position, terms in enumerate(chain.results):
            if position in ctx.constant:
                found.pop(position, None)
            elif position not in found and (port := chain.port(terms[0])).dtype.is_float:
                found[position] = _filled(0, port, ctx.call, operands)  # PyTorch takes no None for these.
        return tuple(map(found.get, range(len(chain.results))))

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[int | None], job: _Job, *operands: Tensor | None
    ) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        results, axes = run_mapped(_runner(job.chain), job.call, operands, in_dims[1:], info.batch_size)
        return tuple(results), tuple(axes)


_torch.allow_functionalize(_ChainFunction, _apply)


def _needed_operands(ctx: Any, cotangents: Operands) -> Container[int]:
    """A backward repeats all the work that leads to the results which have cotangents."""
    if len(ctx.chain.links) > 1:
        return range(len(ctx.chain.inputs))
    scan = ctx.chain.links[0].scan
    pairs = zip(scan.results, cotangents, strict=True)
    return upstream(scan, [term for result, seed in pairs if seed is not None for term in result.terms])


def _differentiable(chain: Chain) -> Chain:
    check_size(chain.links[-1].scan, chain.links[-1].order)
    return chain


@_remember
def _ports(chain: Chain) -> Scan:
    return Scan((), chain.inputs, tuple([Result(chain.port(terms[0]).role, ()) for terms in chain.results]))


def _run_derived(call: Call, derived: Derived, operands: Operands, seeds: Operands) -> dict[int, Tensor]:
    if not derived.targets:
        return {}
    call = replace(call, scan=_ports(derived.chain), forced=call.forced or forced_backend())
    run, present = _runner(derived.chain), [seed for seed in seeds if seed is not None]
    if any(map(_torch.is_legacy_batched, present)):
        run = functools.partial(run_under_legacy_vmap, run)
    if torch.is_grad_enabled() and not _torch.transforms_active():  # A later backward must not come to these.
        unread = _unread_inputs(derived.chain)
        operands = [x.detach() if at in unread and x is not None else x for at, x in enumerate(operands)]
    return dict(zip(derived.targets, run(call, [*operands, *present]), strict=True))
