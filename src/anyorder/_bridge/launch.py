"""A launch as an `autograd.Function`. Each rule launches another scan, so every order works alike."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._backends.kernel import Extent
from anyorder._bridge import derivatives, warm
from anyorder._bridge.batching import run_mapped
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
from anyorder._bridge.choice import chosen_backend, forced_backend
from anyorder._bridge.execute import Call, execute
from anyorder._bridge.explain import recorders
from anyorder._bridge.faults import Fault
from anyorder._bridge.recompute import chunk_for, chunk_steps_in_force, run_in_chunks
from anyorder._bridge.routes import Route, filled
from anyorder._bridge.siblings import Sibling, Work
from anyorder._bridge.subclasses import overridable
from anyorder._bridge.underived import check_finite, gradients_by_autograd, seeds_for_spare
from anyorder._bridge.unpacking import saved_despite_changes, saved_tensors
from anyorder._bridge.vetting import Operands
from anyorder._bridge.wanted import wanted_gradients
from anyorder._bridge.warm import recall
from anyorder._ir.scan import Scan
from anyorder._transforms.branches import Branch
from anyorder._transforms.derivation import Derivative, Origin, positions
from anyorder._transforms.keeping import Keep, referenced_inputs


def launch(scan: Scan, operands: Operands, steps: int, batch: int, rows_first: bool = False) -> list[Tensor]:
    """Runs a scan, differentiably.

    There is one operand for each input, or None for a carry that starts at zero. At least one is a tensor.
    Each has its input's dtype, but half precision may stand for float32: it is saved as it came, and widened
    only for the kernel. Each result has its node's dtype. `rows_first` asks for sequences that are contiguous
    with time after the rows, and may be ignored.
    """
    if _torch.count_dispatch_modes() or _torch.forward_mode_active() or recorders.get():
        return _launch(scan, operands, steps, batch, rows_first)
    has_gradients = torch.is_grad_enabled()
    if has_gradients and (chunk_steps_in_force.get() or _torch.checkpoint_region()[0] is not None):
        return _launch(scan, operands, steps, batch, rows_first)
    key = id(scan), steps, batch, rows_first, has_gradients, chosen_backend(), torch.get_num_threads()
    if known := recall(key, operands):
        _, call, wanted = known
        return list(_run_in_branches(call, operands, wanted)) if wanted else execute(call, operands)
    results = _launch(scan, operands, steps, batch, rows_first)
    if steps and warm.are_plain(operands):
        call = _call_of(scan, steps, batch, rows_first)
        if chunk_for(call, operands, None) is None:
            call.is_settled, wanted = True, _wanted(operands)
            warm.keep(key, operands, (scan, call, has_gradients and True in wanted and wanted))
    return results


def _call_of(scan: Scan, steps: int, batch: int, rows_first: bool) -> Call:
    scan = derivatives.tracking_absence(scan)
    count = len(scan.results)
    return Call(scan, count, Extent(steps, batch), 0, forced_backend(), recorders.get(), count * rows_first)


def _wanted(operands: Operands) -> tuple[bool, ...]:
    return tuple([operand is not None and operand.requires_grad for operand in operands])


@overridable
def _launch(scan: Scan, operands: Operands, steps: int, batch: int, rows_first: bool) -> list[Tensor]:
    call = _call_of(scan, steps, batch, rows_first)
    if _torch.is_recording():  # Above autograd, so that an exported program holds no saved results.
        return as_operator(call.scan, operands, call.extent)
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
    if torch.is_grad_enabled():
        wanted = _wanted(operands)
        if True in wanted:
            if has_branches(call):
                return _run_in_branches(call, operands, wanted)
            scan, operands = with_own_copies(call.scan, operands, wanted)
            count, call = len(scan.results), call.kept(derivatives.with_saved(scan, call.visible, wanted))
            return _torch.quick_apply(ScanFunction, call, *operands)[:count]  # type: ignore[no-any-return]
    if _torch.transforms_active() or _torch.forward_mode_active():
        return _torch.quick_apply(ScanFunction, call, *operands)  # type: ignore[no-any-return]
    return execute(call, operands)


def _run_in_branches(call: Call, operands: Operands, wanted: tuple[bool, ...]) -> Sequence[Tensor]:
    scan, branches, _ = branching_for(call, operands, wanted)
    if len(branches) == 1 and not branches[0].spared:
        call = call.kept(scan, branches[0].keep.copied)
        return _apply(call, operands, branches[0], None)[: call.visible]  # type: ignore[no-any-return]
    call = call.kept(scan)
    apply = functools.partial(_apply, call, operands)
    return in_branches(branches, call.visible, lambda: execute(call, operands), apply)


def _apply(call: Call, operands: Operands, branch: Branch, made: Made | None) -> Any:
    if branch.cut or branch.keep.copied:
        operands = operands_of(branch, operands, branch.keep.copied)
    if call.is_settled:
        return _apply_branch((call, branch, made), *operands)
    return _torch.quick_apply(BranchFunction, (call, branch, made), *operands)


class BranchFunction(torch.autograd.Function):
    """A user's launch under plain autograd, or one branch of it. It keeps only what its backward needs."""

    @staticmethod
    def forward(
        ctx: Any, job: tuple[Call, Branch, Made | None], *operands: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        call, branch, made = job
        results: Operands = execute(call, operands) if made is None else made.results
        keep, kept = branch.keep, [*operands, *((made and made.saved) or results[call.visible :])]
        for position in keep.dropped:
            kept[position] = None
        ctx.call, ctx.keep, ctx.sibling = call, keep, made and Sibling(ctx, branch, made.family)
        ctx.given, ctx.changed = [None if x is None else True for x in operands], ()
        ctx.serves, ctx.differentiated = branch.serves, set() if made is None else made.differentiated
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
        if keep.is_empty:
            tensors: tuple[Tensor | None, ...] = (None,) * (count + len(cotangents) - visible)
        else:
            tensors = saved_despite_changes(ctx, count, _needed_operands, cotangents)
        work: Work | None = tensors[:count], (None,) * visible + tensors[count:], cotangents
        if ctx.sibling is not None:
            work = ctx.sibling.share(work)
        seeded = [] if work is None else [at for at, x in enumerate(work[2]) if x is not None]
        # With no cotangent at all, only the derivative of a step function still gives zeros.
        if work is None or not (seeded or ctx.differentiated & ctx.serves):
            return (None,) * (1 + count)
        wanted = wanted_gradients(ctx, call.scan, given)
        if not seeded or seeded[-1] >= visible:
            wanted = _on_the_way(call, wanted, {*seeded, *ctx.differentiated})
        if torch.is_grad_enabled():
            ctx.differentiated.update(seeded)
        return (None, *_gradients(call, work, wanted, keep))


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
        call, tensors = _differentiable(ctx.call), saved_tensors(ctx)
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
                found[position] = filled(0, call, shapes[position], operands, dtype)
        return tuple(found)

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[int | None], call: Call, *operands: Tensor | None
    ) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        results, axes = run_mapped(run, call, operands, in_dims[1:], info.batch_size)
        return tuple(results), tuple(axes)


_apply_branch = _torch.bare_apply(BranchFunction)
_torch.allow_functionalize(ScanFunction, run)


def _gradients(
    call: Call, work: Work, wanted: tuple[bool, ...], keep: Keep | None = None
) -> list[Tensor | None]:
    (operands, results, cotangents), scan = work, call.scan
    seeded = tuple([cotangent is not None for cotangent in cotangents])
    key = seeded, wanted, chosen_backend()
    try:
        if route := call.decided.get(key):
            return route.follow(run, operands, results, cotangents)  # type: ignore[no-any-return]
        derivative = derivatives.vjp(scan, call.visible, seeded, wanted)
        if derivative is None:
            # Under nested transforms an operand can need a gradient without having said so.
            fuller = derivatives.with_saved(scan, call.visible, wanted)
            results = tuple(run(call.of(fuller, call.visible), operands))
            derivative = derivatives.vjp(
                fuller, call.visible, seeded + (False,) * (len(results) - len(seeded)), wanted
            )
            assert derivative is not None
        route = Route(call, derivative, len(wanted), len(results), len(cotangents))
        gradients = route.follow(run, operands, results, cotangents)
        if results is work[1] and _is_complete(call, route, operands, seeded, wanted):
            call.decided[key] = route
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
            gradients[position] = filled(
                0,
                call,
                role.leading_axes(*call.extent[:2]) + shape,
                [*operands, *results, *cotangents],
                dtype,
            )
    return gradients


def _on_the_way(call: Call, wanted: tuple[bool, ...], results: set[int]) -> tuple[bool, ...]:
    """A saved sequence holds every step's value, though these results may depend on only some steps."""
    chosen = tuple([at in results and at < call.visible for at in range(len(call.scan.results))])
    return tuple(map(operator.and_, wanted, call.inputs_behind(chosen)))


def _is_complete(
    call: Call, route: Route, operands: Operands, seeded: tuple[bool, ...], wanted: tuple[bool, ...]
) -> bool:
    """Whether the route gives just the gradients that are due, so that none need be dropped or filled in."""
    found = [target is not None for target in route.targets]
    if call.order:
        return not any(found[at] and operands[at] is None for _, at in call.scan.input_witnesses)
    return found == [a and b for a, b in zip(call.inputs_behind(seeded), wanted, strict=True)]


def _differentiable(call: Call) -> Call:
    derivatives.check_size(call.scan, call.order)
    return call


def _needed_operands(ctx: Any, cotangents: Operands) -> set[int]:
    """Those that the loop's ops would unpack for these cotangents, and those that our backward reads."""
    call, pairs = ctx.call, zip(ctx.needs_input_grad[1:], _torch.input_nodes(ctx, ctx.given), strict=True)
    wanted = tuple([is_linked and _torch.will_execute(node) is not False for is_linked, node in pairs])
    seeded = tuple([cotangent is not None for cotangent in cotangents])
    derivative = derivatives.vjp(call.scan, call.visible, seeded, wanted)
    if derivative is None:
        return set(range(len(wanted)))
    read = {position for origin, position in derivative.sources if origin is Origin.OPERAND}
    used = positions(seeded[: call.visible])
    return read | referenced_inputs(ctx.keep.original, used, wanted, call.extent.steps)


def _run_derivative(
    call: Call, derivative: Derivative, count: int, operands: Operands, results: Operands, seeds: Operands
) -> list[Tensor | None]:
    return Route(call, derivative, count, len(results), len(seeds)).follow(run, operands, results, seeds)
