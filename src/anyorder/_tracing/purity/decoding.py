"""Turns a code object into a list of handlers and their arguments, once."""

from __future__ import annotations

import dis
import inspect
import sys
from bisect import bisect_left
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from anyorder._lowering.refusal import Place, Unfusable

if TYPE_CHECKING:
    from anyorder._tracing.purity.frames import Frame

VERSION = sys.version_info[:2]
# A release may change what an opcode does to the stack and keep its name, so a newer one is not tried.
UNKNOWN_PYTHON = (
    f"it cannot read the bytecode of Python {VERSION[0]}.{VERSION[1]} (to fuse loops again, upgrade anyorder)"
    if VERSION > (3, 15)
    else None
)

# Returns the index of the next instruction, if that is not the one that follows.
Handler = Callable[["Frame", Any], int | None]
Decoder = Callable[[dis.Instruction, "Program"], Any]
H = TypeVar("H", bound=Handler)

_OPCODES: dict[str, tuple[Handler, Decoder]] = {}
_IDLE = {"NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN", "GEN_START", "COPY_FREE_VARS"}
_LOOP_ENDS = {"JUMP_BACKWARD", "JUMP_ABSOLUTE", "END_FOR", "POP_ITER", "POP_TOP"}
_COLLECTING = {"LIST_APPEND", "SET_ADD", "MAP_ADD", "LIST_EXTEND", "SET_UPDATE", "DICT_UPDATE"}
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_LIBRARIES = sys.stdlib_module_names | {"torch", "anyorder", "numpy"}


def by_value(instruction: dis.Instruction, program: Program) -> Any:
    return program.index_at(instruction.argval) if instruction.opcode in _JUMPS else instruction.argval


def by_number(instruction: dis.Instruction, program: Program) -> Any:
    return instruction.arg


def always(argument: Any) -> Decoder:
    return lambda instruction, program: argument


def opcode(names: str, decode: Decoder = by_value, when: bool = True) -> Callable[[H], H]:
    """Registers the handler of these opcodes. Those that this Python lacks are never met."""

    def register(handler: H) -> H:
        if when:
            _OPCODES.update(dict.fromkeys(names.split(), (handler, decode)))
        return handler

    return register


class Catch(NamedTuple):
    """Where an exception goes, from Python 3.11 on."""

    target: int
    depth: int
    pushes_position: bool


class Program:
    def __init__(self, code: CodeType, module: str) -> None:
        self.code, self.module = code, module
        self.is_library = module.partition(".")[0] in _LIBRARIES
        self.is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
        variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        # The number of positional arguments that need no binding.
        self.arity = -1 if variadic or code.co_kwonlyargcount else code.co_argcount
        # Python 3.10 gives an argument that is a cell two slots, and later ones turn its slot into the cell.
        cells = [name for name in code.co_cellvars if VERSION < (3, 11) or name not in code.co_varnames]
        self.variables = (*code.co_varnames, *cells, *code.co_freevars)
        self.own_variables = len(self.variables) - len(code.co_freevars)

        self._instructions = [each for each in dis.get_instructions(code) if each.opname not in _IDLE]
        self._offsets = [each.offset for each in self._instructions]
        self._raising: dict[int, bool] = {}
        self.names = [each.opname for each in self._instructions]
        self.steps = [self._decode(each) for each in self._instructions]
        self.catches: list[Catch | None] = [None] * len(self.steps)
        for entry in getattr(dis.Bytecode(code), "exception_entries", ()):
            for index in range(self.index_at(entry.start), self.index_at(entry.end)):
                self.catches[index] = Catch(self.index_at(entry.target), entry.depth, entry.lasti)

    def _decode(self, instruction: dis.Instruction) -> tuple[Handler, Any]:
        handler, decode = _OPCODES.get(instruction.opname, (unsupported, always(instruction.opname)))
        return handler, decode(instruction, self)

    def index_at(self, offset: int) -> int:
        return bisect_left(self._offsets, offset)

    def is_before_branch(self, instruction: dis.Instruction) -> bool:
        return self.names[self.index_at(instruction.offset) + 1] in ("POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE")

    def begins_for_statement(self, index: int) -> bool:
        """From Python 3.12 on, a comprehension's loops are in the code of the function around it."""
        if "FOR_ITER" not in self.names[index : index + 2]:
            return False
        start = self.names.index("FOR_ITER", index)
        body = self.names[start : self.index_at(self._instructions[start].argval)]
        return next(name for name in reversed(body) if name not in _LOOP_ENDS) not in _COLLECTING

    def line_at(self, index: int) -> int:
        offset = self._offsets[index]
        lines = (line for start, _, line in self.code.co_lines() if start <= offset and line is not None)
        return [self.code.co_firstlineno, *lines][-1]

    def only_raises(self, start: int) -> bool:
        """Whether every path from there goes forward to a `raise`."""
        if start not in self._raising:
            self._raising[start] = self._follow_to_raise(start)
        return self._raising[start]

    def _follow_to_raise(self, start: int) -> bool:
        reached = {start}
        for index in range(start, len(self.names)):
            if index not in reached or self.names[index] == "RAISE_VARARGS":
                continue
            instruction, name = self._instructions[index], self.names[index]
            if name.startswith(("RETURN", "YIELD", "RERAISE")):
                return False
            if instruction.opcode in _JUMPS:
                if instruction.argval <= instruction.offset:
                    return False
                reached.add(self.index_at(instruction.argval))
            if name not in ("JUMP_FORWARD", "JUMP_ABSOLUTE"):
                reached.add(index + 1)
        return True


def unsupported(frame: Frame, name: str) -> None:
    if name == "LOAD_BUILD_CLASS":
        raise Unfusable("defines a class", "define it outside the step")
    raise Unfusable(
        f"uses a part of Python that cannot be watched ({name})",
        "write that line another way, or move it out of the loop",
    )


Position = tuple[Program, int] | None


def place_of(position: Position) -> Place:
    if position is None:
        return Place("<built-in>", 0)
    program, index = position
    return Place(program.code.co_filename, program.line_at(index))
