"""The one warm path: what was decided for some tensors holds for any others that look the same.

Looks are types, devices, dtypes, shapes, strides and the need for a gradient, and never values. They include
what the dispatcher knows of this thread: autocast, inference mode, tracers, modes and transforms.
"""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anyorder._torch import alive, likeness_test, transforms_active

_MOST_KEYS = 1024
_MOST_LOOKS = 6  # A critic sees real data, fake data, and a mix that needs a gradient, each in a few modes.

known: dict[Hashable, list[tuple[Callable[..., bool], Any]]] = {}
if hasattr(os, "register_at_fork"):  # A child may not use its parent's threads.
    os.register_at_fork(after_in_child=lambda: known.clear())


def recall(key: Hashable, operands: Sequence[Any]) -> Any:
    """What was kept under this key for operands like these, or None. A key has one number of operands."""
    for is_alike, decided in known.get(key, ()):
        if is_alike(*operands):
            return decided
    return None


def keep(key: Hashable, operands: Sequence[Any], decided: Any) -> None:
    """Each operand is None or a dense tensor. `decided` must keep none of them alive."""
    if len(known) >= _MOST_KEYS and key not in known:
        known.clear()
    known[key] = [(likeness_test(operands), decided), *known.get(key, [])[: _MOST_LOOKS - 1]]


def are_plain(operands: Sequence[Any]) -> bool:
    """Whether each is None or an ordinary dense tensor, outside any transform."""
    return not transforms_active() and all(
        x is None or (type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and alive(x) is x)
        for x in operands
    )
