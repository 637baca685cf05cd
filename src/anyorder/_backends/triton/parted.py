"""Splits a matrix state over programs by its independent axes, so that each part stays in registers.

A sum for each of many heads or columns is too much for one program, but each part has only a few. No tensor
is copied: a program finds its part of each operand and result where that lies in the whole.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyorder._backends.torch_ops import LEADING
from anyorder._backends.triton.errors import DoesNotFit
from anyorder._backends.triton.fused import Fused, Sizes, Target
from anyorder._backends.triton.lanes import is_left_to_pytorch
from anyorder._backends.triton.source import Layout, Place
from anyorder._ir.scan import Scan
from anyorder._transforms.parts import Independence, independence_along, one_part


class _Cut(NamedTuple):
    """`ports` has the node of each operand and result, in the scan that was cut."""

    found: Independence
    ports: list[int]


class Parted:
    """A whole scan in one launch. Where each part has a share of a result, PyTorch then adds them up."""

    def __init__(self, scan: Scan, target: Target) -> None:
        fitting = ((part, cuts) for part, cuts in _finer_and_finer(scan) if _fits(part))
        if _fits(scan) or (coarsest := next(fitting, None)) is None:
            raise DoesNotFit("nothing is gained by cutting the state in parts")
        part, cuts = coarsest
        shapes = [scan.nodes[index].shape for index in _ports(scan)]
        places = [_place(shape, port, cuts) for port, shape in enumerate(shapes)]
        self._shares = [
            math.prod(found.size for found, ports in cuts if ports[port] in found.shares)
            for port in range(len(scan.inputs), len(shapes))
        ]
        self._body = Fused(part, target, layout=Layout(tuple(cut.found.size for cut in cuts), places))

    def __call__(self, sizes: Sizes, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        outputs = [
            result
            if shares == 1
            else result.new_empty((*result.shape[:LEADING], shares, *result.shape[LEADING:]))
            for result, shares in zip(results, self._shares, strict=True)
        ]
        self._body(sizes, operands, outputs)
        for output, result in zip(outputs, results, strict=True):
            if output is not result:
                torch.sum(output, LEADING, out=result)


def _ports(scan: Scan) -> list[int]:
    return [*range(len(scan.inputs)), *(result.node for result in scan.results)]


def _finer_and_finer(scan: Scan) -> Iterator[tuple[Scan, list[_Cut]]]:
    """Cuts the largest carry along each of its axes in turn, as finely as can be."""
    carry = max(scan.carries, key=lambda index: math.prod(scan.nodes[index].shape))
    cuts: list[_Cut] = []
    for axis in range(len(scan.nodes[carry].shape)):
        found = independence_along(scan, (carry, axis))
        if found is not None and found.size > 1:
            cuts = [*cuts, _Cut(found, _ports(scan))]
            scan = one_part(scan, found, found.size)
            yield scan, cuts


def _place(shape: Sequence[int], port: int, cuts: Sequence[_Cut]) -> Place:
    """The parts' shares of a result lie one after another."""
    positions, extent = np.arange(math.prod(shape)).reshape(shape), math.prod(shape)
    strides = []
    for found, ports in cuts:
        node = ports[port]
        if node in found.axes:
            positions, second, *_ = np.split(positions, found.size, found.axes[node])
            strides.append(int(second.flat[0]))
        elif node in found.shares:
            strides.append(extent)
            extent *= found.size
        else:  # Every part reads it, or writes the same to it.
            strides.append(0)
    return Place(positions.ravel(), strides)


def _fits(scan: Scan) -> bool:
    return not any(is_left_to_pytorch(scan, node) for node in scan.nodes)
