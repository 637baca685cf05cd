"""Carries that start as Python numbers. A step gets each as a tensor, whose operators are a number's.

So `t += 1` makes a new value, and a clock or `0.999 ** t` is computed in double precision, whatever the
state's dtype. Anything but an operator sees an ordinary tensor with no axes, of the state's precision.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyorder._bridge.promotion import common_dtype
from anyorder._tracing.recording.proxy import Proxy

SCALARS = (int, float, complex)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_LOGIC = ("and", "or", "xor", "lt", "le", "eq", "ne", "gt", "ge")
_METHODS = {f"__{name}__" for name in _ARITHMETIC + _LOGIC}


class Number(Tensor):
    """In a step that really runs. In one that is recorded, the watcher calls `operate`."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # Results are plain tensors.
    __hash__ = Tensor.__hash__

    def __neg__(self) -> Tensor:
        return self * -1

    def __float__(self) -> float:
        exact = exact_of(self)
        return super().__float__() if exact is None else float(exact)


def exact_dtype(number: complex) -> torch.dtype:
    if isinstance(number, int):
        return torch.bool if isinstance(number, bool) else torch.int64
    return torch.complex128 if isinstance(number, complex) else torch.float64


def narrowed(exact: Tensor, precision: torch.dtype) -> Tensor:
    if exact.is_complex():
        return exact.to(common_dtype(precision, torch.complex64))
    return exact.to(precision) if exact.is_floating_point() else exact


def as_number(exact: Tensor, precision: torch.dtype) -> Tensor:
    narrow = narrowed(exact, precision).clone()
    number = narrow if type(narrow) is Proxy else narrow.as_subclass(Number)
    vars(number).update(_exact=exact, _precision=precision)
    return number


def exact_of(value: Any) -> Any:
    """What stands behind a number, or None if the plain loop would hold no number here."""
    if type(value) in (Number, Proxy):
        return vars(value).get("_exact")
    return value if isinstance(value, SCALARS) else None


def operate(method: str, left: Any, right: Any, is_augmented: bool = False) -> Any:
    """The result of an operator, or NotImplemented where no carried number has a say in it."""
    exact = exact_of(left), exact_of(right)
    carried = [x for x, held in zip((left, right), exact, strict=True) if isinstance(held, Tensor)]
    if (
        not carried
        or method not in _METHODS
        or not all(isinstance(x, (Tensor, *SCALARS)) for x in (left, right))
    ):
        return NotImplemented
    function = getattr(operator, method)
    if exact[0] is None:
        return NotImplemented if is_augmented else function(left, _beside(exact[1], left))
    if exact[1] is None:
        return function(_beside(exact[0], right), right)
    samples = [_sample(x) for x in exact]
    is_logic = method.strip("_") in _LOGIC and all(isinstance(x, int) for x in samples)
    sample = samples[0] / 1 + samples[1] if method == "__truediv__" else samples[0] + samples[1]
    wide = [x.to(exact_dtype(sample)) if isinstance(x, Tensor) and not is_logic else x for x in exact]
    return as_number(function(*wide), vars(carried[0])["_precision"])


def _sample(exact: Any) -> Any:
    """A Python number of the same kind."""
    if not isinstance(exact, Tensor):
        return exact
    return 1j if exact.is_complex() else 1.0 if exact.is_floating_point() else exact.dtype is torch.bool or 1


def _beside(exact: Tensor, tensor: Tensor) -> Tensor:
    """The number, in a dtype that promotes with this tensor as Python's would."""
    if tensor.ndim and tensor.is_floating_point() and not exact.is_complex():
        return exact
    return exact.to(torch.result_type(tensor, _sample(exact)))


def _method(prefix: str, name: str) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        operands = (other, self) if prefix == "r" else (self, other)
        result = operate(f"__{name}__", *operands)
        if result is NotImplemented:
            return getattr(Tensor, f"__{prefix}{name}__")(self, other)
        return result

    return method


def _in_place(name: str) -> Callable[..., Any]:
    def method(self: Number, *args: Any, **kwargs: Any) -> Any:
        vars(self).clear()  # No number has such a method, so from here on it is a tensor.
        return getattr(Tensor, name)(self, *args, **kwargs)

    return method


for _name in dir(Tensor):
    if _name.endswith("_") and not _name.startswith("_"):
        setattr(Number, _name, _in_place(_name))
for _name in _ARITHMETIC + _LOGIC:
    setattr(Number, f"__{_name}__", _method("", _name))
    if hasattr(operator, f"__i{_name}__"):
        setattr(Number, f"__i{_name}__", _method("i", _name))
        setattr(Number, f"__r{_name}__", _method("r", _name))
