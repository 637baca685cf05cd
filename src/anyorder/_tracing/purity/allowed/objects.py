"""Classes, instances and descriptors."""

from __future__ import annotations

import _abc  # type: ignore[import-not-found]
import abc
import builtins
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from functools import partial
from types import (
    CellType,
    FunctionType,
    GenericAlias,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    UnionType,
)
from typing import TYPE_CHECKING, Any

import torch

from anyorder._lowering.refusal import HasEffect, Unfusable
from anyorder._tracing.purity import attributes
from anyorder._tracing.purity.attributes import get_attribute
from anyorder._tracing.purity.calls import apply, bind_member, call_member, call_special
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.errors import natively, throw, unknown_call
from anyorder._tracing.purity.inert import COMPARING, PRINTING
from anyorder._tracing.purity.operators import truth
from anyorder._tracing.purity.rules import (
    METHODS,
    Args,
    Kwargs,
    allow,
    allow_from,
    allow_methods,
    as_rule,
    asking,
    changing,
    making,
    stands_for,
    stands_for_method,
    unchecked,
)

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher

_EXCEPTIONS: tuple[type, ...] = tuple(
    cls for cls in vars(builtins).values() if isinstance(cls, type) and issubclass(cls, BaseException)
)
# Their `__new__` makes an empty object, and their attributes are set as `object`'s are.
_ORDINARY: tuple[type, ...] = (
    object,
    SimpleNamespace,
    list,
    dict,
    set,
    OrderedDict,
    defaultdict,
    deque,
    *_EXCEPTIONS,
)
_ABSENT = object()


@stands_for_method((type,), "__call__")
def _construct(watcher: Watcher, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    new = bind_member(watcher, watcher.classes[cls]["__new__"], None, cls)
    if type(new) is not FunctionType and (getattr(new, "__self__", None), "__new__") not in METHODS:
        raise unknown_call(cls)
    instance = apply(watcher, new, (cls, *args), kwargs)
    if cls in type(instance).__mro__:
        call_member(watcher, watcher.classes[type(instance)]["__init__"], instance, args, kwargs)
    return instance


def allocate(watcher: Watcher, new: Any, args: Args, kwargs: Kwargs) -> Any:
    if args and isinstance(args[0], type) and watcher.classes[args[0]]["__del__"] is not MISSING:
        raise Unfusable(
            f"makes a {args[0].__name__}, whose __del__ cannot be watched", "make it before the loop"
        )
    return making(watcher, new, args, kwargs)


allow_methods((*_ORDINARY, property), "__new__", allocate)
allow_methods((object,), "__init__ __eq__ __lt__ __le__ __gt__ __ge__ __hash__ __repr__", unchecked)
allow_methods((SimpleNamespace, property, *_EXCEPTIONS), "__init__ with_traceback", changing(unchecked))
allow_methods((type,), "__repr__ __or__ __ror__ __class_getitem__ __subclasscheck__", unchecked)
allow_methods((UnionType, GenericAlias), "__or__ __ror__", unchecked)
allow_methods((MethodType, type(len)), "__eq__ __ne__ __hash__", asking(COMPARING))
allow_methods((FunctionType,), "__repr__", unchecked)
allow(unchecked, slice, MethodType, property, staticmethod, classmethod)


@stands_for(callable)
def _callable(watcher: Watcher, value: Any, /) -> bool:
    return watcher.classes[type(value)]["__call__"] is not MISSING


def _ask_abstract_class(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """What it answers is cached, so its hooks run only the first time that it is asked about a class."""
    cls, value = args
    if watcher.host.is_traced(value) and function is _abc._abc_instancecheck:
        function, value = _abc._abc_subclasscheck, torch.Tensor
    asked = value if function is _abc._abc_subclasscheck else type(value)
    watcher.log.same(abc.get_cache_token)  # It counts the calls of `register`.
    watcher.log.examine([cls, asked])
    if isinstance(asked, type) and not _has_answered(cls, asked) and _may_run_a_users_hook(cls, set()):
        raise HasEffect(f"asks {cls.__name__} about a class, which runs a __subclasshook__")
    return natively(function, cls, value)


def _has_answered(cls: type, asked: type) -> bool:
    _, yes, no, version = _abc._get_dump(cls)
    return weakref.ref(asked) in yes or (version == abc.get_cache_token() and weakref.ref(asked) in no)


def _may_run_a_users_hook(cls: Any, seen: set[int]) -> bool:
    """An abstract class also asks its subclasses, and the classes that were registered with it."""
    if not isinstance(cls, abc.ABCMeta) or id(cls) in seen:
        return False
    seen.add(id(cls))
    hook = getattr(cls.__subclasshook__, "__func__", cls.__subclasshook__)
    package = (getattr(hook, "__module__", None) or "builtins").partition(".")[0]
    if package not in sys.stdlib_module_names and package != "typing_extensions":
        return True
    others: list[Any] = [*cls.__subclasses__(), *[each() for each in _abc._get_dump(cls)[0]]]
    return any(_may_run_a_users_hook(other, seen) for other in others)


allow_from(_abc, "_abc_instancecheck _abc_subclasscheck", _ask_abstract_class)


def _print_exception(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    watcher.log.examine(args[:1])
    return asking(PRINTING)(watcher, lambda _: method(*args), (args[0].args,), kwargs)


allow_methods(_EXCEPTIONS, "__str__ __repr__", _print_exception)


@stands_for_method((object,), "__ne__")
def _differs(watcher: Watcher, left: Any, right: Any, /) -> Any:
    equal = call_special(watcher, left, "__eq__", right)
    return equal if equal is NotImplemented else not truth(watcher, equal)


@stands_for_method((object,), "__str__")
def _as_string(watcher: Watcher, value: Any, /) -> Any:
    return call_special(watcher, value, "__repr__")


@stands_for_method((object,), "__format__")
def _formatted(watcher: Watcher, value: Any, specification: str, /) -> Any:
    if specification:
        throw(TypeError(f"unsupported format string passed to {type(value).__name__}.__format__"))
    return call_special(watcher, value, "__str__")


@stands_for(type)
def _type(watcher: Watcher, value: Any, /, *others: Any) -> type:
    if others:
        raise Unfusable("defines a class", "define it outside the step")
    return torch.Tensor if watcher.host.is_traced(value) else type(value)


@stands_for(id)
def _id(watcher: Watcher, value: Any, /) -> int:
    if watcher.host.is_traced(value) and watcher.frame is not None and not watcher.frame.program.is_library:
        raise Unfusable("takes the id of a tensor that is another at each step", "do without it")
    return int(watcher.log.look(id, value))


def _is_among(hook: str, watcher: Watcher, value: Any, classes: Any, /) -> bool:
    if type(classes) is tuple:
        watcher.log.open(classes)
    if isinstance(classes, UnionType):
        classes = classes.__args__
    if type(classes) is tuple:
        return any(_is_among(hook, watcher, value, cls) for cls in classes)
    if hook == "__instancecheck__" and type(value) is classes:
        return True
    is_among = truth(watcher, call_special(watcher, classes, hook, value))
    if not is_among and issubclass(type(value), torch.Tensor):
        watcher.check_not_special(value, lambda x: any(c is classes for c in type(x).__mro__), "its class")
    return is_among


stands_for(isinstance)(partial(_is_among, "__instancecheck__"))
stands_for(issubclass)(partial(_is_among, "__subclasscheck__"))


@stands_for_method((type,), "__instancecheck__")
def _is_instance(watcher: Watcher, cls: type, value: Any, /) -> bool:
    watcher.log.examine([type(value)])
    if cls in type(value).__mro__:
        return True
    if type(watcher.classes[type(value)]["__class__"]) is GetSetDescriptorType:
        return False
    return cls in getattr(get_attribute(watcher, value, "__class__", None), "__mro__", ())


@stands_for(super)
def _super(watcher: Watcher, *args: Any) -> Any:
    frame = watcher.frame
    if not args and frame is not None and "__class__" in frame.program.code.co_freevars:
        names = frame.program.variables
        first = frame.variables[0]
        if names[0] in frame.program.code.co_cellvars:
            first = frame.variables[len(names) - 1 - names[::-1].index(names[0])]
        cls = watcher.log.cell(frame.variables[names.index("__class__")])
        args = cls, first.cell_contents if type(first) is CellType else first
    if not args:
        throw(RuntimeError("super(): no arguments"))
    return natively(super, *args)


def _name(name: Any) -> str:
    if not isinstance(name, str):
        throw(TypeError("attribute name must be string"))
    return str.__str__(name)


@stands_for(getattr)
def _getattr(watcher: Watcher, owner: Any, name: Any, default: Any = MISSING, /) -> Any:
    return get_attribute(watcher, owner, _name(name), default)


@stands_for(hasattr)
def _hasattr(watcher: Watcher, owner: Any, name: Any, /) -> bool:
    return get_attribute(watcher, owner, _name(name), _ABSENT) is not _ABSENT


@stands_for(setattr)
def _setattr(watcher: Watcher, owner: Any, name: Any, value: Any, /) -> None:
    call_special(watcher, owner, "__setattr__", _name(name), value)


@stands_for(delattr)
def _delattr(watcher: Watcher, owner: Any, name: Any, /) -> None:
    call_special(watcher, owner, "__delattr__", _name(name))


@stands_for(vars)
def _vars(watcher: Watcher, owner: Any = MISSING, /) -> Any:
    if owner is MISSING:
        raise unknown_call(vars)
    return get_attribute(watcher, owner, "__dict__")


def _getattribute(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    value = attributes.find_as(watcher, method.__objclass__, *args)
    return throw(attributes.no_attribute(*args)) if value is MISSING else value


def _refuse_store(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    verb = "sets" if method.__name__ == "__setattr__" else "deletes"
    raise watcher.stores.refusal_to_set(args[0], args[1], verb)


allow_methods((*_ORDINARY, tuple, type, ModuleType), "__getattribute__", _getattribute)
allow_methods((*_ORDINARY, FunctionType), "__setattr__", as_rule(attributes.set_on_instance))
allow_methods((*_ORDINARY, FunctionType), "__delattr__", as_rule(attributes.delete_on_instance))
allow_methods((type, ModuleType, threading.local), "__setattr__ __delattr__", _refuse_store)

allow_methods(tuple(attributes.PASSIVE), "__get__", unchecked)
allow_methods((GetSetDescriptorType, MemberDescriptorType), "__get__", as_rule(attributes.read_field))


@stands_for_method((MethodType,), "__get__")
def _already_bound(watcher: Watcher, method: Any, owner: Any, cls: Any = None, /) -> Any:
    return method


@stands_for_method((classmethod,), "__get__")
def _bind_to_class(watcher: Watcher, method: Any, owner: Any, cls: Any = None, /) -> Any:
    if type(method.__func__) not in (FunctionType, type):
        raise unknown_call(method.__func__)  # What this means differs between versions of Python.
    return MethodType(method.__func__, type(owner) if cls is None else cls)


def _use_property(watcher: Watcher, method: Any, args: Args, kwargs: Kwargs) -> Any:
    field = {"__get__": "fget", "__set__": "fset", "__delete__": "fdel"}[method.__name__]
    if field == "fget" and args[1] is None:
        return args[0]
    function = getattr(args[0], field)
    if function is None:
        throw(AttributeError(f"the property has no {field}"))
    return apply(watcher, function, args[1:2] if field == "fget" else args[1:])


allow_methods((property,), "__get__ __set__ __delete__", _use_property)
