"""What a function's text tells of how it uses its variables."""

import ast
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_SEE_EVERY_VARIABLE = {"locals", "vars", "dir", "eval", "exec", "breakpoint", "f_locals"}


def walk(nodes: Iterable[ast.AST]) -> Iterator[Any]:
    for node in nodes:
        yield from ast.walk(node)


def _names(nodes: Iterable[ast.AST], *contexts: type) -> set[str]:
    return {node.id for node in walk(nodes) if isinstance(node, ast.Name) and isinstance(node.ctx, contexts)}


def mentioned(nodes: Iterable[ast.AST]) -> list[str]:
    """Every identifier that may be a variable."""
    found: set[Any] = set()
    for node in walk(nodes):
        if isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        else:
            found.update(getattr(node, field, None) for field in ("id", "name", "rest"))
    return sorted(name for name in found if isinstance(name, str) and name != "__debug__")


class Usage(NamedTuple):
    """Of one loop. No result depends on these: they say what to try first, and when to warn."""

    appended: frozenset[str]  # `name.append(...)`
    augmented: frozenset[str]  # `name += ...`
    joined: frozenset[str]  # `name = name + ...`
    assigned: frozenset[str]
    carried: frozenset[str]  # A step may read what the one before left in these.
    filled: frozenset[str]  # These may be, or hold, a list that the loop adds to.
    outer: frozenset[str]  # An enclosing loop assigns these.
    selects_steps: bool  # `x[:, t]`
    picks_layers: bool  # `layers[i](x)`, `getattr(self, f"layer{i}")`
    trains: bool  # `loss.backward()`


def usage_of(loop: ast.For | ast.While, function: ast.AST) -> Usage:
    appended, augmented, joined, counters = set(), set(), set(), counters_of(loop)
    filled: set[str] = set()
    for node in walk(loop.body):
        match node:
            case ast.Attribute(owner, "append" | "extend" | "insert") | ast.Subscript(owner, _, ast.Store()):
                filled |= _names([owner], ast.Load)
                appended |= {owner.id} if type(owner) is ast.Name and type(node) is ast.Attribute else set()
            case ast.AugAssign(ast.Name(name)):
                augmented.add(name)
            case ast.Assign([ast.Name(name)], ast.BinOp(left, ast.Add(), right)):
                if name in (getattr(left, "id", None), getattr(right, "id", None)):
                    joined.add(name)
    for node in walk(loop.body):  # After `h = f(h)`, an `h += x` changes a tensor of the step's own.
        augmented -= set().union(*map(_bound, node.targets)) if isinstance(node, ast.Assign) else set()
    assigned = _names([loop], ast.Store, ast.Del)
    return Usage(
        frozenset(appended),
        frozenset(augmented),
        frozenset(joined),
        frozenset(assigned),
        frozenset(assigned - _set_first(loop)),
        frozenset(filled | augmented | joined),
        frozenset(_names(enclosing_loops(function, loop), ast.Store) - assigned),
        selects_steps=bool(selected_by(counters, loop)),
        picks_layers=picks_layers(counters, loop),
        trains=any(getattr(node, "attr", None) == "backward" for node in walk(loop.body)),
    )


def picks_layers(indices: set[str], loop: ast.For | ast.While) -> bool:
    keys: list[ast.AST] = []
    for node in walk(loop.body):
        match node:
            case ast.Call(ast.Subscript(_, index)) | ast.Call(ast.Name("getattr"), [_, index, *_]):
                keys.append(index)
            case ast.Subscript(_, ast.JoinedStr() | ast.Call(ast.Name("str")) as index):
                keys.append(index)
    return bool(indices & _names(keys, ast.Load))


def selected_by(indices: set[str], loop: ast.For | ast.While) -> list[ast.expr]:
    """What the loop subscripts with one of these variables."""
    subscripts = [node for node in walk(loop.body) if isinstance(node, ast.Subscript)]
    return [node.value for node in subscripts if indices & _names([node.slice], ast.Load)]


def yields(loop: ast.For | ast.While) -> bool:
    return any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in walk(loop.body))


def counters_of(loop: ast.For | ast.While) -> set[str]:
    if isinstance(loop, ast.For):
        return _names([loop.target], ast.Store)
    return _names(loop.body, ast.Store) & _names([loop.test], ast.Load)


def variables_of(code: CodeType) -> set[str]:
    return {*code.co_varnames, *code.co_cellvars, *code.co_freevars}


def private_variables(function: ast.AST, code: CodeType) -> set[str]:
    """Those that can be read only by naming them in the function's own statements."""
    words = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(function)}
    scopes = [node for node in ast.walk(function) if isinstance(node, SCOPES) and node is not function]
    own = {*code.co_varnames, *code.co_cellvars} - set(mentioned(scopes))
    return set() if words & _SEE_EVERY_VARIABLE else own


def enclosing_loops(function: ast.AST, inner: ast.AST) -> list[ast.AST]:
    loops = [node for node in ast.walk(function) if isinstance(node, (ast.For, ast.While))]
    return [loop for loop in loops if loop is not inner and inner in ast.walk(loop)]


def _set_first(loop: ast.For | ast.While) -> set[str]:
    """The variables that every step assigns before it can read them."""
    found = _bound(loop.target) if isinstance(loop, ast.For) else set()
    seen = _names([loop.test], ast.Load) if isinstance(loop, ast.While) else set()
    for statement in loop.body:
        if isinstance(statement, ast.Assign):
            seen |= _names([statement], ast.Load)
            found |= set().union(*map(_bound, statement.targets)) - seen
        else:
            seen |= set(mentioned([statement]))
    return found


def _bound(target: ast.AST) -> set[str]:
    if isinstance(target, (ast.Tuple, ast.List)):
        return set().union(*map(_bound, target.elts))
    return {target.id} if isinstance(target, ast.Name) else set()
