"""Runs one case as kernels and as the plain float64 loop, and compares them."""

import contextlib
import functools
import math
import os
from unittest import mock

import torch
import torch.nn.functional as F
from support.fuzzing import oracle
from support.fuzzing.cases import LAYOUTS
from support.guarded import guard_pages
from support.machine import cpu_settings, other_variants

import anyorder

# Bounds on the error, relative to the largest entry of a tensor, or to 1 if that is larger.
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-10}
AGREED, NO_ORACLE, ILL_CONDITIONED = "agreed", "no oracle", "ill-conditioned"
_NUDGES = 8
FUSED_NAMES = oracle.PLAIN_NAMES | {"torch": torch, "F": F, "anyorder": anyorder}


def compare(case, backend="cpu"):
    """Raises AssertionError for a fault. Only the plain loop can excuse a difference."""
    if "Surrogate" in repr(case.cell) and any(link.kind == "jvp" for link in case.chain):
        return NO_ORACLE  # It has no forward rule. A kernel refuses it even where no tangent comes to it.
    arguments = _arguments(case)
    try:
        expected = _evaluate(case, [x.double() for x in arguments], fused=False)
    except RuntimeError:  # Some of PyTorch's ops lack a forward derivative, or fail under vmap.
        return NO_ORACLE
    if not all(tensor.isfinite().all() for tensor in expected):
        return NO_ORACLE
    with _settings(case, backend), anyorder.backend(backend):
        report = anyorder.explain(_evaluate, case, arguments, fused=True)
    assert {launch.backend for launch in report.launches} == {backend}
    assert [x.shape for x in report.result] == [x.shape for x in expected]
    for at, x in enumerate(report.result):
        if x.dtype != case.dtype and not _may_be_widened(x, case):  # Such a scalar may have been mapped.
            assert x.dtype == _evaluate(case, arguments, fused=False)[at].dtype
    error = _error(report.result, expected)
    if error <= TOLERANCE[case.dtype]:
        return AGREED
    assert _is_ill_conditioned(case, arguments, expected), f"off by {error:.3g} from the plain loop"
    return ILL_CONDITIONED


def _may_be_widened(result, case):
    """PyTorch gives a scalar a float64 tangent once it has met a Python number, as it does in `_seed`."""
    return (
        result.ndim == 0 and result.dtype == torch.float64 and any(link.kind == "jvp" for link in case.chain)
    )


@contextlib.contextmanager
def _settings(case, backend):
    if backend == "triton":
        with mock.patch.dict(os.environ, TRITON_INTERPRET=os.environ.get("TRITON_INTERPRET", "1")):
            yield
    else:
        with (
            cpu_settings(case.vector_bits, case.threads, case.split_axis),
            guard_pages(case.guarded_side),
            other_variants() if case.seed % 2 else contextlib.nullcontext(),
        ):
            yield


def _error(actual, expected):
    errors = [(a - e).abs().max() / e.abs().max().clamp(min=1) for a, e in zip(actual, expected, strict=True)]
    return torch.stack(errors).nan_to_num(math.inf).max().item()


def _is_ill_conditioned(case, arguments, expected):
    """Whether PyTorch itself, in this dtype, strays once the arguments move by a few roundings."""
    generator, size = torch.Generator().manual_seed(0), 4 * torch.finfo(case.dtype).eps
    for _ in range(_NUDGES):
        nudged = [
            x * (1 + size * torch.randn(x.shape, generator=generator, dtype=x.dtype)) for x in arguments
        ]
        if _error(_evaluate(case, nudged, fused=False), expected) > TOLERANCE[case.dtype] / 2:
            return True
    return False


def _arguments(case):
    """Carries, inputs, weights, row constants, and the states after a reset."""
    cell, generator = case.cell, torch.Generator().manual_seed(case.seed)
    restarts = cell.carries if case.resets == "to a state" else ()

    def draw(shapes, *leading):
        return [torch.randn((*leading, *shape), generator=generator, dtype=case.dtype) for shape in shapes]

    weights = [w * (max(w.shape[-2:]) ** -0.5 if w.ndim > 1 else 1) for w in draw(cell.weights)]
    given = [*draw(cell.carries, case.batch), *draw(cell.inputs, case.steps, case.batch), *weights]
    return [0.7 * x for x in (*given, *draw(cell.rows + restarts, case.batch))]


def _evaluate(case, arguments, fused):
    function = _scan_function(case, fused)
    for link in case.chain:
        function = functools.partial(_TRANSFORMS[link.kind], function, link)
    needed = {position for link in case.chain if link.kind == "backward" for position in link.arguments}
    leaves = [x.clone().requires_grad_(position in needed) for position, x in enumerate(arguments)]
    return [result.detach() for result in function(*leaves)]


def _scan_function(case, fused):
    cell, generator = case.cell, torch.Generator().manual_seed(case.seed)
    lengths = torch.randint(case.steps + 1, (case.batch,), generator=generator) if case.padded else None
    reset = torch.rand(case.steps, case.batch, generator=generator) < 0.3 if case.resets else None
    options = {"batched": case.batched, "reverse": case.reverse, "lengths": lengths, "reset": reset}
    code = compile(cell.source, "<random cell>", "exec")

    def lay_out(x, layout):
        return LAYOUTS[layout](x) if x.ndim else x

    def poisoned(x):
        is_padding = torch.arange(case.steps)[:, None] >= lengths
        return x + torch.where(is_padding, math.nan, 0).view(*is_padding.shape, *[1] * (x.ndim - 2))

    def function(*arguments):
        given = iter(map(lay_out, arguments, case.layouts))
        init, xs, weights, rows = ([next(given) for _ in shapes] for shapes in cell[1:])
        names = dict(FUSED_NAMES if fused else oracle.PLAIN_NAMES)
        names |= {f"w{i}": w for i, w in enumerate(weights)} | {f"r{i}": r for i, r in enumerate(rows)}
        exec(code, names)
        if fused and case.padded:
            xs = list(map(poisoned, xs))
        run = anyorder.scan if fused else oracle.loop
        final, ys = run(
            names["step"], init, xs or None, steps=case.steps, reset_state=list(given) or None, **options
        )
        return [lay_out(result, case.layouts[-1]) for result in (*final, *ys)]

    return function


def _seed(tensor, position):
    """A tangent or cotangent. It depends on the tensor, so that later derivatives pass through it too."""
    phases = torch.arange(tensor.numel(), dtype=torch.float64).view(tensor.shape) * 1.7 + position
    return phases.cos().to(tensor.dtype) + 0.3 * tensor.sin()


def _of_chosen(function, link, arguments):
    """The function of the link's arguments alone, less the output that it skips; and those arguments."""

    def partial(*chosen):
        replaced = dict(zip(link.arguments, chosen, strict=True))
        outputs = list(function(*[replaced.get(position, x) for position, x in enumerate(arguments)]))
        if link.skipped_output is not None and len(outputs) > 1:
            del outputs[link.skipped_output]
        return outputs

    return partial, tuple(arguments[position] for position in link.arguments)


def _seeds(tensors):
    return [_seed(tensor, position) for position, tensor in enumerate(tensors)]


def _vjp(function, link, *arguments):
    partial, chosen = _of_chosen(function, link, arguments)
    outputs, pull_back = torch.func.vjp(partial, *chosen)
    return [*pull_back(_seeds(outputs)), outputs[-1]]


def _jvp(function, link, *arguments):
    partial, chosen = _of_chosen(function, link, arguments)
    return torch.func.jvp(partial, chosen, tuple(_seeds(chosen)))[1]


def _vmap(function, link, *arguments):
    partial, chosen = _of_chosen(function, link, arguments)
    axes = tuple(position % (x.ndim + 1) for position, x in enumerate(chosen))
    scales = (1, -0.6, 0.8)[: 2 + len(chosen) % 2]
    stacks = [
        torch.stack([x * scale for scale in scales], axis) for x, axis in zip(chosen, axes, strict=True)
    ]
    return torch.func.vmap(partial, axes)(*stacks)


def _backward(function, link, *arguments):
    partial, chosen = _of_chosen(function, link, arguments)
    outputs = partial(*chosen)
    roots = [*outputs, *chosen]  # So that there is a graph, even if no output depends on them.
    pairs = [(root, seed) for root, seed in zip(roots, _seeds(roots), strict=True) if root.requires_grad]
    roots, seeds = zip(*pairs, strict=True)
    return [*torch.autograd.grad(roots, chosen, seeds, create_graph=True), outputs[-1]]


_TRANSFORMS = {"vjp": _vjp, "jvp": _jvp, "vmap": _vmap, "backward": _backward}
