"""The stack, constants, variables and imports."""

import builtins
import sys
from importlib.util import resolve_name
from typing import Any

from anyorder._lowering.refusal import HasEffect
from anyorder._tracing.purity.attributes import get_attribute
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.decoding import VERSION, Program, always, by_number, opcode
from anyorder._tracing.purity.errors import natively, throw
from anyorder._tracing.purity.frames import Frame, new_cell

_COMMON_CONSTANTS = (
    AssertionError,
    NotImplementedError,
    tuple,
    all,
    any,
    list,
    set,
    None,
    "",
    True,
    False,
    -1,
)


@opcode("LOAD_CONST LOAD_SMALL_INT")
@opcode("PUSH_NULL", always(MISSING))
@opcode("RETURN_GENERATOR", always(None), when=VERSION < (3, 15))
@opcode("LOAD_ASSERTION_ERROR", always(AssertionError))
@opcode("LOAD_COMMON_CONSTANT", lambda instruction, _: _COMMON_CONSTANTS[instruction.arg or 0])
def push(frame: Frame, value: Any) -> None:
    frame.stack.append(value)


@opcode("POP_TOP", always(1))
@opcode("POP_ITER", always(1 if VERSION < (3, 15) else 2))
@opcode("END_FOR", always(2 if VERSION == (3, 12) else 1))
def drop(frame: Frame, count: int) -> None:
    del frame.stack[-count:]


@opcode("COPY")
@opcode("DUP_TOP", always(1))
def copy(frame: Frame, depth: int) -> None:
    frame.stack.append(frame.stack[-depth])


@opcode("DUP_TOP_TWO")
def copy_two(frame: Frame, _: None) -> None:
    frame.stack += frame.stack[-2:]


@opcode("SWAP")
def swap(frame: Frame, depth: int) -> None:
    stack = frame.stack
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


@opcode("ROT_N")
@opcode("ROT_TWO", always(2))
@opcode("ROT_THREE", always(3))
@opcode("ROT_FOUR", always(4))
def rotate(frame: Frame, count: int) -> None:
    stack = frame.stack
    stack[-count:] = [stack[-1], *stack[-count:-1]]


def _cell_slot(instruction: Any, program: Program) -> int:
    return int(instruction.arg + (program.code.co_nlocals if VERSION < (3, 11) else 0))


def _two_slots(instruction: Any, program: Program) -> tuple[int, int]:
    return instruction.arg >> 4, instruction.arg & 15


def _unbound(frame: Frame, slot: int) -> NameError:
    program = frame.program
    error = UnboundLocalError if slot < program.own_variables else NameError
    return error(f"variable {program.variables[slot]!r} has no value")


@opcode("LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW", by_number)
@opcode("LOAD_CLOSURE", _cell_slot)
def load(frame: Frame, slot: int) -> None:
    value = frame.variables[slot]
    if value is MISSING:
        throw(_unbound(frame, slot))
    frame.stack.append(value)


@opcode("STORE_FAST", by_number)
def store(frame: Frame, slot: int) -> None:
    frame.variables[slot] = frame.stack.pop()


@opcode("DELETE_FAST", by_number)
def delete(frame: Frame, slot: int) -> None:
    if frame.variables[slot] is MISSING:
        throw(_unbound(frame, slot))
    frame.variables[slot] = MISSING


@opcode("LOAD_FAST_AND_CLEAR", by_number)
def load_and_clear(frame: Frame, slot: int) -> None:
    frame.stack.append(frame.variables[slot])
    frame.variables[slot] = MISSING


@opcode("LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW", _two_slots)
def load_two(frame: Frame, slots: tuple[int, int]) -> None:
    frame.stack += frame.variables[slots[0]], frame.variables[slots[1]]


@opcode("STORE_FAST_LOAD_FAST", _two_slots)
def store_and_load(frame: Frame, slots: tuple[int, int]) -> None:
    store(frame, slots[0])
    frame.stack.append(frame.variables[slots[1]])


@opcode("STORE_FAST_STORE_FAST", _two_slots)
def store_two(frame: Frame, slots: tuple[int, int]) -> None:
    store(frame, slots[0])
    store(frame, slots[1])


@opcode("MAKE_CELL", by_number)
def make_cell(frame: Frame, slot: int) -> None:
    frame.variables[slot] = new_cell(frame.watcher, frame.variables[slot])


@opcode("LOAD_DEREF", _cell_slot)
def load_cell(frame: Frame, slot: int) -> None:
    try:
        frame.stack.append(frame.watcher.stores.read_cell(frame.variables[slot]))
    except ValueError:
        throw(_unbound(frame, slot))


@opcode("STORE_DEREF", _cell_slot)
def store_cell(frame: Frame, slot: int) -> None:
    cell = frame.variables[slot]
    if frame.watcher.owns(cell):
        cell.cell_contents = frame.stack.pop()
    else:
        frame.watcher.log.store(frame.stack[-1])
        frame.watcher.stores.write_cell(cell, frame.program.variables[slot], frame.stack.pop())
        frame.watcher.log.overwritten(cell)


@opcode("DELETE_DEREF", _cell_slot)
def delete_cell(frame: Frame, slot: int) -> None:
    cell = frame.variables[slot]
    if not frame.watcher.owns(cell):
        raise HasEffect(
            f"deletes the nonlocal variable {frame.program.variables[slot]!r}", "delete it after the loop"
        )
    load_cell(frame, slot)
    del frame.stack[-1], cell.cell_contents


def _global(instruction: Any, program: Program) -> tuple[str, bool]:
    return instruction.argval, VERSION >= (3, 11) and bool(instruction.arg & 1)


@opcode("LOAD_GLOBAL", _global)
def load_global(frame: Frame, argument: tuple[str, bool]) -> None:
    name, is_called = argument
    function, log = frame.function, frame.watcher.log
    value = frame.watcher.stores.read_global(function.__globals__, name)
    if value is MISSING:
        value = log.item(function.__globals__, name)
    if value is MISSING:
        names = log.field(function, "__builtins__")
        if names is vars(builtins) and not log.knows(names):
            log.anchor(names)
        value = log.item(names, name)
        if value is MISSING:
            throw(NameError(f"name {name!r} is not defined"))
    frame.stack += (MISSING, value) if is_called else (value,)


@opcode("STORE_GLOBAL")
def store_global(frame: Frame, name: str) -> None:
    frame.watcher.log.store(frame.stack[-1])
    frame.watcher.stores.write_global(frame.function.__globals__, name, frame.stack.pop())
    frame.watcher.log.overwritten(frame.function.__globals__, name)


def _loaded(frame: Frame, name: str) -> Any:
    frame.watcher.log.anchor(sys.modules)
    module = frame.watcher.log.item(sys.modules, name)
    if module is None or module is MISSING:
        raise HasEffect(f"imports {name}", "import it before the loop")
    return module


@opcode("IMPORT_NAME")
def import_module(frame: Frame, name: str) -> None:
    level, wanted = frame.pop(2)
    package = frame.watcher.log.item(frame.function.__globals__, "__package__") if level else MISSING
    name = natively(resolve_name, "." * level + name, None if package is MISSING else package)
    module = _loaded(frame, name)
    frame.stack.append(module if wanted else _loaded(frame, name.partition(".")[0]))


@opcode("IMPORT_FROM")
def import_from(frame: Frame, name: str) -> None:
    module, absent = frame.stack[-1], object()
    value = get_attribute(frame.watcher, module, name, absent)
    if value is absent and frame.watcher.log.attribute(module, "__path__") is MISSING:
        throw(ImportError(f"cannot import name {name!r} from {module.__name__!r}"))
    frame.stack.append(_loaded(frame, f"{module.__name__}.{name}") if value is absent else value)
