"""Finds the syntax tree that a function was compiled from, and compiles a changed one in its place."""

import __future__

import ast
import copy
import dis
import functools
import linecache
import operator
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

Definition = ast.FunctionDef | ast.Lambda
_FUTURES = functools.reduce(
    operator.or_, [getattr(__future__, name).compiler_flag for name in ("annotations", "generator_stop")]
)


class Source(NamedTuple):
    """`path` leads from a statement of the file down to the function's definition."""

    code: CodeType
    path: tuple[Any, ...]

    def compiled_with(self, definition: Definition) -> CodeType:
        """Within the same classes and functions, so that private names and closures mean what they did."""
        node: Any = definition
        for parent, child in zip(self.path[-2::-1], self.path[::-1], strict=False):
            node = _with_child(parent, child, node)
        return next(_namesakes(_compile([node], self.code), self.code))


def source_of(function: FunctionType, is_trusted: bool) -> Source | None:
    """A file may have been edited since it was imported, so it counts only if it gives the same code."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    tree, definitions = _parsed(text)
    paths = definitions.get((code.co_name, code.co_firstlineno), [])
    if len(paths) != 1:
        return None
    source = Source(code, paths[0])
    if is_trusted:
        return source
    # An import changes how its module's functions are called, and a notebook compiles each statement alone.
    imports = [node for node in tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
    asserted = {
        line
        for node in ast.walk(source.path[-1])
        if isinstance(node, ast.Assert)
        for line in range(node.lineno, (node.end_lineno or 0) + 1)
    }
    for statements in ([*imports, source.path[0]], [source.path[0]], tree.body):
        try:
            candidates = list(_namesakes(_compile(statements, code), code))
        except SyntaxError:
            continue
        if code in candidates or _outline(code, asserted) in [
            _outline(each, asserted) for each in candidates
        ]:
            return source
    return None


def codes_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from codes_in(constant)


def _namesakes(module: CodeType, code: CodeType) -> Iterator[CodeType]:
    name = code.co_name, code.co_firstlineno
    return (each for each in codes_in(module) if (each.co_name, each.co_firstlineno) == name)


def _compile(statements: list[Any], like: CodeType) -> CodeType:
    with warnings.catch_warnings():  # The import has given them.
        warnings.simplefilter("ignore")
        flags = like.co_flags & _FUTURES
        code: CodeType = compile(ast.Module(statements, []), like.co_filename, "exec", flags, True)
    return code


@functools.lru_cache(maxsize=32)
def _parsed(text: str) -> tuple[ast.Module, dict[tuple[str, int], list[tuple[Any, ...]]]]:
    """A file's tree, and the paths to its functions by their name and first line."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    except (SyntaxError, ValueError):
        tree = ast.Module([], [])
    found: dict[tuple[str, int], list[tuple[Any, ...]]] = {}
    paths: list[tuple[Any, ...]] = [(statement,) for statement in tree.body]
    while paths:
        path = paths.pop()
        node = path[-1]
        if isinstance(node, ast.FunctionDef):
            line = min([node.lineno, *[decorator.lineno for decorator in node.decorator_list]])
            found.setdefault((node.name, line), []).append(path)
        elif isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(path)
        paths += [(*path, child) for child in ast.iter_child_nodes(node)]
    return tree, found


def _with_child(parent: Any, old: Any, new: Any) -> Any:
    parent = copy.copy(parent)
    for name, value in ast.iter_fields(parent):
        if value is old:
            setattr(parent, name, new)
        elif isinstance(value, list) and old in value:
            is_apart = isinstance(parent, ast.ClassDef) and name == "body"  # Methods do not see each other.
            setattr(parent, name, [new] if is_apart else [new if item is old else item for item in value])
    return parent


def _outline(code: CodeType, skipped: set[int]) -> list[Any]:
    """What the code does outside some lines. pytest compiles its own form of each `assert`."""
    lines = {offset: line for start, stop, line in code.co_lines() for offset in range(start, stop, 2)}
    outline: list[Any] = []
    for instruction in dis.get_instructions(code):
        line, value = lines.get(instruction.offset), instruction.argval
        if line is not None and line not in skipped and instruction.opname not in ("EXTENDED_ARG", "NOP"):
            if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
                value = lines.get(value) if lines.get(value) not in skipped else None
            elif instruction.opname == "KW_NAMES":
                value = code.co_consts[instruction.arg or 0]
            value = _outline(value, skipped) if isinstance(value, CodeType) else repr(value)
            outline.append((line, instruction.opname, value))
    return outline
