"""The core of ATen ops that have rules, and the decompositions that we use in place of PyTorch's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from anyorder._lowering.axes import Labelling

Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    """`restate` takes a `Site`, then those of the op's arguments that it names, and gives IR values.

    The op's first argument is called `x`. Every shape is that of a batch of one. A result is converted to the
    op's dtype and reshaped to its shape afterwards, so no rule reads `dtype` or `keepdim`.
    """

    restate: Callable[..., Any]
    parameters: frozenset[str]
    labelling: Labelling | None  # None for a reshape, which `axes` follows by strides.
    # Tensors then come as `Operand`s, so that one from outside may stay outside.
    is_lazy: bool
    is_costly: bool  # Where no step's values enter it, it runs once, before the launch.
    may_fail: bool  # It checks its arguments, so it is lowered even if nothing reads it.


# By "name", or by "name.overload".
RULES: dict[str, Rule] = {}
# Each takes the op's arguments, and gives its result in other ops, or NotImplemented to pass.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
# Those that leave it to the op itself, run on stand-ins, to raise at bad arguments.
CHECKED: set[Callable[..., Any]] = set()
# The names of the ops for which PyTorch's own decomposition is used.
BORROWED: set[str] = set()


def rule(
    *names: str, axes: Labelling | None, lazy: bool = False, costly: bool = False, may_fail: bool = False
) -> Callable[[Function], Function]:
    def register(restate: Function) -> Function:
        parameters = frozenset(list(inspect.signature(restate).parameters)[1:])
        RULES.update(dict.fromkeys(names, Rule(restate, parameters, axes, lazy, costly, may_fail)))
        return restate

    return register


def decomposition(*names: str, checked: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(names, function))
        CHECKED.update([function] * checked)
        return function

    return register


def entry_for(table: dict[str, Any], op: Any) -> Any:
    return table.get(op.__name__) or table.get(op.overloadpacket.__name__)
