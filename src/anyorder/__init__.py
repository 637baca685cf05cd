"""Fused recurrent layers and scans for PyTorch, differentiable to any order.

Only the names in `__all__` here and in `anyorder.nn` are public. Modules whose names start with an underscore
are the compiler, and change without notice.
"""

__version__ = "0.1.0"

__all__: list[str] = []
