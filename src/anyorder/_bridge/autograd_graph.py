"""Walks the graph that autograd has recorded."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes_behind(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each node that a backward from these tensors would reach, once."""
    return nodes_from(tensor.grad_fn for tensor in tensors)


def nodes_from(starts: Iterable[Any], ends: Container[Any] = ()) -> Iterator[Any]:
    """These nodes and those behind them, once each. The walk reaches `ends`, but does not pass them."""
    pending = list(starts)
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            if node not in ends:
                pending.extend(following for following, _ in node.next_functions)
