"""Tells, from a function's text, whether anything can look at single items of a list that a loop fills.

A launch gives its outputs as one tensor, and the gradient at a slice of that is not the gradient at a step's
own tensor. So outputs that need a gradient may leave a kernel only if their list is used whole.
"""

from __future__ import annotations

import ast
import copy
import inspect
import sys
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch

from anyorder._loops.callees import is_einops, is_operator, named, only_computes
from anyorder._loops.deferred import Deferred
from anyorder._loops.source import source_of
from anyorder._loops.usage import enclosing_loops, mentioned, private_variables, variables_of, walk
from anyorder._loops.values import MOST_MEMBERS

_WHOLE = {
    *(torch.stack, torch.cat, torch.concat, torch.concatenate, sum),
    *(torch.hstack, torch.vstack, torch.dstack, torch.column_stack, torch.row_stack),
}
JOINING = {*[function.__name__ for function in _WHOLE]}
_JOINERS = set(map(id, _WHOLE))
_TRUSTED = set(map(id, (*_WHOLE, list, tuple, reversed, len, zip, map)))
_KEEP_THE_ITEMS = {"list", "tuple", "reversed"}
# Of an item, on its way to being joined.
_PURE = {"unsqueeze", "squeeze", "view", "reshape", "flatten", "detach", "clone", "float", "to", "t", "cpu"}
_PURE |= {"contiguous", "double", "expand", "expand_as", "repeat", "type_as", "view_as"}
_OF_ITS_HISTORY = {"requires_grad", "grad", "grad_fn", "is_leaf", "retains_grad", "output_nr"}
_MOST_HELPERS = 3  # That pass a list on to each other.
_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_HELPERS: weakref.WeakKeyDictionary[CodeType, dict[int, Joins | None]] = weakref.WeakKeyDictionary()
_BRANCHING = (ast.If, ast.IfExp, ast.BoolOp, ast.For, ast.While, ast.Match, ast.ExceptHandler)
_MOST_AT_AN_END = 8  # Each costs a step as written.
_ITEM = -1  # The depth of a step's item. Its list has depth 0, and a container of such lists has depth 1.


class _Seen(Exception):
    """Single items can reach other code."""


@dataclass
class Joins:
    """How a list is used. The steps that make the items at its ends must run as written."""

    front: int = 0
    back: int = 0
    # The lines at which a branch of the loop selects items. They count only if that branch was watched.
    watched_lines: set[int] = field(default_factory=set)
    own_tests: int = 0  # A `while` has one branch that only ends it.
    is_flipped: bool = False
    is_at_once: bool = True  # Nothing that could change a tensor comes between the loop and the last use.
    is_batch_first: bool = False  # It is joined along axis 1, which the kernel may as well write it for.
    is_plain: bool = True  # All its uses are those that a deferred list serves.
    callees: list[list[str]] = field(default_factory=list)  # Dotted names, which must mean what they seem to.

    helpers: list[list[str]] = field(default_factory=list)  # These get the list, and must use it only whole.
    maps: list[tuple[list[str], int]] = field(default_factory=list)  # These get an item, among so many.

    def has_its_callees(self, variables: dict[str, Any], names: dict[str, Any], depth: int = 0) -> bool:
        """`variables` has every local variable, with None where its value is not known."""
        return (
            all(id(named(path, variables, names)) in _TRUSTED for path in self.callees)
            and all(_takes_it_whole(named(path, variables, names), depth) for path in self.helpers)
            and all(only_computes(named(path, variables, names), count) for path, count in self.maps)
        )


def _takes_it_whole(callee: Any, depth: int) -> bool:
    """Of the first argument."""
    if id(callee) in _JOINERS or is_einops(callee):
        return True
    function = callee.__func__ if type(callee) is MethodType else callee
    if type(function) is not FunctionType or depth >= _MOST_HELPERS:
        return False
    code = function.__code__
    if code not in _HELPERS:
        _HELPERS[code] = {}
    known, position = _HELPERS[code], int(function is not callee)
    if position not in known:
        known[position] = _joins_of_argument(function, position)
    joins, variables = known[position], dict.fromkeys(variables_of(code))
    variables |= {code.co_varnames[0]: callee.__self__} if joins and position else {}
    return joins is not None and joins.has_its_callees(variables, function.__globals__, depth + 1)


def _joins_of_argument(function: FunctionType, position: int) -> Joins | None:
    code, source = function.__code__, source_of(function)
    if source is None or position >= code.co_argcount or code.co_flags & _RUNS_LATER:
        return None
    definition = source.path[-1]
    if not isinstance(definition, ast.FunctionDef):
        return None
    start = ast.copy_location(ast.While(ast.Constant(False), [], []), definition)
    begun = copy.copy(definition)
    begun.body = [start, *definition.body]
    joins = joins_of(begun, start, code.co_varnames[position], 0, private_variables(definition, code))
    return joins if joins and joins.is_at_once and not (joins.front or joins.back) else None


def callees_given_outputs(function: ast.AST, filled: Collection[str]) -> list[ast.expr]:
    """Those that may get one of these lists, or its items. Their values are needed when the loop begins."""

    def calls_in(node: ast.AST) -> list[ast.Call]:
        return [each for each in ast.walk(node) if isinstance(each, ast.Call) and each.args]

    found = [call for call in calls_in(function) if getattr(call.args[0], "id", None) in filled]
    for node in ast.walk(function):
        if isinstance(node, (ast.ListComp, ast.GeneratorExp)):
            found += calls_in(node.elt) if set(mentioned(node.generators)) & set(filled) else []
    return [call.func for call in found if getattr(call.func, "attr", None) not in ("append", "extend")]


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
    function: Any, loop: ast.For | ast.While, name: str, depth: int, private: set[str], is_dict: bool = False
) -> Joins | None:
    """None if the items can be looked at. `depth` is 1 if the variable holds a container of such lists."""
    follower = _Follower(function, loop, private)
    try:
        follower.variable(name, loop, depth, is_dict)
    except _Seen:
        return None
    joins = follower.joins
    joins.is_plain &= depth == 0
    joins.own_tests, (front, back) = isinstance(loop, ast.While), follower.dropped
    if joins.is_flipped:
        joins.front = joins.back = max(joins.front, joins.back) + front + back
    else:
        joins.front, joins.back = joins.front + front, joins.back + back
    return joins if max(joins.front, joins.back) <= _MOST_AT_AN_END else None


class _Follower:
    def __init__(self, function: Any, loop: ast.For | ast.While, private: set[str]) -> None:
        self._parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
        self._function, self._loop, self._private = function, loop, private
        self._within = set(walk(loop.body))
        self._followed: set[Any] = set()
        self.joins = Joins()
        self.dropped = 0, 0  # By slices, from the front and the back.

    def variable(self, name: str, start: ast.stmt, depth: int, is_dict: bool = False) -> None:
        """Follows each use that the value which it has at `start` can reach."""
        if name not in self._private:
            raise _Seen
        if (name, start, depth) in self._followed:
            # A statement that reaches itself may drop ever more items.
            self._expect(isinstance(start, (ast.For, ast.While)) or not _has(start, ast.Slice))
            return
        self._followed.add((name, start, depth))
        is_quiet = True
        for statement in self._reached(name, start):
            uses = [node for node in ast.walk(statement) if getattr(node, "id", None) == name]
            self.joins.is_at_once &= is_quiet or not uses
            is_quiet &= statement is start or not any(map(_may_change, ast.walk(statement)))
            for node in uses:
                if is_dict and getattr(self._parents[node], "iter", None) is node:  # That gives its keys.
                    continue
                if isinstance(node.ctx, ast.Load):  # type: ignore[attr-defined]
                    self.use(node, depth)
                elif isinstance(parent := self._parents[node], ast.AugAssign):
                    self._expect(depth == 0 and isinstance(parent.op, ast.Add))

    def _reached(self, name: str, start: ast.stmt) -> Iterator[ast.AST]:
        """The code that can run after `start`, until the variable is sure to have been set anew."""
        if start is self._loop:
            yield start
        elif isinstance(start, ast.For):
            yield from (*start.body, *start.orelse)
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
            case ast.Attribute(_, name) if depth == _ITEM and name not in _OF_ITS_HISTORY:
                self.use(parent, depth)
            case ast.BinOp() | ast.UnaryOp() if depth == _ITEM:
                self.use(parent, depth)
            case ast.List() | ast.Tuple() if depth == _ITEM and _called_on(outer, parent) in JOINING:
                self._mapped(outer)
            case ast.Call(_, [first, *_]) if first is node and depth == _ITEM:
                self._mapped(parent)
            case ast.Call(callee, [first, *_]) if first is node:
                self._argument(parent, callee, depth)
            case ast.Call(ast.Name("map") as callee, [ast.Lambda(given) as function, second]) if (
                second is node and depth == 1 and given.args and not given.posonlyargs
            ):
                self.joins.callees.append(_dotted(callee))
                self._each(function, ast.Name(given.args[0].arg), 0)
            case ast.Call(ast.Name("map") as callee, [joining, second]) if second is node and depth == 1:
                self.joins.callees += [_dotted(callee), _dotted(joining)]
                self._expect(self.joins.callees[-1][-1] in JOINING)
            case ast.keyword("tensors") if depth == 0 and isinstance(outer, ast.Call):
                self._expect(_dotted(outer.func)[-1] in JOINING)
                self.joins.callees.append(_dotted(outer.func))
                self.joins.is_plain = False
            case ast.List() | ast.Tuple() if depth == 0:
                self.joins.is_plain = False
                self.use(parent, 1)
            case ast.For(target, iterable) if iterable is node and depth == 1:
                self._each_in_turn(parent, target)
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
        elif name == "len":
            self.joins.callees.append(_dotted(callee))
        else:
            self._expect(depth == 0)
            self.joins.is_plain &= name in JOINING
            axes = [*call.args[1:], *[keyword.value for keyword in call.keywords]]
            self.joins.is_batch_first |= [getattr(axis, "value", None) for axis in axes] == [1]
            self.joins.helpers.append(self._steady(callee))

    def _mapped(self, call: Any) -> None:
        self._expect(_changes_no_argument(call))
        self.joins.maps.append((self._steady(call.func), len(call.args)))
        self.use(call, _ITEM)

    def _steady(self, callee: ast.expr) -> list[str]:
        """The function must not bind any part of its dotted name once the loop has begun."""
        path, loops = _dotted(callee), enclosing_loops(self._function, self._loop)
        first = min(each.lineno for each in (self._loop, *loops))  # type: ignore[attr-defined]
        for node in walk(self._function.body):
            self._expect(not isinstance(node, ast.arg) or node.arg != path[0])
            is_bound = isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)) and node.lineno >= first
            self._expect(
                not is_bound
                or (getattr(node, "id", None) != path[0] and getattr(node, "attr", None) not in path[1:])
            )
        return path

    def _method(self, call: Any, name: str, depth: int) -> None:
        if depth == _ITEM:
            self._expect((name in _PURE or is_operator(name)) and _changes_no_argument(call))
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
                case ast.For(ast.Tuple([_, value])) as loop:
                    self._each_in_turn(loop, value)
                case _:
                    raise _Seen
        else:
            self._expect(name == "keys")

    def _each_in_turn(self, loop: ast.For, target: Any) -> None:
        """A later loop over the lists in a container."""
        self._expect(isinstance(target, ast.Name) and loop is not self._loop)
        self.joins.is_at_once = False
        self.variable(target.id, loop, 0)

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
            elif depth == 0:
                self._note_within(node)
        elif depth:
            self.use(node, depth if depth == _ITEM or isinstance(index, ast.Slice) else depth - 1)
        elif node in self._within:  # The step is watched, so what it does with its last items is known.
            joins.is_plain &= not isinstance(index, ast.Slice)
            self._note_within(node)
        elif isinstance(index, ast.Slice):
            start, stop, step = map(_constant, (index.lower, index.upper, index.step))
            self._expect(step in (None, 1, -1) and (step != -1 or start is stop is None))
            joins.is_flipped |= step == -1
            if (start or 0) < 0 or (stop or 0) > 0:  # Only a few items at one end.
                self._note_item(start if (start or 0) < 0 else stop - 1)
                joins.is_plain = False
                return
            # A step whose output is dropped has no derivative, which it can lack only by itself.
            self.dropped = self.dropped[0] + (start or 0), self.dropped[1] - (stop or 0)
            self.use(node, depth)
        else:
            self._note_item(_constant(index))

    def _note_within(self, node: ast.Subscript) -> None:
        """A branch that is seldom taken runs as written, and nobody watches what it does with an item."""
        if self._is_set_before(node):
            return
        inner: Any = node
        while (outer := self._parents[inner]) is not self._loop:
            if isinstance(outer, _BRANCHING) and inner is not getattr(outer, "test", None):
                if _is_end(node) and abs(_constant(node.slice)) < _MOST_AT_AN_END:
                    self._note_item(_constant(node.slice))
                else:
                    self.joins.watched_lines.add(node.lineno)
                return
            inner = outer

    def _is_set_before(self, node: ast.Subscript) -> bool:
        """Whether the step has put its own tensor there, as in `ys[t] = y` and then `if ...: ys[t]`."""
        names = {getattr(each, "id", None) for each in (node.value, node.slice)}
        for each in self._within:
            is_bound = isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load)
            owner = each.value if isinstance(each, ast.Attribute) else None
            if None in names or (is_bound and each.id in names) or getattr(owner, "id", 0) in names:
                return False
        inner: Any = node
        while inner is not self._loop:
            outer = self._parents[inner]
            block = next(
                (b for _, b in ast.iter_fields(outer) if isinstance(b, list) and inner in b), [inner]
            )
            targets = [
                x
                for each in block[: block.index(inner)]
                if isinstance(each, ast.Assign)
                for x in each.targets
            ]
            if any(
                ast.unparse(x) == ast.unparse(node) for each in targets for x in getattr(each, "elts", [each])
            ):
                return True
            inner = outer
        return False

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
        if ((is_set and name in bound) or _replaces_members(statement, name)) and not may_leave:
            return True
        is_loop = isinstance(statement, (ast.For, ast.While))
        may_leave |= _has(ast.Module(statement.orelse, []) if is_loop else statement, ast.Break, ast.Continue)  # type: ignore[attr-defined]
    return False


def _called_on(call: ast.AST | None, first: ast.AST) -> str | None:
    return _dotted(call.func)[-1] if isinstance(call, ast.Call) and call.args[:1] == [first] else None


def _changes_no_argument(call: ast.Call) -> bool:
    is_spelled_out = not any(isinstance(each, ast.Starred) for each in call.args)
    return is_spelled_out and not {each.arg for each in call.keywords} & {None, "out", "inplace"}


def _replaces_members(statement: ast.stmt, name: str) -> bool:
    """As in `for key in outputs: outputs[key] = torch.stack(outputs[key])`."""
    match statement:
        case ast.For(target, iterable, [ast.Assign([ast.Subscript(ast.Name(owner), ast.Name(key))])]):
            head = ast.unparse(getattr(target, "elts", [target])[0]), ast.unparse(iterable)
            return owner == name and head in [(key, name + view) for view in ("", ".keys()", ".items()")]
    return False


def _has(node: ast.AST, *kinds: type) -> bool:
    return any(isinstance(each, kinds) for each in ast.walk(node))


def _is_end(node: ast.Subscript) -> bool:
    return isinstance(getattr(node.slice, "operand", node.slice), ast.Constant)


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
