"""Python's rules for reading, setting and deleting attributes, with every hook run under guard."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict, namedtuple
from functools import partial
from types import (
    ClassMethodDescriptorType,
    FunctionType,
    GenericAlias,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    UnionType,
    WrapperDescriptorType,
)
from typing import TYPE_CHECKING, Any

import torch

from anyorder import _torch
from anyorder._lowering.refusal import HasEffect
from anyorder._tracing.purity.calls import apply, bind_member, call_member
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.errors import natively, throw, with_article
from anyorder._tracing.purity.inert import KNOWN

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher

_OBJECT_GETTER = object.__getattribute__
_NN_MODULE = vars(torch.nn.modules.module)
# Descriptors whose `__get__` runs nothing.
_FIELDS: frozenset[Any] = frozenset({MemberDescriptorType, type(vars(namedtuple("Pair", "first"))["first"])})
PASSIVE: frozenset[Any] = _FIELDS | {
    *(FunctionType, MethodDescriptorType, WrapperDescriptorType, ClassMethodDescriptorType, staticmethod)
}
_TRANSPARENT_MODULES = {"builtins", "collections", "types", "functools", "itertools", "re", "sys", "numpy"}
_FORWARDING = (*weakref.ProxyTypes, GenericAlias, UnionType)


def get_attribute(watcher: Watcher, owner: Any, name: str, default: Any = MISSING) -> Any:
    cls = type(owner)
    if cls is ModuleType and (value := watcher.log.attribute(owner, name)) is not MISSING:
        return value
    members = watcher.classes[cls]
    getter = members["__getattribute__"]
    try:
        if getter is _OBJECT_GETTER:
            value = find_on_instance(watcher, owner, name)
        elif type(getter) is WrapperDescriptorType:
            value = find_as(watcher, getter.__objclass__, owner, name)
        else:
            value = call_member(watcher, getter, owner, (name,))
        if value is not MISSING:
            return value
    except AttributeError as error:
        watcher.screen(error)
    fallback = members["__getattr__"]
    try:
        if type(fallback) is FunctionType and fallback.__globals__ is _NN_MODULE:
            watcher.log.pin(fallback)
            table_of(watcher, owner, name)
            return natively(fallback, owner, name)  # It only looks among parameters, buffers and children.
        if fallback is not MISSING:
            return call_member(watcher, fallback, owner, (name,))
    except AttributeError as error:
        watcher.screen(error)
    if issubclass(cls, torch.Tensor):
        watcher.check_not_special(owner, partial(_has_own, watcher, name), f"for {name!r}")
    if default is MISSING:
        throw(no_attribute(owner, name))
    return default


def table_of(watcher: Watcher, module: Any, name: str) -> Any:
    """The module's table of parameters, buffers or children that has this name, if any."""
    log = watcher.log
    for kind in ("_parameters", "_buffers", "_modules"):
        table = log.attribute(module, kind)
        if type(table) in (dict, OrderedDict):
            watcher.stores.check_is_unchanged(table)
            if log.item(table, name) is not MISSING:
                return table
        elif table is not MISSING:
            log.spoil(f"uses a module whose {kind} is no plain dict")
            if name in table:
                return table
    return None


def _has_own(watcher: Watcher, name: str, tensor: torch.Tensor) -> bool:
    return (
        watcher.log.attribute(tensor, name) is not MISSING
        or watcher.classes[type(tensor)][name] is not MISSING
    )


def no_attribute(owner: Any, name: str) -> AttributeError:
    return AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}")


def find_as(watcher: Watcher, cls: type, owner: Any, name: str) -> Any:
    """What the `__getattribute__` of the built-in class `cls` would find, or MISSING."""
    if cls is type:
        return _find_on_class(watcher, owner, name)
    if cls is super:
        return _find_on_super(watcher, owner, name)
    member = watcher.classes[type(owner)][name]
    if cls is MethodType and member is MISSING:
        return get_attribute(watcher, owner.__func__, name)
    if cls is threading.local and watcher.classes[type(member)]["__get__"] is MISSING:
        return natively(watcher.log.look, threading.local.__getattribute__, owner, name)
    if not _is_transparent(cls) and type(member) not in PASSIVE:
        raise _unknown_read(owner, name)
    value = find_on_instance(watcher, owner, name)
    if value is MISSING and cls is ModuleType:
        fallback = watcher.log.attribute(owner, "__getattr__")
        return MISSING if fallback is MISSING else apply(watcher, fallback, (name,))
    return value


def find_on_instance(watcher: Watcher, owner: Any, name: str) -> Any:
    value = watcher.stores.read_attribute(owner, name)
    if value is not MISSING:
        return value
    members = watcher.classes[type(owner)]
    member = members[name]
    if type(member) in PASSIVE and name != "__dict__":
        if type(member) in _FIELDS:
            return natively(watcher.log.look, _OBJECT_GETTER, owner, name)
        if type(members["__dict__"]) in (GetSetDescriptorType, MemberDescriptorType):
            watcher.log.attribute(owner, name)  # It would hide the method.
        elif members["__dict__"] is not MISSING:
            watcher.log.spoil(f"uses {with_article(owner)}, which has a __dict__ of its own making")
        watcher.log.fix(owner)
        return natively(_OBJECT_GETTER, owner, name)
    if member is MISSING or not is_data_descriptor(watcher, member):
        if members["__dict__"] is not MISSING:
            value = watcher.log.attribute(owner, name)
        if value is not MISSING or member is MISSING:
            return value
    return bind_member(watcher, member, owner, type(owner))


def read_field(watcher: Watcher, field: Any, owner: Any, cls: type | None = None) -> Any:
    """The `__get__` of an attribute that is implemented in C."""
    if owner is None:
        return field
    name = field.__name__
    if name == "__class__" and watcher.host.is_traced(owner):
        return torch.Tensor
    is_plain = type(field) is MemberDescriptorType or name in ("__dict__", "__weakref__")
    if not (is_plain or _is_transparent(field.__objclass__) or watcher.owns(owner)):
        raise _unknown_read(owner, name)
    log, calls = watcher.log, watcher.log.torch_calls
    if not issubclass(type(owner), torch.Tensor) or is_plain:
        value = (
            natively(log.state_of, owner) if _is_state(field) else natively(log.look, _field_of, owner, field)
        )
    else:
        value = natively(field.__get__, owner)
        if log.torch_calls == calls and log.follows(owner):  # The recorder logs those that it sees.
            log.work(field.__get__, (owner,), {}, value)
    return watcher.adopt(value) if name == "__dict__" and watcher.owns(owner) else value


def _field_of(owner: Any, field: Any) -> Any:
    return field.__get__(owner)


def _is_state(field: Any) -> bool:
    return bool(field.__name__ == "__dict__" and field.__objclass__ is not type)


def is_data_descriptor(watcher: Watcher, member: Any) -> bool:
    cls = type(member)
    if cls is GetSetDescriptorType or cls is property:
        return True
    members = watcher.classes[cls]
    return members["__get__"] is not MISSING and (
        members["__set__"] is not MISSING or members["__delete__"] is not MISSING
    )


def _find_on_class(watcher: Watcher, cls: type, name: str) -> Any:
    inherited = watcher.classes[type(cls)][name]
    if inherited is MISSING or not is_data_descriptor(watcher, inherited):
        member = watcher.classes[cls][name]
        if member is not MISSING:
            return bind_member(watcher, member, None, cls)
    return MISSING if inherited is MISSING else bind_member(watcher, inherited, cls, type(cls))


def _find_on_super(watcher: Watcher, proxy: Any, name: str) -> Any:
    owner, cls = proxy.__self__, proxy.__self_class__
    if cls is not None and name != "__class__":
        watcher.log.anchor(cls)
        for base in cls.__mro__[cls.__mro__.index(proxy.__thisclass__) + 1 :]:
            member = watcher.log.definition(base, name)
            if member is not MISSING:
                return bind_member(watcher, member, None if owner is cls else owner, cls)
    return find_on_instance(watcher, proxy, name)


def _is_transparent(cls: type) -> bool:
    """Whether reading the attributes of this built-in class only reads."""
    return cls in KNOWN or (cls.__module__ in _TRANSPARENT_MODULES and cls not in _FORWARDING)


def _unknown_read(owner: Any, name: str) -> HasEffect:
    reason = f"reads {name!r} of {with_article(owner)}, which may be different at each step"
    return HasEffect(reason, "read it before the loop")


def set_on_instance(watcher: Watcher, owner: Any, name: str, value: Any) -> None:
    """`object.__setattr__`."""
    members = watcher.classes[type(owner)]
    member = members[name]
    setter = watcher.classes[type(member)]["__set__"]
    if setter is not MISSING and type(member) not in (MemberDescriptorType, GetSetDescriptorType):
        apply(watcher, setter, (member, owner, value))
    elif name == "requires_grad" and watcher.host.is_traced(owner):  # The host judges it.
        natively(object.__setattr__, owner, name, value)
    elif name in ("__dict__", "__class__"):
        raise watcher.stores.refusal_to_set(owner, name)
    elif watcher.owns(owner) and (type(member) is not GetSetDescriptorType or _is_own_field(member)):
        watcher.log.fix(value)
        natively(object.__setattr__, owner, name, value)
    elif _is_plain_attribute(owner, member, members["__dict__"]):
        watcher.log.store(value)
        watcher.stores.write_attribute(owner, name, value)
        if members["__dict__"] is not MISSING:
            watcher.log.overwritten(_OBJECT_GETTER(owner, "__dict__"), name)
    else:
        raise watcher.stores.refusal_to_set(owner, name)


def _is_own_field(field: Any) -> bool:
    """An array's `real` and a tensor's `data` write to memory that another object may share."""
    return field.__objclass__.__module__ == "builtins" or issubclass(field.__objclass__, _torch.ContextBase)


def _is_plain_attribute(owner: Any, member: Any, state: Any) -> bool:
    if issubclass(type(owner), (ModuleType, type, threading.local)):
        return False  # Their attributes are read without asking `stores`, so no store can be deferred.
    if type(member) is MemberDescriptorType:
        return "__slots__" in vars(member.__objclass__)
    return type(member) is not GetSetDescriptorType and state is not MISSING


def delete_on_instance(watcher: Watcher, owner: Any, name: str) -> None:
    """`object.__delattr__`."""
    member = watcher.classes[type(owner)][name]
    deleter = watcher.classes[type(member)]["__delete__"]
    if deleter is not MISSING and type(member) is not MemberDescriptorType:
        apply(watcher, deleter, (member, owner))
    elif watcher.owns(owner):
        natively(object.__delattr__, owner, name)
    else:
        raise watcher.stores.refusal_to_set(owner, name, "deletes")
