"""Walks the graph that autograd has recorded."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes_behind(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each node that a backward from these tensors would reach, once."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending.extend(following for following, _ in node.next_functions)
