"""Fused recurrent layers and scans for PyTorch, differentiable to any order.

Only the names in `__all__` here and in `anyorder.nn` are public. Modules whose names start with an underscore
are the compiler, and change without notice.
"""

from anyorder import nn
from anyorder._backends.kernel import FallbackWarning
from anyorder._bridge import custom_op as _custom_op  # noqa: F401  Saved programs need the operator.
from anyorder._bridge.choice import backend
from anyorder._bridge.explain import explain
from anyorder._bridge.recompute import recompute
from anyorder._check.checker import assert_gradients, check_gradients
from anyorder._functional.fuse import fuse
from anyorder._functional.linear import allocation_weights, cumprod, linear_scan
from anyorder._functional.penalty import gradient_penalty, r1_penalty
from anyorder._functional.scan import scan
from anyorder.nn._convert import convert
from anyorder.nn._revert import revert

__version__ = "0.2.0"

__all__ = [
    "FallbackWarning",
    "allocation_weights",
    "assert_gradients",
    "backend",
    "check_gradients",
    "convert",
    "cumprod",
    "explain",
    "fuse",
    "gradient_penalty",
    "linear_scan",
    "nn",
    "r1_penalty",
    "recompute",
    "revert",
    "scan",
]
