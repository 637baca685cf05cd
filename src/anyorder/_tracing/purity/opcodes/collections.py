"""Displays, comprehensions and unpacking."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from anyorder._tracing.purity.decoding import opcode
from anyorder._tracing.purity.errors import natively, throw
from anyorder._tracing.purity.frames import Frame
from anyorder._tracing.purity.inert import COMPARING, require_inert
from anyorder._tracing.purity.iteration import items_of, iterate, keys_of
from anyorder._tracing.purity.operators import pairs_of


@opcode("BUILD_TUPLE")
def build_tuple(frame: Frame, count: int) -> None:
    frame.stack.append(tuple(frame.pop(count)))


@opcode("BUILD_LIST")
def build_list(frame: Frame, count: int) -> None:
    frame.stack.append(frame.watcher.adopt(frame.pop(count)))


@opcode("BUILD_SET")
def build_set(frame: Frame, count: int) -> None:
    frame.stack.append(frame.watcher.adopt(natively(set, keys_of(frame.watcher, frame.pop(count)))))


def _filled(frame: Frame, mapping: dict[Any, Any], pairs: Iterable[Any]) -> dict[Any, Any]:
    for key, value in pairs:
        require_inert(frame.watcher, hash, (key,), COMPARING)
        natively(mapping.__setitem__, key, value)
    return frame.watcher.adopt(mapping)


@opcode("BUILD_MAP")
def build_dict(frame: Frame, count: int) -> None:
    flat = frame.pop(2 * count)
    frame.stack.append(_filled(frame, {}, zip(flat[::2], flat[1::2], strict=True)))


@opcode("BUILD_CONST_KEY_MAP")
def build_dict_from_keys(frame: Frame, count: int) -> None:
    *values, keys = frame.pop(count + 1)
    frame.stack.append(_filled(frame, {}, zip(keys, values, strict=True)))


@opcode("LIST_APPEND")
def append(frame: Frame, depth: int) -> None:
    item = frame.stack.pop()
    frame.stack[-depth].append(item)


@opcode("LIST_EXTEND")
def extend(frame: Frame, depth: int) -> None:
    items = items_of(frame.watcher, frame.stack.pop())
    frame.stack[-depth].extend(items)


@opcode("SET_ADD")
def add(frame: Frame, depth: int) -> None:
    frame.stack[-1] = (frame.stack[-1],)
    update_set(frame, depth)


@opcode("SET_UPDATE")
def update_set(frame: Frame, depth: int) -> None:
    source = frame.stack.pop()
    keys = keys_of(frame.watcher, source)
    # The order of a set depends on what it was filled from.
    natively(frame.stack[-depth].update, source if type(source) in (set, frozenset, dict) else keys)


@opcode("MAP_ADD")
def add_pair(frame: Frame, depth: int) -> None:
    pair = frame.pop(2)
    _filled(frame, frame.stack[-depth], [pair])


@opcode("DICT_UPDATE")
def update_dict(frame: Frame, depth: int) -> None:
    pairs = pairs_of(frame.watcher, frame.stack.pop())
    _filled(frame, frame.stack[-depth], pairs)


@opcode("DICT_MERGE")
def merge_keywords(frame: Frame, depth: int) -> None:
    for name, value in pairs_of(frame.watcher, frame.stack.pop()):
        if type(name) is not str or name in frame.stack[-depth]:
            throw(TypeError("keywords must be strings, each given once"))
        frame.stack[-depth][name] = value


@opcode("UNPACK_SEQUENCE")
def unpack(frame: Frame, count: int) -> None:
    items = frame.stack.pop()
    if type(items) is not tuple:
        items = natively(tuple, islice(iterate(frame.watcher, items), count + 1))
    frame.watcher.log.open(items)
    if len(items) != count:
        throw(ValueError(f"{'too many' if len(items) > count else 'not enough'} values to unpack"))
    frame.stack += items[::-1]


@opcode("UNPACK_EX")
def unpack_with_star(frame: Frame, counts: int) -> None:
    items = items_of(frame.watcher, frame.stack.pop())
    start, stop = counts & 255, len(items) - (counts >> 8)
    if stop < start:
        throw(ValueError("not enough values to unpack"))
    items[start:stop] = [frame.watcher.adopt(items[start:stop])]
    frame.stack += items[::-1]
