"""Makes `torch.utils.checkpoint` repeat each launch as it first ran.

It runs a function again during the backward, perhaps outside the `recompute` and `backend` blocks of the
first run or inside others, and fails unless the same tensors are saved.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch

from anyorder import _torch

T = TypeVar("T")


class Settings(NamedTuple):
    forced: str | None
    chunk_steps: int | None


_first_runs: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()
_repeats: WeakKeyDictionary[Any, Iterator[Any]] = WeakKeyDictionary()
_decisions: WeakKeyDictionary[Any, dict[Hashable, Any]] = WeakKeyDictionary()


def as_first_run(settings: T) -> T:
    """Takes the settings that are in force, once for each launch and each choice of route."""
    region, repeat = _torch.checkpoint_region()
    if region is None:
        return settings
    noted = _first_runs.setdefault(region, [])
    if repeat is None:
        noted.append(settings)
        return settings
    return next(_repeats.setdefault(repeat, iter(noted)), settings)


def outside_checkpoint() -> contextlib.AbstractContextManager[Any]:
    """For work that one run may do more often than the other, as a recording does. It keeps what it saves."""
    if _torch.checkpoint_region()[0] is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def as_first_decided(decide: Callable[..., T], *args: Hashable) -> T:
    """For a decision that earlier calls bear on, and that a cache may spare either run from asking for."""
    region, _ = _torch.checkpoint_region()
    if region is None:
        return decide(*args)
    made: dict[Hashable, T] = _decisions.setdefault(region, {})
    if (decide, args) not in made:
        made[decide, args] = decide(*args)
    return made[decide, args]
