"""`torch.distributions` is interpreted like any other code, but for three functions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.distributions import constraints

from anyorder._frontend.purity.calls import apply, program_of
from anyorder._frontend.purity.frames import interpret
from anyorder._frontend.purity.rules import PYTHON_FUNCTIONS, Args, Kwargs, computing

if TYPE_CHECKING:
    from anyorder._frontend.purity.watcher import Watcher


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


PYTHON_FUNCTIONS["torch.distributions.kl", "kl_divergence"] = _kl_divergence
PYTHON_FUNCTIONS[constraints.__name__, "_PositiveDefinite.check"] = _is_positive_definite
# Of symbolic sizes, it would lead into the exporter's own code.
PYTHON_FUNCTIONS["torch.functional", "broadcast_shapes"] = computing
