"""Finds the syntax tree that a function was compiled from, and compiles a changed one in its place."""

import __future__

import ast
import contextlib
import copy
import dis
import functools
import inspect
import linecache
import operator
import re
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

Definition = ast.FunctionDef | ast.Lambda
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_MARK = "\0this lambda"
_FUTURES = functools.reduce(
    operator.or_, [getattr(__future__, name).compiler_flag for name in ("annotations", "generator_stop")]
)


class Source(NamedTuple):
    """`path` leads from a statement of the file down to the function's definition.

    `direct_callees` are the nodes, such as `torch.tanh`, whose calls can lead to no loop.
    """

    code: CodeType
    path: tuple[Any, ...]
    direct_callees: frozenset[ast.expr] = frozenset()

    def compiled_with(self, definition: Definition) -> CodeType:
        """Within the same classes and functions, so that private names and closures mean what they did."""
        return next(_compiled(self, definition, [], are_apart=True))


def source_of(function: FunctionType) -> Source | None:
    """A file may have been edited since it was imported, so it counts only if it gives the same code."""
    code = function.__code__
    source = _verified(code, linecache.getlines(code.co_filename, function.__globals__))
    if source is None:  # The text that Python has kept may be older than the code.
        linecache.checkcache(code.co_filename)
        source = _verified(code, linecache.getlines(code.co_filename, function.__globals__))
    return source


def nested_source(code: CodeType, enclosing: tuple[Any, ...]) -> Source | None:
    """For a function that `compiled_with` made within another. The file is not read again."""
    sources = [Source(code, path) for path in _definitions([enclosing]).get(_name_of(code), [])]
    if len(sources) == 1:
        return sources[0]
    return next((each for each in sources if _is_alike(each.compiled_with(each.path[-1]), each)), None)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from codes_in(constant)


def _verified(code: CodeType, lines: list[str]) -> Source | None:
    tree, definitions = _parsed("".join(lines), code.co_filename)
    # An import changes how its module's functions are called, and a notebook compiles each statement alone.
    imports = [node for node in tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
    for others in (imports, [], tree.body):
        for path in definitions.get(_name_of(code), []):  # Lambdas can share a line.
            source = Source(code, path)
            with contextlib.suppress(SyntaxError):
                if any(_is_alike(each, source) for each in _compiled(source, path[-1], others, False)):
                    return source
    return None


def _is_alike(candidate: CodeType, source: Source) -> bool:
    """pytest compiles its own form of each `assert`, with names that no source can have."""
    code = source.code
    if candidate == code:
        return True
    is_rewritten = any(name[0] == "@" for each in (code, *codes_in(code)) for name in each.co_names)
    asserts = [node for node in ast.walk(source.path[-1]) if is_rewritten and isinstance(node, ast.Assert)]
    skipped = {line for node in asserts for line in range(node.lineno, (node.end_lineno or 0) + 1)}
    return _outline(candidate, skipped) == _outline(code, skipped)


def _name_of(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _compiled(
    source: Source, definition: Definition, others: list[Any], are_apart: bool
) -> Iterator[CodeType]:
    """The code of `definition` in the function's place, among `others` of the file's statements."""
    node: Any = definition
    if isinstance(definition, ast.Lambda):  # Its name and line may be another's too.
        mark = ast.copy_location(ast.Constant(_MARK), definition)
        node = ast.copy_location(ast.Tuple([definition, mark], ast.Load()), definition)
    for parent, child in zip(source.path[-2::-1], source.path[::-1], strict=False):
        node = _with_child(parent, child, node, are_apart)
    statements = [node if each is source.path[0] else each for each in others]
    statements += [node] * (source.path[0] not in others)
    file, flags = source.code.co_filename, source.code.co_flags & _FUTURES
    with _without_syntax_warnings(file):
        module = compile(ast.Module(statements, []), file, "exec", flags, True)
    if isinstance(definition, ast.Lambda):
        return _marked(module)
    return (each for each in codes_in(module) if _name_of(each) == _name_of(source.code))


def _marked(module: CodeType) -> Iterator[CodeType]:
    for code in (module, *codes_in(module)):
        if any(type(constant) is str and constant == _MARK for constant in code.co_consts):
            loaded = [step.argval for step in dis.get_instructions(code) if step.opcode in dis.hasconst]
            before = loaded[: loaded.index(_MARK)]
            yield next(each for each in reversed(before) if isinstance(each, CodeType))


@contextlib.contextmanager
def _without_syntax_warnings(file: str) -> Iterator[None]:
    """The import has given them. Only the compiler names a module by its file, so no other warning is lost.

    `catch_warnings` is not safe in threads: it can leave its filter in place for good.
    """
    filters: Any = warnings.filters
    ignoring = ("ignore", None, Warning, re.compile(re.escape(file.removesuffix(".py")) + r"\Z"), 0)
    filters.insert(0, ignoring)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # Another thread has reset the filters.
            filters.remove(ignoring)


@functools.lru_cache(maxsize=32)
def _parsed(text: str, file: str) -> tuple[ast.Module, dict[tuple[str, int], list[tuple[Any, ...]]]]:
    try:
        with _without_syntax_warnings(file):
            tree = ast.parse(text, file)
    except (SyntaxError, ValueError):
        tree = ast.Module([], [])
    return tree, _definitions([(statement,) for statement in tree.body])


def _definitions(paths: list[tuple[Any, ...]]) -> dict[tuple[str, int], list[tuple[Any, ...]]]:
    """The paths to the functions at and below the ends of `paths`, by their name and first line."""
    found: dict[tuple[str, int], list[tuple[Any, ...]]] = {}
    while paths:
        path = paths.pop()
        node = path[-1]
        if isinstance(node, ast.FunctionDef):
            line = min([node.lineno, *[decorator.lineno for decorator in node.decorator_list]])
            found.setdefault((node.name, line), []).append(path)
        elif isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(path)
        paths += [(*path, child) for child in ast.iter_child_nodes(node)]
    return found


def _with_child(parent: Any, old: Any, new: Any, are_apart: bool) -> Any:
    parent = copy.copy(parent)
    for name, value in ast.iter_fields(parent):
        if value is old:
            setattr(parent, name, new)
        elif isinstance(value, list) and old in value:
            # Methods do not see each other.
            is_apart = are_apart and isinstance(parent, ast.ClassDef) and name == "body"
            setattr(parent, name, [new] if is_apart else [new if item is old else item for item in value])
    return parent


def _outline(code: CodeType, skipped: set[int]) -> list[Any]:
    """What the code takes, and what it does outside some lines."""
    lines = {offset: line for start, stop, line in code.co_lines() for offset in range(start, stop, 2)}
    starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    count = code.co_argcount + code.co_kwonlyargcount + starred.bit_count()
    outline: list[Any] = [code.co_posonlyargcount, code.co_argcount, starred, code.co_varnames[:count]]
    for instruction in dis.get_instructions(code):
        line, value = lines.get(instruction.offset), instruction.argval
        if line is not None and line not in skipped and instruction.opname not in ("EXTENDED_ARG", "NOP"):
            if instruction.opcode in _JUMPS:
                value = lines.get(value) if lines.get(value) not in skipped else None
            elif instruction.opname == "KW_NAMES":
                value = code.co_consts[instruction.arg or 0]
            value = _outline(value, skipped) if isinstance(value, CodeType) else repr(value)
            outline.append((line, instruction.opname, value))
    return outline
