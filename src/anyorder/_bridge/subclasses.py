"""Lets a subclass of Tensor see a launch as it sees one of PyTorch's own functions."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from anyorder._bridge.vetting import Operands

P = ParamSpec("P")
Program = TypeVar("Program")


def overridable(
    launch: Callable[Concatenate[Program, Operands, P], list[Tensor]],
) -> Callable[Concatenate[Program, Operands, P], list[Tensor]]:
    """An operand's `__torch_function__` gets the call, and so decides the type of the results."""

    @functools.wraps(launch)
    def entry(program: Program, operands: Operands, /, *args: P.args, **kwargs: P.kwargs) -> list[Tensor]:
        if not has_torch_function(operands) or not any(map(_overrides, operands)):
            return launch(program, operands, *args, **kwargs)

        def scan(*tensors: Tensor | None) -> tuple[Tensor, ...]:
            return tuple(launch(program, tensors, *args, **kwargs))

        return list(handle_torch_function(scan, operands, *operands))

    return entry


def _overrides(operand: Any) -> bool:
    """A mode makes `has_torch_function` true of every tensor. Parameters and fake tensors opt out."""
    return (
        operand is not None
        and type(operand) is not Tensor
        and type(operand).__torch_function__ is not nn.Parameter.__torch_function__
    )
