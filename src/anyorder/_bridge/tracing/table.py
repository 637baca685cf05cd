"""The table of rules, and PyTorch's spellings of each."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def integers(number: float) -> bool:
    """Whole numbers are axes and sizes."""
    return isinstance(number, int)


def zero_and_one(number: float) -> bool:
    """Any other number may be a rate or a count that changes from call to call."""
    return isinstance(number, int) and number in (0, 1)


class Rule(NamedTuple):
    """`restate` takes PyTorch's arguments, with symbols for tensors, and returns symbols."""

    restate: Callable[..., Any]
    # Which Python numbers are compiled into the body. The others reach the rule as symbols.
    is_static: Callable[[float], bool]
    # The result may share memory with the first argument.
    is_view: bool


RULES: dict[str, Rule] = {}

_NAMESPACES = {
    "torch": torch,
    "F": torch.nn.functional,
    "Tensor": torch.Tensor,
    "special": torch.special,
    "linalg": torch.linalg,
}


def rule(
    *names: str, static: Callable[[float], bool] = integers, view: bool = False
) -> Callable[[Function], Function]:
    """Registers a rule under PyTorch's names for it.

    A bare name stands for every function and method so called. `Tensor.where` or `F.dropout` stands for one
    of them, whose arguments differ from the others'.
    """

    def register(restate: Function) -> Function:
        for name in names:
            RULES[name] = Rule(restate, static, view)
        return restate

    return register


class Spelling(NamedTuple):
    rule: str
    in_place: bool = False
    reflected: bool = False


_OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "pow": "pow",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}
_PLAIN_OPERATORS = {"pos": "positive", "invert": "bitwise_not"} | {
    name: name for name in ("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")
}


def spellings(namespace: str) -> dict[str, Spelling]:
    """The fused attributes of one of PyTorch's namespaces."""
    names = {name: name for name in RULES if "." not in name}
    names |= {name.split(".")[1]: name for name in RULES if name.startswith(f"{namespace}.")}
    found = {f"{attribute}_": Spelling(name, in_place=True) for attribute, name in names.items()}
    found = {attribute: spelling for attribute, spelling in found.items() if not RULES[spelling.rule].is_view}
    found |= {
        attribute: Spelling(name, in_place=name.endswith("_") and not RULES[name].is_view)
        for attribute, name in names.items()
    }
    if namespace == "Tensor":
        found |= {f"__{operator}__": Spelling(name) for operator, name in _PLAIN_OPERATORS.items()}
        for operator, name in _OPERATORS.items():
            found[f"__{operator}__"] = Spelling(name)
            found[f"__r{operator}__"] = Spelling(name, reflected=True)
            found[f"__i{operator}__"] = Spelling(name, in_place=True)
    return {name: spelling for name, spelling in found.items() if hasattr(_NAMESPACES[namespace], name)}


def spellings_by_function() -> dict[Callable[..., Any], Spelling]:
    return {
        getattr(owner, attribute): spelling
        for namespace, owner in _NAMESPACES.items()
        for attribute, spelling in spellings(namespace).items()
    }
