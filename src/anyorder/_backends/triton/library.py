"""The work that is left to PyTorch: large products and sums, lookups in tables, and linear algebra."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anyorder._backends.torch_ops import LEADING, evaluate
from anyorder._backends.triton.fused import Sizes
from anyorder._ir.ops import Node, Op


def run_op(node: Node, sizes: Sizes, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    (first, *others), (result,) = operands, results
    if node.op is Op.MATMUL and others[0].dim() == LEADING + 2:
        # The common product is written in place, which saves a pass over its result.
        matrix = others[0][:, 0, 0]
        rows = result.view(sizes.groups, -1, node.shape[-1])
        torch.bmm(_in_full(first, sizes).flatten(1, -2), matrix.mT if node.attrs[0] else matrix, out=rows)
    else:
        result.copy_(evaluate(node, [first, *others]))


def add_up(
    summing: Sequence[Node],
    partial_sums: int,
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
    terms += [evaluate(node, [next(tensors), next(tensors)]) for node in summing]
    for number, term in enumerate([*terms, *tensors]):
        axes = [axis for axis in range(LEADING) if term.shape[axis] != total.shape[axis]]
        term = term.sum(axes, keepdim=True) if axes else term
        (total.add_ if number else total.copy_)(term)


def _in_full(value: Tensor, sizes: Sizes) -> Tensor:
    return value.expand(*sizes, *value.shape[LEADING:])
