"""`torch.distributions` is interpreted like any other code, but for a few functions."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.distributions import Transform, constraints

from anyorder import _torch
from anyorder._lowering.refusal import HasEffect
from anyorder._tracing.purity.calls import apply, program_of
from anyorder._tracing.purity.frames import interpret
from anyorder._tracing.purity.rules import PYTHON_FUNCTIONS, Args, Kwargs, allow, computing, unchecked

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher


def _kl_divergence(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Which formula serves two classes is looked up beforehand. That is remembered, and changes no result."""
    memo, find = [function.__globals__.get(name) for name in ("_KL_MEMOIZE", "_dispatch_kl")]
    classes = tuple(map(type, args or (kwargs.get("p"), kwargs.get("q"))))
    is_plain = len(classes) == 2 and all(type(cls) is type for cls in classes)
    if is_plain and memo is not None and find is not None and classes not in memo:
        memo[classes] = find(*classes)
    return interpret(watcher, function, program_of(function), args, kwargs)


def _is_positive_definite(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    """It returns early unless every matrix is symmetric. That branch becomes a check."""
    if len(args) == 2 and watcher.host.is_traced(args[1]):
        is_symmetric = apply(watcher, constraints.symmetric.check, args[1:])
        if watcher.host.is_traced(is_symmetric):
            watcher.host.assume(is_symmetric.all(), True)
            return torch.linalg.cholesky_ex(args[1]).info == 0
    return interpret(watcher, method, program_of(method), args, kwargs)


def _all_true(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Its caller raises unless this is true. That branch becomes a check only if it sees the tensor."""
    if args and watcher.host.is_traced(args[0]):
        return apply(watcher, _torch.is_all_true, args[:1])
    return interpret(watcher, function, program_of(function), args, kwargs)


def _weak_reference(watcher: Watcher, cls: Any, args: Args, kwargs: Kwargs) -> Any:
    """In older versions of PyTorch, that is how a transform holds its inverse."""
    if len(args) != 1 or kwargs or not issubclass(type(args[0]), Transform):
        raise HasEffect("makes a weak reference", "make it before the loop")
    return unchecked(watcher, cls, args, kwargs)


allow(_weak_reference, weakref.ref)
PYTHON_FUNCTIONS["torch.distributions.kl", "kl_divergence"] = _kl_divergence
PYTHON_FUNCTIONS[constraints.__name__, "_PositiveDefinite.check"] = _is_positive_definite
PYTHON_FUNCTIONS["torch.distributions.distribution", "_all_true_or_runtime_assert"] = _all_true
# Of symbolic sizes, it would lead into the exporter's own code.
PYTHON_FUNCTIONS["torch.functional", "broadcast_shapes"] = computing
