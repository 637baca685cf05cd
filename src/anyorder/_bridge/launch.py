"""A launch as an `autograd.Function`. Each rule launches another scan, so every order works alike."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._backends.kernel import TORCH_DTYPES, Extent
from anyorder._bridge import derivatives
from anyorder._bridge.batching import run_mapped, run_under_legacy_vmap
from anyorder._bridge.branching import (
    Made,
    branching_for,
    has_branches,
    in_branches,
    operands_of,
    with_own_copies,
)
from anyorder._bridge.capture import as_operator
from anyorder._bridge.checkpointing import Settings, as_first_run
from anyorder._bridge.choice import forced_backend
from anyorder._bridge.execute import Call, execute
from anyorder._bridge.explain import recorders
from anyorder._bridge.faults import Fault
from anyorder._bridge.recompute import chunk_for, chunk_steps_in_force, run_in_chunks
from anyorder._bridge.siblings import Sibling, Work
from anyorder._bridge.subclasses import overridable
from anyorder._bridge.underived import check_finite, gradients_by_autograd, seeds_for_spare
from anyorder._bridge.vetting import Operands
from anyorder._bridge.wanted import wanted_gradients
from anyorder._ir.ops import DType, Shape
from anyorder._ir.scan import Scan
from anyorder._transforms.branches import Branch
from anyorder._transforms.derivation import Derivative
from anyorder._transforms.keeping import Keep


@overridable
def launch(scan: Scan, operands: Operands, steps: int, batch: int, rows_first: bool = False) -> list[Tensor]:
    """Runs a scan, differentiably.

    There is one operand for each input, or None for a carry that starts at zero. At least one is a tensor.
    Each has its input's dtype, but half precision may stand for float32: it is saved as it came, and widened
    only for the kernel. Each result has its node's dtype. `rows_first` asks for sequences that are contiguous
    with time after the rows, and may be ignored.
    """
    scan = derivatives.tracking_absence(scan)
    if _torch.is_recording():  # Above autograd, so that an exported program holds no saved results.
        return as_operator(scan, operands, Extent(steps, batch))
    count = len(scan.results)
    call = Call(scan, count, Extent(steps, batch), 0, forced_backend(), recorders.get(), count * rows_first)
    if torch.is_grad_enabled() or _torch.transforms_active() or _torch.forward_mode_active():
        return list(run_as_asked(call, operands))
    return execute(call, operands)


@_torch.never_compile_alone
def run_as_asked(call: Call, operands: Operands) -> Sequence[Tensor]:
    """In chunks, within `recompute` or if it would save too much."""
    call.forced, chunk_steps = as_first_run(Settings(call.forced, chunk_steps_in_force.get()))
    if chunk := chunk_for(call, operands, chunk_steps):
        return run_in_chunks(call, operands, chunk)
    return run(call, operands)


def run(call: Call, operands: Operands) -> Sequence[Tensor]:
    count = len(call.scan.results)
    if torch.is_grad_enabled():
        wanted = tuple([operand is not None and operand.requires_grad for operand in operands])
        if True in wanted:
            if has_branches(call):
                return _run_in_branches(call, operands, wanted)
            scan, operands = with_own_copies(call.scan, operands, wanted)
            call = call.of(derivatives.with_saved(scan, call.visible, wanted), call.visible)
            return _torch.quick_apply(ScanFunction, call, *operands)[:count]  # type: ignore[no-any-return]
    if _torch.transforms_active() or _torch.forward_mode_active():
        return _torch.quick_apply(ScanFunction, call, *operands)  # type: ignore[no-any-return]
    return execute(call, operands)


def _run_in_branches(call: Call, operands: Operands, wanted: tuple[bool, ...]) -> Sequence[Tensor]:
    scan, branches, _ = branching_for(call, operands, wanted)
    call = call.of(scan, call.visible)
    if len(branches) == 1:
        return _apply(call, operands, branches[0], None)[: call.visible]  # type: ignore[no-any-return]
    apply = functools.partial(_apply, call, operands)
    return in_branches(branches, call.visible, lambda: execute(call, operands), apply)


def _apply(call: Call, operands: Operands, branch: Branch, made: Made | None) -> Any:
    if branch.cut or branch.keep.copied:
        operands = operands_of(branch, operands, branch.keep.copied)
    return _torch.quick_apply(BranchFunction, (call, branch, made), *operands)


class BranchFunction(torch.autograd.Function):
    """A user's launch under plain autograd, or one branch of it. It keeps only what its backward needs."""

    @staticmethod
    def forward(
        ctx: Any, job: tuple[Call, Branch, Made | None], *operands: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        call, branch, made = job
        results: Operands = execute(call, operands) if made is None else made.results
        keep, kept = branch.keep, [*operands, *results[call.visible :]]
        for position in keep.dropped:
            kept[position] = None
        ctx.call, ctx.keep, ctx.sibling = call, keep, made and Sibling(ctx, branch, made.family)
        ctx.given, ctx.has_higher_orders = [None if x is None else True for x in operands], False
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept)
        if constant := call.constant_results(ctx.needs_input_grad[1:]):
            ctx.mark_non_differentiable(*[results[at] for at in constant if results[at] is not None])
        return tuple(results)

    @staticmethod
    @_torch.never_compile_alone
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call, keep, given = ctx.call, ctx.keep, ctx.given
        count, visible = len(given), call.visible
        tensors = (None,) * (count + len(cotangents) - visible) if keep.is_empty else _saved_tensors(ctx)
        work: Work | None = tensors[:count], (None,) * visible + tensors[count:], cotangents
        if ctx.sibling is not None:
            work = ctx.sibling.share(work)
        # With no cotangent at all, only the derivative of a step function still gives zeros.
        if work is None or not (True in [x is not None for x in work[2]] or ctx.has_higher_orders):
            return (None,) * (1 + count)
        if torch.is_grad_enabled():
            ctx.has_higher_orders = True
        return (None, *_gradients(call, work, wanted_gradients(ctx, call.scan, given), keep))


class ScanFunction(torch.autograd.Function):
    """A derivative's launch, or any launch under a transform or a tracer. It keeps all its operands."""

    @staticmethod
    def forward(call: Call, *operands: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(execute(call, operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call, *operands = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands, *output[ctx.call.visible :])
        varying = ctx.needs_input_grad[1:]
        if _torch.forward_mode_active():
            ctx.save_for_forward(*operands)
            pairs = zip(varying, operands, strict=True)
            varying = tuple([flag or (x is not None and _torch.has_tangent(x)) for flag, x in pairs])
        ctx.constant = ctx.call.constant_results(varying)
        if ctx.constant:
            ctx.mark_non_differentiable(*[output[position] for position in ctx.constant])

    @staticmethod
    @_torch.never_compile_alone
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call, tensors = _differentiable(ctx.call), _saved_tensors(ctx)
        count = len(call.scan.inputs)
        work = tensors[:count], (None,) * call.visible + tensors[count:], cotangents
        return (None, *_gradients(call, work, wanted_gradients(ctx, call.scan, tensors[:count])))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # An outer forward level cannot see ordinary ops here, so this must stay a single launch.
        call = _differentiable(ctx.call)
        derivative = derivatives.jvp(call.scan, tuple([tangent is not None for tangent in tangents]))
        operands = ctx.saved_tensors
        seeds = [
            tangent if x is None else _torch.tangent_as(tangent, x.dtype)
            for tangent, x in zip(tangents, operands, strict=True)
        ]
        found = _run_derivative(call, derivative, len(call.scan.results), operands, (), seeds)
        shapes = call.scan.result_shapes(*call.extent[:2])
        for position, dtype in enumerate(call.scan.result_dtypes):
            if position in ctx.constant:
                found[position] = None
            elif found[position] is None and dtype.is_float:  # PyTorch takes no None for these.
                found[position] = _filled(0, call, shapes[position], operands, dtype)
        return tuple(found)

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[int | None], call: Call, *operands: Tensor | None
    ) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        results, axes = run_mapped(run, call, operands, in_dims[1:], info.batch_size)
        return tuple(results), tuple(axes)


_torch.allow_functionalize(ScanFunction, run)


def _gradients(
    call: Call, work: Work, wanted: tuple[bool, ...], keep: Keep | None = None
) -> list[Tensor | None]:
    (operands, results, cotangents), scan = work, call.scan
    seeded = tuple([cotangent is not None for cotangent in cotangents])
    try:
        derivative = derivatives.vjp(scan, call.visible, seeded, wanted)
        if derivative is None:
            # Under nested transforms an operand can need a gradient without having said so.
            fuller = derivatives.with_saved(scan, call.visible, wanted)
            results = tuple(run(call.of(fuller, call.visible), operands))
            derivative = derivatives.vjp(
                fuller, call.visible, seeded + (False,) * (len(results) - len(seeded)), wanted
            )
            assert derivative is not None
        gradients = _run_derivative(call, derivative, len(wanted), operands, results, cotangents)
    except Fault as fault:
        if keep is None or keep.spare is None:
            gradients = gradients_by_autograd(fault, call, operands, cotangents, wanted)
        else:
            seeds = seeds_for_spare(fault, call, keep.spare, cotangents)
            gradients = _run_derivative(call, keep.spare, len(wanted), operands, results, seeds)
            check_finite(fault, gradients)
    if call.order:
        for _, witness in scan.input_witnesses:
            gradients[witness] = None if operands[witness] is None else gradients[witness]
        return gradients
    for position, is_behind in enumerate(call.inputs_behind(seeded)):
        if not is_behind or not wanted[position]:
            gradients[position] = None
        elif gradients[position] is None:
            # Behind a step function, such as ReLU's derivative, PyTorch gives zeros and not None.
            role, shape, dtype = scan.inputs[position]
            gradients[position] = _filled(
                0,
                call,
                role.leading_axes(*call.extent[:2]) + shape,
                [*operands, *results, *cotangents],
                dtype,
            )
    return gradients


def _differentiable(call: Call) -> Call:
    derivatives.check_size(call.scan, call.order)
    return call


def _saved_tensors(ctx: Any) -> tuple[Tensor, ...]:
    """Layers save pieces of their weights and states, for which PyTorch's error speaks only of views."""
    try:
        return ctx.saved_tensors  # type: ignore[no-any-return]
    except RuntimeError as error:
        if "is a view and its base" not in str(error):
            raise
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            "a scan's weight, state or input has changed since its forward pass"
        ) from error


def _filled(number: int, call: Call, shape: Shape, operands: Operands, dtype: DType) -> Tensor:
    device = next(operand for operand in operands if operand is not None).device
    return torch.full(call.extent.group_axis + shape, number, dtype=TORCH_DTYPES[dtype], device=device)


def _run_derivative(
    call: Call, derivative: Derivative, count: int, operands: Operands, results: Operands, seeds: Operands
) -> list[Tensor | None]:
    scan, forced = derivative.scan, call.forced or forced_backend()
    derived = Call(scan, len(scan.results), call.extent, call.order + 1, forced, call.recorders)
    is_mapped = any(seed is not None and _torch.is_legacy_batched(seed) for seed in seeds)
    return derivatives.run_derivative(
        derivative,
        count,
        operands=operands,
        results=results,
        seeds=seeds,
        ones=lambda dtype: _filled(1, call, (call.extent.batch,), [*operands, *results, *seeds], dtype),
        run=lambda xs: run_under_legacy_vmap(run, derived, xs) if is_mapped else run(derived, xs),
    )
