"""The work that is left to PyTorch: large products, sums and sorts, lookups in tables, and linear algebra."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from anyorder._backends.torch_ops import LEADING, evaluate
from anyorder._backends.triton.fused import Fused, Runner, Sizes, Target, converted
from anyorder._ir.graph import Graph
from anyorder._ir.ops import DType, Node, Op
from anyorder._ir.scan import Role

# An estimate of the multiplications that take as long in float32 as the launches that round their factors.
_LEAST_HALF_PRODUCT = 2**26


def call_of(node: Node, target: Target) -> Runner:
    """Runs one op that no fused kernel holds."""
    if node.op is Op.RECUR:
        return _Recurrence(node, target)
    if node.op is Op.MATMUL:
        return functools.partial(_multiply, node, target.half)
    return _scatter if node.op is Op.SCATTER else functools.partial(_run_op, node)


class _Recurrence:
    """PyTorch has no such op. It is a scan of its own, with the lines as rows and their axis as time."""

    def __init__(self, node: Node, target: Target) -> None:
        graph, self._reverse = Graph(), bool(node.attrs[0])
        h, a, b = (graph.input(role, (), node.dtype) for role in (Role.CARRY, Role.SEQUENCE, Role.SEQUENCE))
        h = a * h + b
        self._run = Fused(graph.finish([(Role.CARRY, h), (Role.SEQUENCE, h)], reverse=self._reverse), target)

    def __call__(self, sizes: Sizes, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        (result,) = results
        a, b = (_in_full(x, sizes).reshape(1, -1, result.shape[-1]).mT for x in operands)
        h = result.view(1, -1, result.shape[-1]).mT
        first, rest = (slice(-1, None), slice(-1)) if self._reverse else (slice(1), slice(1, None))
        start = h[:, first].copy_(b[:, first])
        if h.shape[1] > 1:
            later = h[:, rest]
            self._run(Sizes(*later.shape), [start, a[:, rest], b[:, rest]], [torch.empty_like(start), later])


def _scatter(sizes: Sizes, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """On a GPU `scatter_add` is atomic, while `index_put_` sorts first and adds in a fixed order."""
    (result,) = results
    x, index = (_in_full(operand, sizes).flatten(0, -2) for operand in operands)
    width, lines = result.shape[-1], torch.arange(len(x), device=x.device)[:, None]
    result.zero_().view(-1, width).index_put_((lines, index.clamp(0, width - 1)), x, accumulate=True)


def _run_op(node: Node, sizes: Sizes, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    results[0].copy_(evaluate(node, operands))


def _multiply(
    node: Node, half: torch.dtype | None, sizes: Sizes, operands: Sequence[Tensor], results: Sequence[Tensor]
) -> None:
    (x, matrix), (result,) = _factors(node, half, *operands), results
    if matrix.dim() == LEADING + 2 and matrix.dtype is result.dtype:
        # The common product is written in place, which saves a pass over its result.
        matrix = matrix[:, 0, 0]
        rows = result.view(sizes.groups, -1, node.shape[-1])
        torch.bmm(_in_full(x, sizes).flatten(1, -2), matrix.mT if node.attrs[0] else matrix, out=rows)
    else:
        result.copy_(evaluate(node, [x, matrix]))


def _factors(node: Node, half: torch.dtype | None, first: Tensor, second: Tensor) -> list[Tensor]:
    """Of a MATMUL or an OUTER. In half precision if it is large, or if its matrix is already."""
    is_large = first.numel() * node.shape[-1] >= _LEAST_HALF_PRODUCT
    dtype = half if half and is_large and node.dtype is DType.FLOAT32 else second.dtype
    return [converted(first, dtype), converted(second, dtype)]


def add_up(
    summing: Sequence[Node],
    partial_sums: int,
    half: torch.dtype | None,
    sizes: Sizes,
    operands: Sequence[Tensor],
    results: Sequence[Tensor],
) -> None:
    """A total. The operands are the loop's sums over time, the arguments of each OUTER or PUT, then the rest.

    Nothing here is atomic, so the order of the additions is the same on every run.
    """
    (total,) = results
    tensors = iter([*operands[:partial_sums], *(_in_full(x, sizes) for x in operands[partial_sums:])])
    terms = [next(tensors) for _ in range(partial_sums)]
    for node in summing:
        args = [next(tensors), next(tensors)]
        terms.append(evaluate(node, _factors(node, half, *args) if node.op is Op.OUTER else args))
    for number, term in enumerate([*terms, *tensors]):
        axes = [axis for axis in range(LEADING) if term.shape[axis] != total.shape[axis]]
        term = term.sum(axes, keepdim=True) if axes else term
        (total.add_ if number else total.copy_)(term)


def _in_full(value: Tensor, sizes: Sizes) -> Tensor:
    return value.expand(*sizes, *value.shape[LEADING:])
