"""Which inputs each result of a launch would be linked to, in the graph of PyTorch's own loop.

The first `strict` results are a user's: only floats link them, as in PyTorch. The others are derivatives, or
are saved for them, and comparisons link these too, since PyTorch's derivative of ReLU's slope is zero and not
None. `steps` is None where it is not known.
"""

import functools
import operator
from collections.abc import Iterable, Sequence

from anyorder._ir.ops import Node, Op
from anyorder._ir.scan import Scan

_Inputs = int  # A set of inputs, with one bit for each.
_LONGEST_CYCLE = 1024


def constant_results(scan: Scan, strict: int, steps: int | None, varying: tuple[bool, ...]) -> list[int]:
    """The floats that are linked to none of the varying inputs."""
    sources = _union(1 << position for position, flag in enumerate(varying) if flag)
    links = zip(_links(scan, strict, steps), scan.result_dtypes, strict=True)
    return [position for position, (link, dtype) in enumerate(links) if dtype.is_float and not link & sources]


def inputs_behind(scan: Scan, strict: int, steps: int | None, chosen: tuple[bool, ...]) -> list[bool]:
    """Whether each input is linked to a chosen result, or to any result if none is chosen."""
    links = _links(scan, strict, steps)
    behind = _union(link for link, flag in zip(links, chosen, strict=True) if flag or not any(chosen))
    return [bool(behind >> position & 1) for position in range(len(scan.inputs))]


def inputs_of_results(scan: Scan, steps: int) -> list[frozenset[int]]:
    """For a scan whose results are all a user's."""
    inputs = range(len(scan.inputs))
    return [
        frozenset([at for at in inputs if link >> at & 1]) for link in _links(scan, len(scan.results), steps)
    ]


def _union(sets: Iterable[_Inputs]) -> _Inputs:
    return functools.reduce(operator.or_, sets, 0)


def _links(scan: Scan, strict: int, steps: int | None) -> list[_Inputs]:
    links = _over_time(scan, True, steps)[:strict] + _over_time(scan, False, steps)[strict:]
    for value, witness in scan.result_witnesses:
        links[witness] = links[value]
    return links


def _over_time(scan: Scan, is_strict: bool, steps: int | None) -> list[_Inputs]:
    """A chain of carries takes several steps to settle, and may go round for ever."""
    in_a_step = _within_a_step(scan, is_strict)
    may_skip = scan.live is not None or not steps
    held = [1 << position for position in range(len(scan.inputs))]
    for value, witness in scan.input_witnesses:
        held[value] |= 1 << witness
    links, history = [0] * len(scan.results), [held]
    while True:
        now = [_union(held[position] for position in inputs) for inputs in in_a_step]
        links = list(map(operator.or_, links, now))
        held = list(held)
        for carry, position in scan.carries.items():
            held[carry] = now[position] | (held[carry] if may_skip else 0)
        if len(history) == steps:
            break
        if held in history:
            start = history.index(held)
            held = history[start + ((steps or 0) - start) % (len(history) - start)]
            break
        if len(history) > _LONGEST_CYCLE and not may_skip:
            return _over_time(scan, is_strict, None)
        history.append(held)
    for carry, position in scan.carries.items():
        links[position] = held[carry]
    return links


@functools.lru_cache(maxsize=512)
def _within_a_step(scan: Scan, is_strict: bool) -> list[list[int]]:
    links: list[_Inputs] = []
    for index, node in enumerate(scan.nodes):
        links.append(1 << index if node.op is Op.INPUT else _union(links[i] for i in _edges(node, is_strict)))
    by_result = [_union(links[term] for term in terms) for _, terms in scan.results]
    return [[position for position in range(len(scan.inputs)) if link >> position & 1] for link in by_result]


def _edges(node: Node, is_strict: bool) -> Sequence[int]:
    if node.op is Op.DETACH or (is_strict and not node.dtype.is_float):
        return ()
    return node.args[1 : 1 + node.attrs[1]] if node.op is Op.CUSTOM else node.args
