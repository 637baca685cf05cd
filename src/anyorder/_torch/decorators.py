"""The wrappers that `torch.no_grad()` and its kin put round a function."""

import inspect
from types import FunctionType


def as_defined(function: FunctionType) -> FunctionType:
    """Newer releases rename a wrapper's code after its context manager, so its source would not be found."""
    code = function.__code__
    is_wrapper = (
        function.__globals__.get("__name__") == "torch.utils._contextlib" and "func" in code.co_freevars
    )
    if not is_wrapper or "ctx_factory" not in code.co_freevars or code.co_flags & inspect.CO_GENERATOR:
        return function
    defined = code.replace(co_name="decorate_context")
    return FunctionType(defined, function.__globals__, closure=function.__closure__)
