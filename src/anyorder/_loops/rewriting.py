"""Rewrites a function's tree. Each call goes through `adapt`, and each `for` through `drive`.

No variable is added, and every node keeps its position: `locals()` and tracebacks are as they were.
"""

import ast
import copy
import functools
from collections import Counter
from types import CodeType
from typing import Any, cast

from anyorder._loops.source import Source, codes_in
from anyorder._loops.usage import (
    SCOPES,
    Usage,
    counters_of,
    enclosing_loops,
    mentioned,
    picks_layers,
    private_variables,
    selected_by,
    usage_of,
    walk,
    yields,
)
from anyorder._lowering.refusal import Place

# A constant that stands for the object whose attributes the new code calls.
_RUNTIME = "\0anyorder"
_TWIN, _ITEM = "<loop>", "<item>"
_ITERATING = {"enumerate", "zip", "reversed", "unbind", "split", "chunk"}
_JOINING = {"stack", "cat", "concat", "concatenate"}


class Site:
    """One `for` of a function. `deferrable` are the variables whose lists may be left unmade."""

    def __init__(self, source: Source, loop: ast.For, deferrable: dict[str, bool]) -> None:
        self._source, self._loop, self.deferrable = source, loop, deferrable
        self.place = Place(source.code.co_filename, loop.lineno)
        self.function = ".".join(node.name for node in source.path if hasattr(node, "name"))
        # The first warning about each line. A later one may differ only in the shapes that it names.
        self.warnings: dict[Place | None, str] = {}
        self._twin: CodeType | None = None

    @functools.cached_property
    def usage(self) -> Usage:
        return usage_of(self._loop, self._source.path[-1], self._source.code)

    def twin(self, variables: tuple[str, ...]) -> CodeType:
        """A function of the item that runs one step on the same `variables`, and says whether to go on."""
        if self._twin is None:
            function, loop = copy.copy(self._source.path[-1]), copy.deepcopy(self._loop)
            first = [arg.arg for arg in (*function.args.posonlyargs, *function.args.args)][:1]
            others = [name for name in mentioned([loop]) if name not in variables and name[:2] != "__"]
            loop.body = [_Twin(first).visit(statement) for statement in loop.body]
            loop.iter = ast.Tuple([ast.Name(_ITEM, ast.Load())], ast.Load())
            loop.orelse = [ast.Return(ast.Constant(True))]
            twin: Any = ast.parse("def twin(item): pass").body[0]
            twin.name, twin.args.args[0].arg = _TWIN, _ITEM
            for node in ast.walk(twin):
                ast.copy_location(node, loop)
            twin.body = [ast.Nonlocal(list(variables))] * bool(variables)
            twin.body += [*[ast.Global(others)] * bool(others), loop]
            function.body = [ast.fix_missing_locations(twin), *function.body]
            codes = codes_in(self._source.compiled_with(function))
            self._twin = next(code for code in codes if code.co_name == _TWIN)
        return self._twin


class _Twin(ast.NodeTransformer):
    def __init__(self, first: list[str]) -> None:
        self._first = first

    def visit(self, node: Any) -> Any:
        match node:
            case ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
                return ast.copy_location(ast.Pass(), node)
            case ast.Return():
                return ast.copy_location(ast.Return(None), node)
            case ast.AnnAssign(target, _, ast.expr() as value):
                node = ast.copy_location(ast.Assign([target], value), node)
            case ast.Call(ast.Name("super"), []) if self._first:
                node.args = [ast.Name(name, ast.Load()) for name in ("__class__", *self._first)]
        return node if isinstance(node, SCOPES) else self.generic_visit(node)


def rewritten(source: Source, runtime: Any) -> CodeType:
    """`runtime` is called with the function's sites, and gives the object that the new code calls."""
    original = source.path[-1]
    function = copy.deepcopy(original)
    rewriter = _Rewriter(source, dict(zip(ast.walk(function), ast.walk(original), strict=True)))
    if isinstance(function, ast.Lambda):
        function.body = rewriter.visit(function.body)
    else:
        body = ast.Module(function.body, [])
        rewriter.generic_visit(body)
        function.body = body.body
    return _bound(source.compiled_with(ast.fix_missing_locations(function)), runtime(rewriter.sites))


def _bound(code: CodeType, runtime: object) -> CodeType:
    def bind(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _bound(constant, runtime)
        return runtime if type(constant) is str and constant == _RUNTIME else constant

    return code.replace(co_consts=tuple(map(bind, code.co_consts)))


def _ask(method: str, at: ast.AST, *args: ast.expr) -> ast.expr:
    call = ast.Call(ast.Attribute(ast.Constant(_RUNTIME), method, ast.Load()), list(args), [])
    for node in (call, call.func):
        ast.copy_location(node, at)
        node.end_lineno, node.end_col_offset = node.lineno, node.col_offset
    return call


def _scope(names: list[str], at: ast.AST) -> ast.expr:
    """A function that is never called. It makes cells of the variables, and holds those and the globals."""
    scope: Any = ast.parse("lambda: ()", mode="eval").body
    scope.body.elts = [ast.Name(name, ast.Load()) for name in names]
    for node in ast.walk(scope):
        ast.copy_location(node, at)
    return cast(ast.expr, scope)


def _called(node: ast.AST) -> str | None:
    function = getattr(node, "func", None)
    return getattr(function, "id", None) or getattr(function, "attr", None)


class _Rewriter(ast.NodeTransformer):
    """A nested function is left as it is, and is rewritten when it is called."""

    def __init__(self, source: Source, originals: dict[ast.AST, Any]) -> None:
        self._source, self._originals = source, originals
        self.sites: list[Site] = []
        self._deferrable = _deferrable(source)

    def visit(self, node: Any) -> Any:
        return node if isinstance(node, SCOPES) else super().visit(node)

    def visit_For(self, loop: ast.For) -> ast.For | list[ast.stmt]:
        if yields(loop):
            return self._passed_over(loop, loop.iter, "yields", "collect its values in a list")
        number, names = len(self.sites), mentioned([loop.target, *loop.body])
        self.sites.append(Site(self._source, self._originals[loop], self._deferrable))
        if "super" in names:
            arguments = self._source.path[-1].args
            names += [arg.arg for arg in (*arguments.posonlyargs, *arguments.args)][:1]
        scope = _scope(names, loop.iter)
        iterable, loop.iter = self._iterable(loop.iter), ast.Constant(None)
        self.generic_visit(loop)
        loop.iter = _ask("drive", iterable, ast.Constant(number), iterable, scope)
        return loop

    def visit_While(self, loop: ast.While) -> list[ast.stmt]:
        return self._passed_over(loop, loop.test, "is a `while`", "write it as a `for` over a range")

    def _passed_over(
        self, loop: ast.For | ast.While, head: ast.expr, reason: str, remedy: str
    ) -> list[ast.stmt]:
        """It is never fused. If it steps through a tensor, the user is told so."""
        number, counters = len(self.sites), counters_of(loop)
        selected = [] if picks_layers(counters, loop) else selected_by(counters, loop)
        self.sites.append(Site(self._source, self._originals[loop], self._deferrable))
        scope = _scope([node.id for node in (*selected, head) if isinstance(node, ast.Name)], head)
        notice = ast.Expr(
            _ask("pass_over", head, ast.Constant(number), *map(ast.Constant, (reason, remedy)), scope)
        )
        self.generic_visit(loop)
        return [ast.copy_location(notice, head), loop]

    def _iterable(self, node: ast.expr) -> Any:
        is_known = isinstance(node, ast.Call) and _called(node) in _ITERATING
        if not is_known or any(isinstance(arg, ast.Starred) for arg in getattr(node, "args", ())):
            return self.visit(node)
        assert isinstance(node, ast.Call)
        node.func = _ask("iterating", node.func, self.visit(node.func))
        node.args = [self._iterable(arg) for arg in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        return node

    def visit_Call(self, call: ast.Call) -> ast.Call:
        if _called(call) in _JOINING:
            match call.args:
                case [ast.Name(name), *_] | [ast.Subscript(ast.Name(name), ast.Slice()), *_]:
                    if name in self._deferrable:
                        return self._join(call)
        self.generic_visit(call)
        if self._originals.get(call.func) not in self._source.direct_callees:
            call.func = _ask("adapt", call.func, call.func)
        return call

    def _join(self, call: ast.Call) -> ast.Call:
        parts = call.args.pop(0)
        self.generic_visit(call)
        if isinstance(parts, ast.Subscript):
            parts.value, parts.slice = _ask("window", parts, parts.value), self.visit(parts.slice)
        call.args.insert(0, parts)
        call.func = _ask("joining", call.func, call.func)
        return call

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        if isinstance(node.value, ast.Name) and isinstance(node.ctx, ast.Load):
            node.slice = self.visit(node.slice)  # A list that is not yet made answers this by itself.
            return node
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_read = isinstance(node.ctx, ast.Load)
        return _ask("made", node, node) if is_read and node.id in self._deferrable else node


def _deferrable(source: Source) -> dict[str, bool]:
    """The private variables that are stacked or joined, and whether that is the one use after their loops."""
    function = source.path[-1]
    loops = [node for node in ast.walk(function) if isinstance(node, ast.For)]
    if not loops:
        return {}
    private, looped = private_variables(function, source.code), set(walk(loops))
    after = min(loop.lineno for loop in loops)
    names = [node for node in ast.walk(function) if isinstance(node, ast.Name) and node not in looped]
    uses = Counter(node.id for node in names if node.lineno > after and not isinstance(node.ctx, ast.Store))
    found: dict[str, bool] = {}
    for node in ast.walk(function):
        if _called(node) in _JOINING and node.args:  # type: ignore[attr-defined]
            parts = node.args[0]  # type: ignore[attr-defined]
            name = getattr(parts.value if isinstance(parts, ast.Subscript) else parts, "id", None)
            if name in private:
                is_last = all(loop.lineno < node.lineno for loop in loops if name in mentioned([loop]))  # type: ignore[attr-defined]
                found[name] = found.get(name, True) and is_last and uses[name] == 1
                found[name] &= not enclosing_loops(function, node)
    return found
