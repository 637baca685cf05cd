"""The `match` statement."""

from typing import Any

from anyorder._tracing.purity.attributes import get_attribute
from anyorder._tracing.purity.calls import apply
from anyorder._tracing.purity.decoding import VERSION, always, by_number, opcode
from anyorder._tracing.purity.errors import throw
from anyorder._tracing.purity.frames import Frame
from anyorder._tracing.purity.operators import length

# CPython's flags on a class.
_SEQUENCE, _MAPPING, _MATCHES_ITSELF = 1 << 5, 1 << 6, 1 << 22
_ABSENT = object()


@opcode("MATCH_SEQUENCE", always(_SEQUENCE))
@opcode("MATCH_MAPPING", always(_MAPPING))
def match_kind(frame: Frame, flag: int) -> None:
    frame.stack.append(bool(type(frame.stack[-1]).__flags__ & flag))


@opcode("GET_LEN")
def push_length(frame: Frame, _: None) -> None:
    frame.stack.append(length(frame.watcher, frame.stack[-1]))


def _push_match(frame: Frame, parts: Any) -> None:
    """Takes parts until one is absent."""
    found: tuple[Any, ...] | None = ()
    for part in parts:
        found = None if part is _ABSENT else (*(found or ()), part)
        if found is None:
            break
    frame.stack.append(found)
    if VERSION < (3, 11):
        frame.stack.append(found is not None)


@opcode("MATCH_KEYS")
def match_keys(frame: Frame, _: None) -> None:
    watcher, (subject, keys) = frame.watcher, frame.stack[-2:]
    get = get_attribute(watcher, subject, "get")
    _push_match(frame, (apply(watcher, get, (key, _ABSENT)) for key in keys))


@opcode("COPY_DICT_WITHOUT_KEYS")
def match_other_keys(frame: Frame, _: None) -> None:
    rest = apply(frame.watcher, dict, (frame.stack[-2],))
    for key in frame.stack[-1]:
        apply(frame.watcher, dict.pop, (rest, key))
    frame.stack[-1] = rest


@opcode("MATCH_CLASS", by_number)
def match_class(frame: Frame, positional: int) -> None:
    watcher, (subject, cls, keywords) = frame.watcher, frame.pop(3)
    if not apply(watcher, isinstance, (subject, cls)):
        return _push_match(frame, [_ABSENT])
    names = get_attribute(watcher, cls, "__match_args__", (None,) if cls.__flags__ & _MATCHES_ITSELF else ())
    watcher.log.examine([names])
    if positional > len(names):
        throw(TypeError(f"{cls.__name__}() accepts {len(names)} positional sub-patterns"))
    names = names[:positional] + keywords
    parts = (subject if name is None else get_attribute(watcher, subject, name, _ABSENT) for name in names)
    return _push_match(frame, parts)
