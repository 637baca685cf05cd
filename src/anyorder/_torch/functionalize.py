"""`torch.func.functionalize` refuses every `autograd.Function`. A scan is pure, so it need only unwrap."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def allow_functionalize(
    function: type[torch.autograd.Function], run: Callable[..., Sequence[Tensor]]
) -> None:
    """`run(first argument, tensors)` applies the Function below the transform.

    PyTorch has no hook for this on a Function, and an inner `grad` goes straight to its table of rules. So
    the rule joins that table, where every other Function keeps the stock one.
    """
    with contextlib.suppress(ImportError, AttributeError, KeyError):
        from torch._functorch.autograd_function import custom_function_call
        from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI

        rules: Any = custom_function_call.functorch_table
        key = torch._C._functorch.TransformType.Functionalize
        stock_rule = rules[key]

        def rule(interpreter: Any, applied: type, *arguments: Any) -> Any:
            if applied is not function:
                return stock_rule(interpreter, applied, *arguments)
            transform: Any = FunctorchFunctionalizeAPI(interpreter)
            tensors = transform.unwrap_tensors(arguments[1:])
            with transform.redispatch_to_next():
                results = run(arguments[0], tensors)
            return transform.wrap_tensors(tuple(results))

        rules[key] = rule
