"""Tells `FlopCounterMode` what a launch costs. Like PyTorch's own formulas, this counts only products."""

import functools
import math
from collections.abc import Sequence

import torch

from anyorder._ir.ops import Op
from anyorder._ir.text import parse
from anyorder._torch import flop_registries


def offer_formula() -> None:
    """To the counters that are running. Registering it for all would import Triton along with anyorder."""
    for registry in flop_registries():
        registry.setdefault(torch.ops.anyorder.scan, _flops)


def _flops(program: str, operands: object, extent: Sequence[int], *labels: int, **others: object) -> int:
    return _flops_of_a_row(program) * math.prod(extent)


@functools.lru_cache(maxsize=512)
def _flops_of_a_row(program: str) -> int:
    nodes, products = parse(program).nodes, 0
    for node in nodes:
        if node.op in (Op.MATMUL, Op.BMM, Op.OUTER):
            products += math.prod(nodes[node.args[0]].shape) * node.shape[-1]
    return 2 * products
