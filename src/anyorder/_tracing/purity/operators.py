"""Python's rules for operators, truth and subscripts, in terms of guarded calls of special methods."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable
from types import WrapperDescriptorType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
import torch

from anyorder._tracing.purity.attributes import get_attribute
from anyorder._tracing.purity.calls import apply, call_member, call_special
from anyorder._tracing.purity.classes import MISSING, is_ours
from anyorder._tracing.purity.errors import natively, throw
from anyorder._tracing.purity.inert import ATOMS, LEAVES
from anyorder._tracing.purity.iteration import items_of, iterate

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher


class Operator(NamedTuple):
    symbol: str
    function: Callable[[Any, Any], Any]
    method: str
    reflected: str
    in_place: str | None = None
    compares: bool = False


def _operators() -> dict[str, Operator]:
    table = {"divmod": Operator("divmod", divmod, "__divmod__", "__rdivmod__")}
    arithmetic = {
        **{"+": "add", "-": "sub", "*": "mul", "@": "matmul", "/": "truediv", "//": "floordiv", "%": "mod"},
        **{"**": "pow", "<<": "lshift", ">>": "rshift", "&": "and", "|": "or", "^": "xor"},
    }
    for symbol, name in arithmetic.items():
        methods = f"__{name}__", f"__r{name}__"
        table[symbol] = Operator(symbol, getattr(operator, methods[0]), *methods)
        table[f"{symbol}="] = Operator(f"{symbol}=", getattr(operator, f"i{name}"), *methods, f"__i{name}__")
    comparisons = {"<": "lt gt", "<=": "le ge", "==": "eq eq", "!=": "ne ne", ">": "gt lt", ">=": "ge le"}
    for symbol, names in comparisons.items():
        name, reflected = names.split()
        table[symbol] = Operator(
            symbol, getattr(operator, name), f"__{name}__", f"__{reflected}__", None, True
        )
    return table


OPERATORS = _operators()
_SEQUENCES = (list, tuple, str, bytes, deque)
_JOINING = {"__add__", "__iadd__", "__mul__", "__imul__", "__rmul__"}
_SIZED = frozenset({tuple, list, dict, set, torch.Size})
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_OPERANDS = (torch.Tensor, np.ndarray, np.generic, int, float, complex, torch.SymInt, torch.SymFloat)


def binary(watcher: Watcher, op: Operator, left: Any, right: Any) -> Any:
    cls, other = type(left), type(right)
    if cls in ATOMS and other in ATOMS:
        if (cls is float or other is float) and (watcher.log.is_free(left) or watcher.log.is_free(right)):
            return natively(watcher.log.read_freely, op.function, left, right)
        return natively(op.function, left, right)
    if watcher.on_numbers is not None:
        result = on_numbers(watcher.on_numbers, op, left, right)
        if result is not NotImplemented:
            watcher.log.examine((left, right))
            return result
    members = watcher.classes[cls]
    if other is cls and not op.compares and op.in_place is None and members[op.method] is not MISSING:
        result = call_member(watcher, members[op.method], left, (right,))
        return _unsupported(op, cls, other) if result is NotImplemented else result
    attempts = [(members[op.method], left, right)]
    if other is not cls or op.compares:
        reflected = watcher.classes[other][op.reflected]
        is_derived = other is not cls and cls in other.__mro__
        goes_first = is_derived and (op.compares or reflected is not members[op.reflected])
        attempts.insert(0 if goes_first else 1, (reflected, right, left))
    if op.in_place is not None:
        attempts.insert(0, (members[op.in_place], left, right))
    if issubclass(cls, _SEQUENCES):
        attempts.sort(key=lambda attempt: _joins_sequences(attempt[0]))
    for method, first, second in attempts:
        if method is not MISSING and (other is cls or not _tensor_declines(watcher, method, first, second)):
            result = call_member(watcher, method, first, (second,))
            if result is not NotImplemented:
                return result
    if op.symbol in ("==", "!="):
        return (left is right) == (op.symbol == "==")
    _unsupported(op, cls, other)


def on_numbers(operate: Callable[..., Any], op: Operator, left: Any, right: Any) -> Any:
    """An operand of another class may have methods of its own, which must be watched."""
    is_stock = all(
        type(x) in ATOMS or type(x) in _TENSORS or is_ours(type(x).__module__) for x in (left, right)
    )
    return natively(operate, op.method, left, right, op.in_place is not None) if is_stock else NotImplemented


def _unsupported(op: Operator, cls: type, other: type) -> NoReturn:
    throw(TypeError(f"unsupported operand types for {op.symbol}: {cls.__name__!r} and {other.__name__!r}"))


def _joins_sequences(method: Any) -> bool:
    """Python tries these last."""
    is_slot = type(method) is WrapperDescriptorType
    return is_slot and method.__objclass__ in _SEQUENCES and method.__name__ in _JOINING


def _tensor_declines(watcher: Watcher, method: Any, tensor: Any, operand: Any) -> bool:
    """PyTorch's operators leave an object of another kind to its own reflected method."""
    cls = type(operand)
    if issubclass(cls, _OPERANDS) or not issubclass(type(tensor), torch.Tensor) or is_ours(cls.__module__):
        return False
    module = getattr(method, "__globals__", {}).get("__name__", "torch._tensor")
    is_stock = module == "torch._tensor" or is_ours(module)
    return is_stock and watcher.classes[cls]["__torch_function__"] is MISSING


def truth(watcher: Watcher, value: Any) -> bool:
    if watcher.stand_ins:
        value = watcher.stand_in_for(value)
    cls = type(value)
    if cls in ATOMS or cls in _SIZED:
        is_logged = watcher.log.is_free(value) or watcher.log.follows(value)
        return bool(watcher.log.read(bool, value) if is_logged else value)
    members = watcher.classes[cls]
    if members["__bool__"] is not MISSING:
        result = call_special(watcher, value, "__bool__")
        if type(result) is not bool:
            throw(TypeError(f"__bool__ should return bool, returned {type(result).__name__}"))
        return result
    return members["__len__"] is MISSING or length(watcher, value) != 0


def length(watcher: Watcher, value: Any, /) -> int:
    if watcher.stand_ins:
        value = watcher.stand_in_for(value)
    if type(value) in _SIZED:
        return int(watcher.log.look(len, value))
    size = as_index(watcher, call_special(watcher, value, "__len__"))
    if int.__lt__(size, 0):
        throw(ValueError("__len__() should return >= 0"))
    return size


def as_index(watcher: Watcher, value: Any, /) -> int:
    index: int = value if issubclass(type(value), int) else call_special(watcher, value, "__index__")
    if not issubclass(type(index), int):
        throw(TypeError(f"__index__ returned non-int (type {type(index).__name__})"))
    return int(index) if type(index) is bool else index


def are_equal(watcher: Watcher, left: Any, right: Any) -> bool:
    if left is right:
        watcher.log.fix(left)
    return left is right or truth(watcher, binary(watcher, OPERATORS["=="], left, right))


def contains(watcher: Watcher, container: Any, item: Any, /) -> bool:
    cls = type(container)
    if cls is tuple or cls is list or watcher.classes[cls]["__contains__"] is MISSING:
        found: bool = natively(any, (are_equal(watcher, each, item) for each in iterate(watcher, container)))
        return found
    return truth(watcher, call_special(watcher, container, "__contains__", item))


def get_item(watcher: Watcher, container: Any, key: Any, /) -> Any:
    if watcher.stand_ins:
        container = watcher.stand_in_for(container)
    cls = type(container)
    if cls is dict and type(key) in (int, str) and LEAVES.issuperset(map(type, container)):
        watcher.log.item(container, key)
        return natively(operator.getitem, container, key)
    if cls in _SIZED and cls is not dict and type(key) is int:
        return natively(watcher.log.at, container, key)
    if issubclass(cls, type) and watcher.classes[cls]["__getitem__"] is MISSING:
        return apply(watcher, get_attribute(watcher, container, "__class_getitem__"), (key,))
    return call_special(watcher, container, "__getitem__", key)


def pairs_of(watcher: Watcher, source: Any) -> list[tuple[Any, Any]]:
    """What `dict(source)` would be made of."""
    source = watcher.seen(source)
    cls = type(source)
    if issubclass(cls, dict) and watcher.classes[cls]["__iter__"] is dict.__iter__:
        watcher.log.open(source)
        return list(dict.items(source))
    keys = get_attribute(watcher, source, "keys", None)
    if keys is not None:
        return [(key, get_item(watcher, source, key)) for key in items_of(watcher, apply(watcher, keys, ()))]
    pairs = [tuple(items_of(watcher, pair)) for pair in items_of(watcher, source)]
    if any(len(pair) != 2 for pair in pairs):
        throw(ValueError("a dictionary is made from pairs"))
    return pairs
