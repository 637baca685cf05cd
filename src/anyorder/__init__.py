"""Fused recurrent layers and scans for PyTorch, differentiable to any order.

Only the names in `__all__` here and in `anyorder.nn` are public. Modules whose names start with an underscore
are the compiler, and change without notice.
"""

from anyorder import nn
from anyorder._bridge.choice import FallbackWarning, backend
from anyorder._bridge.explain import explain
from anyorder._functional.penalty import gradient_penalty, r1_penalty
from anyorder.nn._convert import convert

__version__ = "0.1.0"

__all__ = ["FallbackWarning", "backend", "convert", "explain", "gradient_penalty", "nn", "r1_penalty"]
