"""Rewrites a function's tree. Each call goes through `adapt`, and each loop through `drive`.

No variable is added, and every node keeps its position: `locals()` and tracebacks are as they were.
"""

import ast
import copy
import functools
from types import CellType, CodeType
from typing import Any, NamedTuple, cast

from anyorder._loops.account import Account
from anyorder._loops.joins import JOINING, Joins, callees_given_outputs, depth_of, is_unshared, joins_of
from anyorder._loops.places import contents_of
from anyorder._loops.source import Source, codes_in
from anyorder._loops.usage import (
    SCOPES,
    Usage,
    counters_of,
    mentioned,
    picks_layers,
    private_variables,
    selected_by,
    usage_of,
    variables_of,
    walk,
    yields,
)
from anyorder._lowering.refusal import Place

# A constant that stands for the object whose attributes the new code calls.
_RUNTIME = "\0anyorder"
_TWIN, _ITEM = "<loop>", "<item>"
_ITERATING = {"enumerate", "zip", "reversed", "unbind", "split", "chunk", "count", "islice", "pairwise"}


class Whole(NamedTuple):
    """A variable whose lists are used only whole. They are its items if `depth` is 1."""

    joins: Joins
    depth: int
    is_unshared: bool  # Nothing else refers to them.


class Site:
    """One loop of a function, and what its earlier calls have shown of where time is well spent."""

    def __init__(self, source: Source, loop: ast.For | ast.While) -> None:
        self._source, self._loop, self.is_while = source, loop, isinstance(loop, ast.While)
        self.place = Place(source.code.co_filename, loop.lineno)
        self.function = ".".join(node.name for node in source.path if hasattr(node, "name"))
        # By its words. A later warning may differ from the first only in the sizes that it names.
        self.warnings: dict[str, str] = {}
        self.warning: str | None = None  # Of the last call.
        # The steps of the last launch, by its paths and its first step, which may be None for any.
        self.expected: dict[tuple[Any, int | None], int] = {}
        self.failures: int | None = 0  # The calls that launched nothing, or None once one has.
        # The calls to leave it alone for, and their steps and grad mode.
        self.rest, self.rested = 0, (0, False)
        # Variables whose first number gives way to a tensor.
        self.placeholders: set[tuple[str, type]] = set()
        self.account = Account()
        self.changing: frozenset[str] = frozenset()  # Variables whose numbers differed between recordings.
        self._numbers: dict[str, float] = {}
        self._twin: CodeType | None = None
        self._unknown = dict.fromkeys(variables_of(source.code))
        self._joins: dict[tuple[str, int, bool], Joins | None] = {}

    @functools.cached_property
    def usage(self) -> Usage:
        return usage_of(self._loop, self._source.path[-1])

    def note_numbers(self, variables: dict[str, CellType]) -> None:
        """Before a recording. A plan that takes an annealed rate as an input serves every call."""
        for name in variables.keys() - self.usage.assigned:
            value = contents_of(variables[name])
            if type(value) in (int, float) and self._numbers.setdefault(name, value) != value:
                self.changing |= {name}

    def whole_lists(
        self, variables: dict[str, CellType], names: dict[str, Any], unshared: set[int]
    ) -> dict[str, Whole]:
        """`names` are the function's globals. `unshared` keeps the addresses that were found to be so."""
        found = {}
        for name in self.usage.filled:
            cell = variables.get(name)
            depth = None if cell is None else depth_of(contents_of(cell))
            if cell is None or depth is None:
                continue
            key = name, depth, isinstance(contents_of(cell), dict)
            if key not in self._joins:
                function = self._source.path[-1]
                private = private_variables(function, self._source.code)
                self._joins[key] = joins_of(function, self._loop, name, depth, private, key[2])
            joins = self._joins[key]
            if joins is not None and joins.has_its_callees(self._callees_in(variables), names):
                if id(contents_of(cell)) not in unshared and is_unshared(cell):
                    unshared.add(id(contents_of(cell)))
                found[name] = Whole(joins, depth, id(contents_of(cell)) in unshared)
        return found

    def _callees_in(self, variables: dict[str, CellType]) -> dict[str, Any]:
        """Lists are left out, since their references are about to be counted."""
        values = {
            name: contents_of(cell) for name, cell in variables.items() if name not in self.usage.filled
        }
        return self._unknown | values

    def _only_frees(self, statement: ast.stmt, later: list[ast.stmt]) -> bool:
        """Whether it deletes variables that the step made. The last step, which runs as written, does so."""
        if not isinstance(statement, ast.Delete) or {ast.Name} != set(map(type, statement.targets)):
            return False
        return set(mentioned([statement])).isdisjoint([*self.usage.carried, *mentioned(later)])

    def twin(self, variables: tuple[str, ...]) -> CodeType:
        """A function of the item that runs one step on the same `variables`, and says whether to go on."""
        if self._twin is None:
            function, loop = copy.copy(self._source.path[-1]), copy.deepcopy(self._loop)
            loop.orelse = []
            loop = _as_for(loop)
            first = [arg.arg for arg in (*function.args.posonlyargs, *function.args.args)][:1]
            others = [name for name in mentioned([loop]) if name not in variables and name[:2] != "__"]
            kept = [x for at, x in enumerate(loop.body) if not self._only_frees(x, loop.body[at + 1 :])]
            loop.body = [_Twin(first).visit(statement) for statement in kept]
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


def _as_for(loop: ast.For | ast.While) -> ast.For:
    """A `while` becomes a `for` over empty tuples, which tests its condition first."""
    if isinstance(loop, ast.For):
        return loop
    test = ast.If(loop.test, [ast.Pass()], [*loop.orelse, ast.Break()])
    made = ast.For(ast.Tuple([], ast.Store()), ast.Constant(None), [test, *loop.body], [])
    for node in (test, test.body[0], test.orelse[-1], made.target, made.iter):
        ast.copy_location(node, loop.test)
    return ast.copy_location(made, loop)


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
        self._has_loops = any(isinstance(node, (ast.For, ast.While)) for node in ast.walk(source.path[-1]))
        joining = [node.func for node in ast.walk(source.path[-1]) if _called(node) in JOINING]  # type: ignore[attr-defined]
        self._variables = variables_of(source.code)
        self._joiners = sorted(
            self._variables.intersection(mentioned(joining))
        )  # As after an import in the function.

    def visit(self, node: Any) -> Any:
        return node if isinstance(node, SCOPES) else super().visit(node)

    def visit_For(self, loop: ast.For | ast.While) -> ast.For | list[ast.stmt]:
        head = loop.iter if isinstance(loop, ast.For) else loop.test
        if yields(loop):
            return self._passed_over(loop, head, "yields", "collect its values in a list")
        if isinstance(loop, ast.While) and any(
            isinstance(x, (ast.Break, ast.Continue)) for x in walk(loop.orelse)
        ):
            return self._passed_over(loop, head, "has an `else` that breaks or continues", "set a flag there")
        number, own = len(self.sites), loop.target if isinstance(loop, ast.For) else loop.test
        names = [*mentioned([own, *loop.body]), *self._joiners]
        self.sites.append(site := Site(self._source, self._originals[loop]))
        callees = callees_given_outputs(self._source.path[-1], site.usage.filled)
        names += sorted(self._variables.intersection(mentioned(callees)))
        if "super" in names:
            arguments = self._source.path[-1].args
            names += [arg.arg for arg in (*arguments.posonlyargs, *arguments.args)][:1]
        loop = _as_for(loop)
        iterable, loop.iter = self._iterable(loop.iter), ast.Constant(None)
        self.generic_visit(loop)
        loop.iter = _ask("drive", head, ast.Constant(number), iterable, _scope(names, head))
        return loop

    def visit_While(self, loop: ast.While) -> ast.For | list[ast.stmt]:
        return self.visit_For(loop)

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> ast.expr:
        """It is never fused, but `explain` lists one that calls something at each step."""
        original, first = self._originals[node], node.generators[0]
        self.generic_visit(node)
        is_in_a_head = any(site.place.line == node.lineno for site in self.sites)  # Loops are known by line.
        if not is_in_a_head and any(isinstance(each, ast.Call) for each in ast.walk(original.elt)):
            head = original.generators[0]
            loop = ast.copy_location(ast.For(head.target, head.iter, [ast.Expr(original.elt)], []), original)
            first.iter = _ask("comprehend", first.iter, ast.Constant(len(self.sites)), first.iter)
            self.sites.append(Site(self._source, loop))
        return node

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.expr:
        return self.visit_ListComp(node)

    def _passed_over(
        self, loop: ast.For | ast.While, head: ast.expr, reason: str, remedy: str
    ) -> list[ast.stmt]:
        """It is never fused. If it steps through a tensor, the user is told so."""
        number, counters = len(self.sites), counters_of(loop)
        selected = [] if picks_layers(counters, loop) else selected_by(counters, loop)
        self.sites.append(Site(self._source, self._originals[loop]))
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
        if _called(call) in JOINING and call.args and self._has_loops:
            self.generic_visit(call)
            call.func = _ask("joining", call.func, call.func)
            return call
        self.generic_visit(call)
        if self._originals.get(call.func) not in self._source.direct_callees:
            call.func = _ask("adapt", call.func, call.func)
        return call
