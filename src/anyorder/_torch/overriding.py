"""Replaces a few ops within a block. Unlike a mode, this costs all the other ops nothing, as in autocast."""

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from anyorder._torch.dynamo import never_compile_alone
from anyorder._torch.names import needed

# PyTorch keeps this key for modes that are written outside it, and registers nothing under it. It comes
# before autocast, the transforms and autograd.
_NAME = "TESTING_ONLY_GenericMode"
_KEY = needed("torch._C._parse_dispatch_key", lambda _: None)(_NAME)
_KeySet = needed("torch._C.DispatchKeySet", lambda _: None)
_including = needed("torch._C._IncludeDispatchKeyGuard", contextlib.nullcontext)
_excluding = needed("torch._C._ExcludeDispatchKeyGuard", contextlib.nullcontext)
# Operators such as `cond`, or a Function under `torch.func`, have a dispatcher of their own in Python.
_higher_order_ops = needed("torch._ops._higher_order_ops", {})
_passed_by_later_ones = needed("torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS", [])


class Overrides:
    """`kernels` are by the name of an ATen op. Within one, the op is PyTorch's own. There is only one set."""

    def __init__(self, kernels: Mapping[str, Callable[..., Any]]) -> None:
        self._kernels, self._lock = kernels, threading.Lock()
        self._libraries: list[Any] = []  # Their registrations last as long as they do.

    def active(self) -> Any:
        """A context, for this thread."""
        if _KEY is None:
            return contextlib.nullcontext()
        if not self._libraries:
            self._register()
        return _including(_KEY)

    def _register(self) -> None:
        library: Any = torch.library.Library
        with self._lock:
            if not self._libraries:
                others, aten = library("_", "IMPL"), library("aten", "IMPL")
                others.fallback(torch.library.fallthrough_kernel, _NAME)
                _passed_by_later_ones.append(_KEY)
                for op in _higher_order_ops.values():
                    op.fallthrough(_KEY)
                for name, kernel in self._kernels.items():
                    aten.impl(name, functools.partial(_beneath_the_key, kernel), _NAME)
                self._libraries += others, aten


@never_compile_alone
def _beneath_the_key(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _excluding(_KeySet(_KEY)):
        return kernel(*args, **kwargs)
