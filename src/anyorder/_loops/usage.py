"""What a function's text tells of how it uses its variables."""

import ast
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_SEE_EVERY_VARIABLE = {"locals", "vars", "dir", "eval", "exec", "breakpoint", "f_locals"}
_ASK_FOR_GRADIENTS = {"retain_grad", "register_hook"}
_VIEWS = {
    *("transpose", "permute", "movedim", "t", "view", "reshape", "flatten", "unflatten", "contiguous"),
    *("squeeze", "unsqueeze", "expand", "narrow", "select", "unbind", "split", "chunk", "detach"),
}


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
    """Of one loop. The first four only say what to try first."""

    appended: frozenset[str]  # `name.append(...)`
    augmented: frozenset[str]  # `name += ...`
    joined: frozenset[str]  # `name = name + ...`
    item_set: frozenset[str]  # `name[...] = ...`
    assigned: frozenset[str]
    dead: frozenset[str]  # What the loop leaves in these is never read.
    set_first: frozenset[str]  # No step can read what the one before left in these.
    changed_later: frozenset[str]  # What the loop uses or leaves in these is then changed in place.
    selects_steps: bool  # `x[:, t]`
    picks_layers: bool  # `layers[i](x)`, `getattr(self, f"layer{i}")`
    is_probed: bool  # A gradient is asked with respect to something that the loop makes.
    trains: bool  # `loss.backward()`


def usage_of(loop: ast.For, function: ast.AST, code: CodeType) -> Usage:
    appended, augmented, joined, item_set = set(), set(), set(), set()
    targets = _names([loop.target], ast.Store)
    for node in walk(loop.body):
        match node:
            case ast.Attribute(ast.Name(name), "append" | "extend" | "insert"):
                appended.add(name)
            case ast.AugAssign(ast.Name(name)):
                augmented.add(name)
            case ast.Assign([ast.Name(name)], ast.BinOp(left, ast.Add(), right)):
                if name in (getattr(left, "id", None), getattr(right, "id", None)):
                    joined.add(name)
            case ast.Subscript(ast.Name(name), index, ast.Store()) if not targets & _names([index], ast.Load):
                item_set.add(name)
    for node in walk(loop.body):  # After `h = f(h)`, an `h += x` changes a tensor of the step's own.
        augmented -= set().union(*map(_bound, node.targets)) if isinstance(node, ast.Assign) else set()
    assigned = _names([loop.target, *loop.body], ast.Store, ast.Del)
    dead = (assigned & private_variables(function, code)) - _read_later(function, loop)
    is_probed = bool((assigned | appended) & _probed(function, loop))
    return Usage(
        frozenset(appended),
        frozenset(augmented),
        frozenset(joined),
        frozenset(item_set),
        frozenset(assigned),
        frozenset(dead),
        frozenset(_set_first(loop)),
        frozenset(set(mentioned([loop])) - dead) & _changed_after(function, loop),
        selects_steps=bool(selected_by(targets, loop)),
        picks_layers=picks_layers(targets, loop),
        is_probed=is_probed,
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


def _changed_after(function: ast.AST, loop: ast.For) -> set[str]:
    changed: list[ast.AST] = []
    for node in ast.walk(function):
        if getattr(node, "lineno", 0) > (loop.end_lineno or 0):
            match node:
                case ast.AugAssign(target) | ast.Subscript(target, _, ast.Store()):
                    changed.append(target)
                case ast.Attribute(target, name) if name.endswith("_") and not name.endswith("__"):
                    changed.append(target)
                case ast.Call(_, [target, *_], keywords) if any(each.arg == "inplace" for each in keywords):
                    changed.append(target)
    return _with_views(_with_sources(_names(changed, ast.Load, ast.Store), function, loop), function, loop)


def _with_views(names: set[str], function: ast.AST, loop: ast.For) -> set[str]:
    """Each of `x` and `xs` brings in the other, after an `xs = x.transpose(0, 1)` before the loop."""
    pairs = []
    for node in ast.walk(function):
        if isinstance(node, ast.Assign) and node.lineno < loop.lineno:
            sides = [getattr(side, "elts", [side]) for side in (node.targets[0], node.value)]
            pairs += [{_viewed(target), _viewed(value)} for target, value in zip(*sides, strict=False)]
    found = set(names)
    while more := {name for pair in pairs if pair & found and "" not in pair for name in pair} - found:
        found |= more
    return found


def _viewed(node: ast.AST) -> str:
    match node:
        case ast.Subscript(whole) | ast.Attribute(whole, "T" | "mT" | "data"):
            return _viewed(whole)
        case ast.Call(ast.Attribute(whole, name)) if name in _VIEWS:
            return _viewed(whole)
    return node.id if isinstance(node, ast.Name) else ""


def _with_sources(names: set[str], function: ast.AST, loop: ast.For) -> set[str]:
    """Adds `states` to `h`, after a `for h in states` that follows the loop."""
    found = set(names)
    for node in ast.walk(function):
        if isinstance(node, (ast.For, ast.comprehension)) and node.iter.lineno > loop.lineno:
            found |= _names([node.iter], ast.Load) if names & _bound(node.target) else set()
    return found


def private_variables(function: ast.AST, code: CodeType) -> set[str]:
    """Those that can be read only by naming them in the function's own statements."""
    words = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(function)}
    scopes = [node for node in ast.walk(function) if isinstance(node, SCOPES) and node is not function]
    shared = {*code.co_cellvars, *mentioned(scopes)}
    return set() if words & _SEE_EVERY_VARIABLE else set(code.co_varnames) - shared


def enclosing_loops(function: ast.AST, inner: ast.AST) -> list[ast.AST]:
    loops = [node for node in ast.walk(function) if isinstance(node, (ast.For, ast.While))]
    return [loop for loop in loops if loop is not inner and inner in ast.walk(loop)]


def _read_later(function: ast.AST, loop: ast.For) -> set[str]:
    is_repeated = bool(enclosing_loops(function, loop))

    def reads(node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name):
            is_later = is_repeated or node.lineno >= loop.lineno
            return {node.id} if is_later and not isinstance(node.ctx, ast.Store) else set()
        if isinstance(node, ast.For) and not any(loop in ast.walk(each) for each in node.body):
            within = set() if node is loop and not is_repeated else every(node.body) - _set_first(node)
            return within | every([node.target, node.iter, *node.orelse])
        changed = _names([node.target], ast.Store) if isinstance(node, ast.AugAssign) else set()
        return changed | every(ast.iter_child_nodes(node))

    def every(nodes: Iterable[ast.AST]) -> set[str]:
        return set().union(*map(reads, nodes))

    return reads(function)


def _set_first(loop: ast.For) -> set[str]:
    """The variables that every step assigns before it can read them."""
    found, seen = _bound(loop.target), set()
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


def _probed(function: ast.AST, loop: ast.For) -> set[str]:
    """The variables at whose tensors the code after the loop looks for gradients."""
    found: set[str] = set()
    for node in ast.walk(function):
        if isinstance(node, ast.Call) and node.lineno > (loop.end_lineno or 0):
            name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            inputs = [keyword.value for keyword in node.keywords if keyword.arg == "inputs"]
            if name in ("grad", "backward"):
                found |= _names([*node.args[1:2], *inputs], ast.Load)
            elif name in _ASK_FOR_GRADIENTS:
                found |= _names([node.func], ast.Load)
    return _with_sources(found, function, loop)
