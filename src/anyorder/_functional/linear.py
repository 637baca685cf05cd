"""Linear recurrences and running products. They use no division and no logarithm, so zeros are exact.

On tensors each is a scan over single numbers, with the scanned axis as time and all other axes as rows, so no
size compiles anything. Inside the step of a `scan` they join that step's body.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, reduce
from numbers import Complex
from typing import Any

import torch
from torch import Tensor

from anyorder._bridge.capture import opaque
from anyorder._bridge.choice import report_plain_loop
from anyorder._bridge.faults import UNKNOWN_TORCH, Fault, fault_in_words, never_fails
from anyorder._bridge.promotion import common_dtype
from anyorder._functional.options import from_numpy
from anyorder._loops.equations import program_of, with_rows
from anyorder._loops.loop import Loop
from anyorder._loops.plain import run_plainly
from anyorder._lowering.decompositions import cumulative
from anyorder._lowering.ports import number_operand
from anyorder._lowering.program import Looping, Program
from anyorder._lowering.results import standalone
from anyorder._lowering.tape import Kind
from anyorder._tracing.recording.proxy import holds_proxy
from anyorder._tracing.recording.recorder import as_one_call

# Takes the carry and one number of each sequence. Gives the next carry and the output.
ScalarStep = Callable[..., tuple[list[Tensor], list[Tensor]]]


@opaque
def linear_scan(
    a: Tensor | complex,
    b: Tensor | complex,
    dim: int,
    *,
    init: Tensor | complex | None = None,
    reverse: bool = False,
) -> Tensor:
    """All the states of h = a · h + b along an axis, in linear time and memory at every order of derivative.

    Args:
        a: The factors. They broadcast with `b`. Either may be complex.
        b: The terms.
        dim: The axis to scan, in the shape that `a` and `b` broadcast to.
        init: The state before the first step, zero by default. It broadcasts to that shape without `dim`.
        reverse: Run from the last element to the first.
    """
    named = {"a": a, "b": b} if init is None else {"a": a, "b": b, "init": init}
    (a, b, *start), dtype = _as_float_tensors({name: from_numpy(x) for name, x in named.items()})
    try:
        shape = tuple(a.shape if a.shape == b.shape else torch.broadcast_shapes(a.shape, b.shape))
    except RuntimeError:
        raise ValueError(
            f"a and b: expected shapes that broadcast, got {tuple(a.shape)} and {tuple(b.shape)}"
        ) from None
    dim = _check_dim(dim, shape)
    first = None
    if start:
        first, shape = _line_up_init(start[0], shape, dim)

    if holds_proxy([a, b, first]):
        return _in_step(cumulative.linear_scan, a, b, first, dim - len(shape), bool(reverse)).to(dtype)
    if first is not None:
        first = first.expand(*shape[:dim], 1, *shape[dim + 1 :]).reshape(-1)
    sequences = [x if x.shape == shape else x.expand(shape) for x in (a, b)]
    return _along(_linear_step, sequences, dim, reverse, lambda rows: first).to(dtype)


@opaque
def cumprod(x: Tensor, dim: int, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """The running product along an axis. Unlike `torch.cumprod`'s, all its derivatives are exact near zero.

    Args:
        x: The factors, real or complex.
        dim: The axis to scan.
        exclusive: Leave each element out of its own product, so that the first product is 1.
        reverse: Run from the last element to the first.
    """
    _check_float_tensor("x", x, may_be_complex=True)
    if not x.ndim and dim in (0, -1):  # As PyTorch does, take a single number for an axis of one.
        return cumprod(x[None], dim, exclusive=exclusive)[0].clone()
    dim = _check_dim(dim, x.shape)
    if holds_proxy(x):
        return _in_step(cumulative.running_product, x, dim, bool(exclusive), bool(reverse))
    step = _exclusive_product_step if exclusive else _product_step

    def ones(rows: int) -> Tensor:
        """They are real at first, since the ONNX exporter writes complex ones wrongly."""
        return torch.ones(rows, dtype=x.dtype.to_real(), device=x.device).to(x.dtype)

    return _along(step, [x], dim, reverse, ones).to(x.dtype)


@opaque
def allocation_weights(usage: Tensor) -> Tensor:
    """The Differentiable Neural Computer's allocation weighting (Graves et al., 2016), over the last axis.

    Each slot gets 1 − its usage, times the usages of all slots that are less used. Of slots that tie, the one
    with the lower index counts as less used. There is no epsilon, and nothing is detached.
    """
    _check_float_tensor("usage", usage)
    if not usage.ndim:
        raise ValueError("usage: expected the slots as its last axis, got a tensor with no axes")
    ascending, order = usage.sort(dim=-1, stable=True)
    weights = (1 - ascending) * cumprod(ascending, -1, exclusive=True)
    return torch.zeros_like(weights).scatter_add(-1, order, weights)


def _in_step(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    result: Tensor = as_one_call(function, *arguments)
    return result


def _linear_step(h: Tensor, a: Tensor, b: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    return [a * h + b], [a * h + b]


def _product_step(product: Tensor, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    return [product * x], [product * x]


def _exclusive_product_step(product: Tensor, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    return [product * x], [product]


@cache
@never_fails
def _program(step: ScalarStep, inputs: int, dtype: torch.dtype, reverse: bool) -> Program:
    leaves = [with_rows((), dtype, Kind.CARRY), *[with_rows((), dtype, Kind.SEQUENCE)] * inputs]
    return program_of(step, leaves, Looping(reverse))


def _along(
    step: ScalarStep,
    sequences: Sequence[Tensor],
    dim: int,
    reverse: bool,
    start: Callable[[int], Tensor | None],
) -> Tensor:
    """Runs a scan along an axis. For the first or the last of contiguous tensors, nothing is copied."""
    shape = sequences[0].shape
    steps, others = shape[dim], (*shape[:dim], *shape[dim + 1 :])
    rows = math.prod(others)
    operands = [x.movedim(dim, 0) if dim else x for x in sequences]
    operands = [x if x.ndim == 2 else x.reshape(steps, rows) for x in operands]
    states = _states(step, start(rows), operands, bool(reverse))
    states = states if len(shape) == 2 else states.reshape(steps, *others)
    if len(shape) == 2 and not dim:
        return states.contiguous()
    return standalone(states.movedim(0, dim).contiguous())


def _states(step: ScalarStep, first: Tensor | None, sequences: list[Tensor], reverse: bool) -> Tensor:
    """Of (steps, rows) sequences."""
    (steps, rows), device, reason = sequences[0].shape, sequences[0].device, UNKNOWN_TORCH
    dtype = common_dtype(sequences[0].dtype, torch.float32)
    if reason is None:
        try:
            program = _program(step, len(sequences), dtype, reverse)
            return program.run(dict(enumerate([first, *sequences])), steps, rows, device)[1]
        except Fault as fault:
            reason = f"the scan {fault_in_words(fault)}"
    report_plain_loop(reason)
    start = torch.zeros(rows, dtype=dtype, device=device) if first is None else first.to(dtype)
    axes = (0,) * len(sequences)
    loop = Loop(lambda _, h, xs: step(*h, *xs), [start], sequences, (0,), axes, steps, rows, reverse, None)
    return run_plainly(loop)[1][0]


def _check_float_tensor(name: str, value: Any, may_be_complex: bool = False) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if not (value.is_floating_point() or (may_be_complex and value.is_complex())):
        kind = "floating-point or complex" if may_be_complex else "real floating-point"
        raise TypeError(f"{name}: expected a {kind} dtype, got {value.dtype}")


def _as_float_tensors(named: dict[str, Any]) -> tuple[list[Tensor], torch.dtype]:
    """Tensors and numbers as tensors, and the dtype that PyTorch's arithmetic would give them."""
    for name, value in named.items():
        if not isinstance(value, (Tensor, Complex, torch.SymInt, torch.SymFloat)):
            raise TypeError(f"{name}: expected a tensor or a number, got {type(value).__name__}")
    tensors: dict[str, Any] = {name: x for name, x in named.items() if isinstance(x, Tensor)}
    floats = [x for x in tensors.values() if x.is_floating_point() or x.is_complex()]
    if not floats:
        found = ", ".join(str(getattr(x, "dtype", type(x).__name__)) for x in named.values())
        raise TypeError(
            f"{' and '.join(named)}: expected a floating-point or complex tensor among them, got {found}"
        )
    deciding = [x for x in floats if x.ndim] or floats
    dtype, device = reduce(common_dtype, [x.dtype for x in deciding]), deciding[0].device
    if any(x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex) for x in named.values()):
        dtype = common_dtype(dtype, torch.complex64)
    for name, x in tensors.items():
        if x.ndim and x.device != device:
            raise ValueError(f"{name}: expected device {device}, got {x.device}")
    wide = common_dtype(dtype, torch.float32)  # In bfloat16, a factor of 0.999 would be 1.
    return [
        x.to(device, wide) if name in tensors else number_operand(x, wide, device)
        for name, x in named.items()
    ], dtype


def _check_dim(dim: int, shape: Sequence[int]) -> int:
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise TypeError(f"dim: expected an integer, got {type(dim).__name__}")
    if not -len(shape) <= dim < len(shape):
        raise IndexError(f"dim: expected an axis of a tensor of shape {tuple(shape)}, got {dim}")
    return operator.index(dim) % len(shape)


def _line_up_init(init: Tensor, shape: tuple[int, ...], dim: int) -> tuple[Tensor, tuple[int, ...]]:
    """`init` with an axis of size one at `dim`, and the shape that it and the sequences broadcast to."""
    given, after = tuple(init.shape), len(shape) - 1 - dim
    if after < init.ndim < len(shape):
        init = init.unsqueeze(-1 - after)
    sizes = (1,) * (len(shape) - init.ndim) + tuple(init.shape)
    pairs = list(zip(sizes, shape, strict=False))
    if (
        len(sizes) > len(shape)
        or sizes[dim] != 1
        or any(1 not in pair and pair[0] != pair[1] for pair in pairs)
    ):
        expected = (*shape[:dim], *shape[dim + 1 :])
        raise ValueError(f"init: expected a shape that broadcasts to {expected}, got {given}")
    return init, tuple([other if own == 1 else own for own, other in pairs])
