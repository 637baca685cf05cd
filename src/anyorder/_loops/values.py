"""Python values as templates: tuples, lists, dicts and records taken apart, with anything else as a leaf."""

import dataclasses
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from anyorder._tracing.purity.inert import ATOMS

# A longer container is not taken apart, since each of its tensors would be an operand.
MOST_MEMBERS = 256


@dataclasses.dataclass(eq=False, slots=True)
class Branch:
    """One container. Where it stands twice in a template, it is built once."""

    cls: type
    keys: Any  # A range for a sequence.
    members: list[Any]


def is_plain_tuple(value: Any) -> bool:
    """One that holds nothing but its members."""
    cls = type(value)
    if cls is tuple or not issubclass(cls, tuple):
        return cls is tuple
    is_named = hasattr(cls, "_fields") or cls.__module__ == "torch.return_types"
    return is_named and not getattr(value, "__dict__", None)


def keys_of(value: Any) -> Any:
    """None for a leaf."""
    cls = type(value)
    if cls is list or cls is deque or is_plain_tuple(value):
        return range(len(value)) if len(value) <= MOST_MEMBERS else None
    if cls not in (dict, OrderedDict, defaultdict):
        is_record = cls is SimpleNamespace or (
            dataclasses.is_dataclass(cls) and cls.__new__ is object.__new__
        )
        if not is_record or not hasattr(value, "__dict__") or hasattr(value, "_modules"):
            return None
        value = vars(value)
    return tuple(value) if len(value) <= MOST_MEMBERS and ATOMS.issuperset(map(type, value)) else None


def member_at(value: Any, key: Any) -> Any:
    return value[key] if isinstance(value, (tuple, list, deque, dict)) else vars(value)[key]


def container(cls: Any, keys: Any, members: Sequence[Any]) -> Any:
    if issubclass(cls, (tuple, list, deque)):
        return tuple.__new__(cls, members) if hasattr(cls, "_fields") else cls(members)
    if issubclass(cls, dict):
        return (dict if cls is defaultdict else cls)(zip(keys, members, strict=True))
    record = cls.__new__(cls)
    vars(record).update(zip(keys, members, strict=True))
    return record


def leaves_of(template: Any) -> Iterator[Any]:
    if type(template) is not Branch:
        yield template
        return
    for member in template.members:
        yield from leaves_of(member)


def folded(
    template: Any, leaf: Callable[[Any], Any], branch: Callable[..., Any], done: dict[int, Any]
) -> Any:
    """`branch` gets a class, its keys and its members. `done` keeps what it gave."""
    if type(template) is not Branch:
        return leaf(template)
    if id(template) not in done:
        members = [folded(member, leaf, branch, done) for member in template.members]
        done[id(template)] = branch(template.cls, template.keys, members)
    return done[id(template)]
