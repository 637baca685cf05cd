"""Launches a scan that has padding, in buckets where that is cheaper."""

import functools
import math
from collections.abc import Sequence

from torch import Tensor

from anyorder._bridge.buckets import Costs, buckets_of_mask, can_be_split
from anyorder._bridge.launch import launch
from anyorder._bridge.vetting import Operands
from anyorder._ir.ops import Op
from anyorder._ir.scan import Role, Scan
from anyorder._transforms.analysis import downstream

_FREE = (Op.INPUT, Op.CONST, Op.BROADCAST, Op.RESHAPE, Op.TRANSPOSE, Op.SLICE, Op.DETACH, Op.ALIAS)


def launch_padded(
    scan: Scan, operands: Operands, steps: int, batch: int, rows_first: bool = False
) -> list[Tensor]:
    """As `launch`, for a scan with no total over the batch."""
    live = None if scan.live is None else operands[scan.live]
    buckets = buckets_of_mask(live, _costs_of(scan)) if live is not None and can_be_split(operands) else None
    if buckets is None:
        return launch(scan, operands, steps, batch, rows_first)

    def split(x: Tensor | None, role: Role) -> Sequence[Tensor | None]:
        if x is None or role is Role.INVARIANT:
            return [x] * len(buckets.buckets)
        return buckets.split_padded(x) if role is Role.SEQUENCE else buckets.split_rows(x)

    shares = zip(*[split(x, port.role) for x, port in zip(operands, scan.inputs, strict=True)], strict=True)
    results = [launch(scan, xs, own.steps, own.rows) for xs, own in zip(shares, buckets.buckets, strict=True)]
    return [
        buckets.join_padded(parts, steps) if port.role is Role.SEQUENCE else buckets.join_rows(parts)
        for port, parts in zip(scan.results, zip(*results, strict=True), strict=True)
    ]


@functools.lru_cache(maxsize=512)
def _costs_of(scan: Scan) -> Costs:
    nodes, sizes = scan.nodes, [math.prod(node.shape) for node in scan.nodes]
    varying = downstream(scan, [i for i, port in enumerate(scan.inputs) if port.role is not Role.INVARIANT])
    products = [i for i in varying if nodes[i].op in (Op.MATMUL, Op.BMM)]
    outputs = [port.node for port in scan.results if port.role is Role.SEQUENCE]
    return Costs.of(
        multiply_adds=sum(sizes[i] * nodes[nodes[i].args[0]].shape[-1] for i in products),
        computed=sum(sizes[i] for i in varying if nodes[i].op not in _FREE),
        moved=sum(sizes[i] for i in (*scan.positions[Role.SEQUENCE], *outputs)),
        weights=sum(sizes[i] for i in scan.positions[Role.INVARIANT]),
        launches=1,
        is_cpu=True,  # No other mask is read.
    )
