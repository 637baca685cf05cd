"""Tells, from a function's text, whether anything can look at single items of a list that a loop fills.

A launch gives its outputs as one tensor, and the gradient at a slice of that is not the gradient at a step's
own tensor. So outputs that need a gradient may leave a kernel only if their list is used whole.
"""

from __future__ import annotations

import ast
import builtins
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CellType, ModuleType
from typing import Any

import torch

from anyorder._loops.deferred import Deferred
from anyorder._loops.places import contents_of
from anyorder._loops.usage import walk
from anyorder._loops.values import MOST_MEMBERS

_WHOLE = {
    *(torch.stack, torch.cat, torch.concat, torch.concatenate, sum),
    *(torch.hstack, torch.vstack, torch.dstack, torch.column_stack, torch.row_stack),
}
JOINING = {*[function.__name__ for function in _WHOLE]}
_TRUSTED = set(map(id, (*_WHOLE, list, tuple, reversed, len, zip, map)))
_KEEP_THE_ITEMS = {"list", "tuple", "reversed"}
# Of an item, on its way to being joined.
_PURE = {"unsqueeze", "squeeze", "view", "reshape", "flatten", "detach", "clone", "float", "to", "t", "cpu"}
_MOST_AT_AN_END = 8  # Each costs a step as written.
_ITEM = -1  # The depth of a step's item. Its list has depth 0, and a container of such lists has depth 1.


class _Seen(Exception):
    """Single items can reach other code."""


@dataclass
class Joins:
    """How a list is used. The steps that make the items at its ends must run as written."""

    front: int = 0
    back: int = 0
    is_flipped: bool = False
    is_at_once: bool = True  # Nothing that could change a tensor comes between the loop and the last use.
    is_batch_first: bool = False  # It is joined along axis 1, which the kernel may as well write it for.
    is_plain: bool = True  # All its uses are those that a deferred list serves.
    callees: list[list[str]] = field(default_factory=list)  # Dotted names, which must mean what they seem to.

    def has_its_callees(self, variables: dict[str, CellType], names: dict[str, Any]) -> bool:
        for first, *rest in self.callees:
            callee = (
                contents_of(variables[first])
                if first in variables
                else names.get(first, vars(builtins).get(first))
            )
            for name in rest:
                callee = vars(callee).get(name) if type(callee) is ModuleType else None
            if id(callee) not in _TRUSTED:
                return False
        return True


def depth_of(value: Any) -> int | None:
    """0 for a list that may take a loop's outputs, and 1 for a container of such lists."""
    cls = type(value)
    if cls in (dict, OrderedDict, defaultdict) or (cls in (list, tuple) and value and type(value[0]) is list):
        return 1 if len(value) <= MOST_MEMBERS else None
    return 0 if cls in (list, tuple, Deferred) else None


def _references(cell: CellType) -> list[int]:
    own, value = sys.getrefcount(cell.cell_contents), cell.cell_contents
    members = () if not depth_of(value) else value.values() if isinstance(value, dict) else value
    return [own, *[sys.getrefcount(each) for each in members if type(each) is list]]


_WHEN_UNSHARED = _references(CellType([[]]))


def is_unshared(cell: CellType) -> bool:
    """Whether only the variable refers to its value, and only that to the lists in it."""
    own, *members = _references(cell)
    return own == _WHEN_UNSHARED[0] and all(count == _WHEN_UNSHARED[1] for count in members)


def joins_of(
    function: Any, loop: ast.For | ast.While, name: str, depth: int, private: set[str]
) -> Joins | None:
    """None if the items can be looked at. `depth` is 1 if the variable holds a container of such lists."""
    follower = _Follower(function, loop, private)
    try:
        follower.variable(name, loop, depth)
    except _Seen:
        return None
    joins = follower.joins
    joins.is_plain &= depth == 0
    if joins.is_flipped:
        joins.front = joins.back = max(joins.front, joins.back)
    return joins if max(joins.front, joins.back) <= _MOST_AT_AN_END else None


class _Follower:
    def __init__(self, function: Any, loop: ast.For | ast.While, private: set[str]) -> None:
        self._parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
        self._function, self._loop, self._private = function, loop, private
        self._within = set(walk(loop.body))
        self._followed: set[Any] = set()
        self.joins = Joins()

    def variable(self, name: str, start: ast.stmt, depth: int) -> None:
        """Follows each use that the value which it has at `start` can reach."""
        if name not in self._private:
            raise _Seen
        if (name, start, depth) in self._followed:
            return
        self._followed.add((name, start, depth))
        is_quiet = True
        for statement in self._reached(name, start):
            uses = [node for node in ast.walk(statement) if getattr(node, "id", None) == name]
            self.joins.is_at_once &= is_quiet or not uses
            is_quiet &= statement is start or not any(map(_may_change, ast.walk(statement)))
            for node in uses:
                if isinstance(node.ctx, ast.Load):  # type: ignore[attr-defined]
                    self.use(node, depth)
                elif isinstance(parent := self._parents[node], ast.AugAssign):
                    self._expect(depth == 0 and isinstance(parent.op, ast.Add))

    def _reached(self, name: str, start: ast.stmt) -> Iterator[ast.AST]:
        """The code that can run after `start`, until the variable is sure to have been set anew."""
        if start is self._loop:
            yield start
        node: Any = start
        while node is not self._function:
            parent: Any = self._parents[node]
            block = next((b for _, b in ast.iter_fields(parent) if isinstance(b, list) and node in b), [node])
            is_set = yield from _until_set(block[block.index(node) + 1 :], name)
            if is_set and not any(isinstance(each, (ast.Try, ast.With)) for each in self._above(node)):
                return
            if isinstance(parent, (ast.For, ast.While)):
                yield from [parent.test] if isinstance(parent, ast.While) else []
                yield from _until_set(parent.body, name)
                yield from parent.orelse
            elif hasattr(parent, "finalbody"):
                yield from (*parent.handlers, *parent.orelse, *parent.finalbody)
            node = parent

    def _above(self, node: ast.AST) -> Iterator[ast.AST]:
        """A `with` counts only if it is one that may swallow an exception."""
        while node is not self._function:
            node = self._parents[node]
            if not isinstance(node, ast.With) or "suppress" in ast.dump(node.items[0]):
                yield node

    def _expect(self, condition: Any) -> None:
        if not condition:
            raise _Seen

    def use(self, node: Any, depth: int) -> None:
        parent = self._parents[node]
        outer = self._parents.get(parent)
        is_called = isinstance(outer, ast.Call) and outer.func is parent
        match parent:
            case ast.If(test) | ast.While(test) | ast.IfExp(test) | ast.Assert(test) if test is node:
                self._expect(depth > _ITEM)
            case ast.UnaryOp(ast.Not()) | ast.Compare(_, [ast.Is() | ast.IsNot() | ast.In() | ast.NotIn()]):
                self._expect(depth > 0 or (depth == 0 and not _has(parent, ast.In, ast.NotIn)))
            case ast.BoolOp() | ast.IfExp():
                self.use(parent, depth)
            case ast.Expr():
                pass
            case ast.Subscript(whole) if whole is node:
                self._subscript(parent, depth)
            case ast.Attribute(_, name) if is_called:
                self._method(outer, name, depth)
            case ast.Attribute(_, name) if depth == _ITEM:
                self.use(parent, depth)
            case ast.Call(callee, [first, *_]) if first is node:
                self._argument(parent, callee, depth)
            case ast.Call(ast.Name("map") as callee, [joining, second]) if second is node and depth == 1:
                self.joins.callees += [_dotted(callee), _dotted(joining)]
                self._expect(self.joins.callees[-1][-1] in JOINING)
            case ast.Starred() if isinstance(outer, ast.Call) and outer.args == [parent] and depth == 0:
                self._expect(_dotted(outer.func) == ["zip"])
                self._through(outer.func, outer, 1)
            case ast.Starred() if isinstance(outer, (ast.List, ast.Tuple)) and depth == 0:
                self.joins.is_plain = False
                self.use(outer, depth)
            case ast.BinOp(_, ast.Add()) if depth == 0:
                self.use(parent, depth)
            case ast.comprehension(target, iterable, []) if iterable is node and depth > _ITEM:
                self._each(outer, target, depth - 1)
            case ast.ListComp() | ast.GeneratorExp() if depth == _ITEM and len(parent.generators) == 1:
                self.use(parent, 0)
            case ast.Assign([ast.Name(name)]) if depth > _ITEM:
                self.variable(name, parent, depth)
            case ast.Assign([ast.Tuple(names)]) if depth == 1 and all(type(x) is ast.Name for x in names):
                for each in names:
                    self.variable(each.id, parent, 0)  # type: ignore[attr-defined]
            case _:
                raise _Seen

    def _through(self, callee: ast.expr, call: ast.AST, depth: int) -> None:
        self.joins.callees.append(_dotted(callee))
        self.joins.is_plain = False
        self.use(call, depth)

    def _argument(self, call: ast.Call, callee: ast.expr, depth: int) -> None:
        name = _dotted(callee)[-1]
        if name in _KEEP_THE_ITEMS and depth > _ITEM:
            self.joins.is_flipped |= name == "reversed"
            self._through(callee, call, depth)
        else:
            self._expect((name in JOINING and depth == 0) or (name == "len" and depth > _ITEM))
            axes = [*call.args[1:], *[keyword.value for keyword in call.keywords]]
            self.joins.is_batch_first |= [getattr(axis, "value", None) for axis in axes] == [1]
            self.joins.callees.append(_dotted(callee))

    def _method(self, call: Any, name: str, depth: int) -> None:
        if depth == _ITEM:
            self._expect(name in _PURE)
            self.use(call, depth)
        elif depth == 0:
            self._expect(name in ("append", "extend", "insert", "reverse", "clear"))
            self.joins.is_flipped |= name == "reverse"
        elif name in ("setdefault", "get", "pop", "values"):
            self.use(call, depth if name == "values" else depth - 1)
        elif name == "items":
            match self._parents[call]:
                case ast.comprehension(ast.Tuple([_, value]), _, []) as generator:
                    self._each(self._parents[generator], value, depth - 1)
                case _:
                    raise _Seen
        else:
            self._expect(name == "keys")

    def _each(self, comprehension: Any, target: ast.expr, depth: int) -> None:
        self._expect(depth == _ITEM or isinstance(target, ast.Name))
        self.joins.is_plain = False
        names = {node.id for node in ast.walk(target) if isinstance(node, ast.Name)}
        for node in ast.walk(comprehension):
            if isinstance(node, ast.Name) and node.id in names and isinstance(node.ctx, ast.Load):
                self.use(node, depth)

    def _subscript(self, node: ast.Subscript, depth: int) -> None:
        index, joins = node.slice, self.joins
        if not isinstance(node.ctx, ast.Load):
            self._expect(
                isinstance(node.ctx, ast.Store) and (depth > 0 or node in self._within or _is_end(node))
            )
            if depth == 0 and node not in self._within:
                self._note_item(_constant(index))
        elif depth:
            self.use(node, depth if depth == _ITEM or isinstance(index, ast.Slice) else depth - 1)
        elif node in self._within:  # The step is watched, so what it does with its last items is known.
            joins.is_plain &= not isinstance(index, ast.Slice)
        elif isinstance(index, ast.Slice):
            start, stop, step = map(_constant, (index.lower, index.upper, index.step))
            self._expect(step in (None, 1, -1) and (step != -1 or start is stop is None))
            joins.is_flipped |= step == -1
            if (start or 0) < 0 or (stop or 0) > 0:  # Only a few items at one end.
                self._note_item(start if (start or 0) < 0 else stop - 1)
                joins.is_plain = False
                return
            # A step whose output is dropped has no derivative, which it can lack only by itself.
            joins.front, joins.back = joins.front + (start or 0), joins.back - (stop or 0)
            self.use(node, depth)
        else:
            self._note_item(_constant(index))

    def _note_item(self, index: int) -> None:
        if index < 0:
            self.joins.back = max(self.joins.back, -index)
        else:
            self.joins.front = max(self.joins.front, index + 1)


def _until_set(statements: Sequence[ast.stmt], name: str) -> Any:
    """Yields them up to one that sets the variable, and returns whether every path gets that far."""
    may_leave = False
    for statement in statements:
        yield statement
        targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
        is_set = isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement.value is not None
        bound = [
            getattr(each, "id", None) for target in targets for each in getattr(target, "elts", [target])
        ]
        if is_set and name in bound and not may_leave:
            return True
        is_loop = isinstance(statement, (ast.For, ast.While))
        may_leave |= _has(ast.Module(statement.orelse, []) if is_loop else statement, ast.Break, ast.Continue)  # type: ignore[attr-defined]
    return False


def _has(node: ast.AST, *kinds: type) -> bool:
    return any(isinstance(each, kinds) for each in ast.walk(node))


def _is_end(node: ast.Subscript) -> bool:
    return isinstance(node.slice, (ast.Constant, ast.UnaryOp))


def _constant(node: ast.expr | None) -> Any:
    match node:
        case None:
            return None
        case ast.Constant(int() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() as value)):
            return -value
    raise _Seen


def _dotted(node: ast.expr) -> list[str]:
    match node:
        case ast.Name(name):
            return [name]
        case ast.Attribute(owner, name):
            return [*_dotted(owner), name]
    raise _Seen


def _may_change(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(_, name) | ast.Name(name)):
            return name not in JOINING and name not in _PURE and name not in ("transpose", "permute", "len")
        case ast.Subscript(_, _, ast.Store()):
            return True
    return isinstance(node, (ast.AugAssign, ast.Call, ast.Yield, ast.YieldFrom))
