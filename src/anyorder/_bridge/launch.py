"""The one `autograd.Function`. Each of its rules launches another scan, so every order works alike."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder._backends.kernel import TORCH_DTYPES, Extent
from anyorder._bridge import torch_private
from anyorder._bridge.batching import run_mapped, run_under_legacy_vmap
from anyorder._bridge.capture import as_operator
from anyorder._bridge.choice import forced_backend
from anyorder._bridge.execute import Call, execute
from anyorder._bridge.explain import recorders
from anyorder._bridge.functionalize import allow_functionalize
from anyorder._bridge.recompute import chunk_steps_in_force, run_in_chunks
from anyorder._bridge.subclasses import overridable
from anyorder._bridge.vetting import Operands
from anyorder._bridge.wanted import wanted_gradients
from anyorder._ir.limits import LAST_UNLIMITED_ORDER, MOST_DERIVED_OPS
from anyorder._ir.scan import Scan
from anyorder._transforms import analysis, jvp, saving, vjp
from anyorder._transforms.derivation import Derivative, Origin

_remember = functools.lru_cache(maxsize=512)
_with_saved, _vjp, _jvp = _remember(saving.with_saved), _remember(vjp.vjp), _remember(jvp.jvp)
_inputs_behind = _remember(analysis.inputs_behind)


@overridable
def launch(scan: Scan, operands: Operands, steps: int, batch: int) -> list[Tensor]:
    """Runs a scan, differentiably.

    There is one operand for each input, or None for a carry that starts at zero. At least one is a tensor.
    Each has its input's dtype, but half precision may stand for float32: it is saved as it came, and widened
    only for the kernel. Each result has its node's dtype.
    """
    if torch_private.is_recording():  # Above autograd, so that an exported program holds no saved results.
        return as_operator(scan, operands, Extent(steps, batch))
    call = Call(scan, len(scan.results), Extent(steps, batch), 0, forced_backend(), recorders.get())
    return list(run_as_asked(call, operands))


@torch_private.never_compile_alone
def run_as_asked(call: Call, operands: Operands) -> Sequence[Tensor]:
    """In chunks, within `recompute`."""
    chunk_steps = chunk_steps_in_force.get()
    if chunk_steps is not None and call.extent.steps > chunk_steps:
        return run_in_chunks(run, call, operands, chunk_steps)
    return run(call, operands)


def run(call: Call, operands: Operands) -> Sequence[Tensor]:
    count = len(call.scan.results)
    if torch.is_grad_enabled():
        wanted = tuple([operand is not None and operand.requires_grad for operand in operands])
        if True in wanted:
            call = call.of(_with_saved(call.scan, call.visible, wanted), call.visible)
            return torch_private.quick_apply(ScanFunction, call, *operands)[:count]  # type: ignore[no-any-return]
    if torch_private.transforms_active() or torch_private.forward_mode_active():
        return torch_private.quick_apply(ScanFunction, call, *operands)  # type: ignore[no-any-return]
    return execute(call, operands)


class ScanFunction(torch.autograd.Function):
    @staticmethod
    def forward(call: Call, *operands: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(execute(call, operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call, *operands = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands, *output[ctx.call.visible :])
        if torch_private.forward_mode_active():
            ctx.save_for_forward(*operands)

    @staticmethod
    @torch_private.never_compile_alone
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call = _differentiable(ctx.call)
        tensors = _saved_tensors(ctx)
        count = len(call.scan.inputs)
        operands, results = tensors[:count], (None,) * call.visible + tensors[count:]
        wanted = wanted_gradients(ctx, call.scan, operands)
        seeded = tuple([cotangent is not None for cotangent in cotangents])
        derivative = _vjp(call.scan, call.visible, seeded, wanted)
        if derivative is None:
            # Under nested transforms an operand can need a gradient without having said so.
            fuller = _with_saved(call.scan, call.visible, wanted)
            results = tuple(run(call.of(fuller, call.visible), operands))
            derivative = _vjp(fuller, call.visible, seeded + (False,) * (len(results) - len(seeded)), wanted)
            assert derivative is not None
        gradients = _run_derivative(call, derivative, count, operands, results, cotangents)
        if call.order == 0:
            # Behind a step function, such as ReLU's derivative, PyTorch gives zeros and not None.
            for position in _inputs_behind(call.scan, seeded):
                if wanted[position] and gradients[position] is None:
                    gradients[position] = torch.zeros_like(operands[position])
        return (None, *gradients)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # An outer forward level cannot see ordinary ops here, so this must stay a single launch.
        call = _differentiable(ctx.call)
        derivative = _jvp(call.scan, tuple([tangent is not None for tangent in tangents]))
        operands = ctx.saved_tensors
        seeds = [
            tangent if x is None else torch_private.tangent_as(tangent, x.dtype)
            for tangent, x in zip(tangents, operands, strict=True)
        ]
        found = _run_derivative(call, derivative, len(call.scan.results), operands, (), seeds)
        # PyTorch takes no None for the tangent of a float.
        zeros = functools.partial(torch.zeros, device=_first(operands).device)
        shapes = call.scan.result_shapes(*call.extent[:2])
        return tuple(
            zeros(call.extent.group_axis + shape, dtype=TORCH_DTYPES[dtype])
            if tangent is None and dtype.is_float
            else tangent
            for tangent, shape, dtype in zip(found, shapes, call.scan.result_dtypes, strict=True)
        )

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[int | None], call: Call, *operands: Tensor | None
    ) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        results, axes = run_mapped(run, call, operands, in_dims[1:], info.batch_size)
        return tuple(results), tuple(axes)


allow_functionalize(ScanFunction, run)


def _differentiable(call: Call) -> Call:
    if call.order >= LAST_UNLIMITED_ORDER and len(call.scan.nodes) > MOST_DERIVED_OPS:
        raise RuntimeError(
            f"anyorder cannot take a derivative of order {call.order + 1} of this step: its derivative of "
            f"order {call.order} already has {len(call.scan.nodes):,} ops, and the limit is "
            f"{MOST_DERIVED_OPS:,}. Use a smaller step, or write the loop in plain PyTorch."
        )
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


def _first(operands: Operands) -> Tensor:
    return operands[0] if operands[0] is not None else next(x for x in operands if x is not None)


def _run_derivative(
    call: Call, derivative: Derivative, count: int, operands: Operands, results: Operands, seeds: Operands
) -> list[Tensor | None]:
    """Returns `count` derivatives, in the order of their targets, with None for those that are absent."""
    derivatives: list[Tensor | None] = [None] * count
    scan = derivative.scan
    if not scan.results:
        return derivatives
    pools = {Origin.OPERAND: operands, Origin.RESULT: results, Origin.SEED: seeds, Origin.ZERO: (None,)}
    tensors = [pools[origin][position] for origin, position in derivative.sources]
    forced = call.forced or forced_backend()
    derived = Call(scan, len(scan.results), call.extent, call.order + 1, forced, call.recorders)
    if any(seed is not None and torch_private.is_legacy_batched(seed) for seed in seeds):
        values = run_under_legacy_vmap(run, derived, tensors)
    else:
        values = run(derived, tensors)
    for target, value in zip(derivative.targets, values, strict=True):
        if target is not None:
            derivatives[target] = value
    return derivatives
