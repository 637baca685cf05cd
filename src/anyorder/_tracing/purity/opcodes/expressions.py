"""Operators, attributes, subscripts and f-strings."""

from typing import Any

import torch

from anyorder._lowering.refusal import Unfusable
from anyorder._tracing.purity.attributes import get_attribute
from anyorder._tracing.purity.calls import apply, call_special
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.decoding import VERSION, Program, always, by_number, opcode, unsupported
from anyorder._tracing.purity.frames import Frame
from anyorder._tracing.purity.operators import (
    OPERATORS,
    Operator,
    binary,
    contains,
    get_item,
    on_numbers,
    truth,
)

_HAVE_COPIES = (int, float, complex, str, bytes, range, torch.Size, torch.device)
_CONVERSIONS = (None, str, repr, ascii)
_OPERATORS_OF_3_10 = {
    **{"ADD": "+", "SUBTRACT": "-", "MULTIPLY": "*", "MATRIX_MULTIPLY": "@", "TRUE_DIVIDE": "/"},
    **{"FLOOR_DIVIDE": "//", "MODULO": "%", "POWER": "**", "LSHIFT": "<<", "RSHIFT": ">>"},
    **{"AND": "&", "OR": "|", "XOR": "^"},
}


@opcode(
    "BINARY_OP",
    lambda instruction, _: None if instruction.argrepr == "[]" else OPERATORS[instruction.argrepr],
)
@opcode("BINARY_SUBSCR", always(None))
def operate(frame: Frame, op: Operator | None) -> None:
    stack = frame.stack
    right = stack.pop()
    if op is None:
        stack[-1] = get_item(frame.watcher, stack[-1], right)
    else:
        stack[-1] = binary(frame.watcher, op, stack[-1], right)


for _name, _symbol in _OPERATORS_OF_3_10.items():
    opcode(f"BINARY_{_name}", always(OPERATORS[_symbol]))(operate)
    opcode(f"INPLACE_{_name}", always(OPERATORS[f"{_symbol}="]))(operate)


def _comparison(instruction: Any, program: Program) -> tuple[Operator, bool]:
    wants_bool = VERSION >= (3, 13) and instruction.arg & 16 and not program.is_before_branch(instruction)
    return OPERATORS[instruction.argval], bool(wants_bool)


@opcode("COMPARE_OP", _comparison)
def compare(frame: Frame, argument: tuple[Operator, bool]) -> None:
    operate(frame, argument[0])
    to_bool(frame, argument[1])


# A branch must see the value itself, which may be traced.
@opcode("TO_BOOL", lambda instruction, program: not program.is_before_branch(instruction))
def to_bool(frame: Frame, is_needed: bool) -> None:
    if is_needed:
        frame.stack[-1] = truth(frame.watcher, frame.stack[-1])


@opcode("UNARY_NOT")
def negate(frame: Frame, _: None) -> None:
    frame.stack[-1] = not truth(frame.watcher, frame.stack[-1])


@opcode("UNARY_NEGATIVE", always("__neg__"))
@opcode("UNARY_POSITIVE", always("__pos__"))
@opcode("UNARY_INVERT", always("__invert__"))
def unary(frame: Frame, method: str) -> None:
    watcher, value = frame.watcher, frame.stack[-1]
    result = NotImplemented
    if method == "__neg__" and watcher.on_numbers is not None:
        result = on_numbers(watcher.on_numbers, OPERATORS["*"], value, -1)
    frame.stack[-1] = call_special(watcher, value, method) if result is NotImplemented else result


@opcode("CALL_INTRINSIC_1", lambda instruction, _: instruction.argrepr)
@opcode("LIST_TO_TUPLE", always("INTRINSIC_LIST_TO_TUPLE"))
def intrinsic(frame: Frame, name: str) -> None:
    if name == "INTRINSIC_LIST_TO_TUPLE":
        frame.stack[-1] = tuple(frame.stack[-1])
    elif name == "INTRINSIC_UNARY_POSITIVE":
        unary(frame, "__pos__")
    elif name != "INTRINSIC_STOPITERATION_ERROR":  # The real generator round this frame sees to that.
        unsupported(frame, name)


@opcode("IS_OP", by_number)
def is_same(frame: Frame, inverted: int) -> None:
    right, left = frame.stack.pop(), frame.stack[-1]
    are_tensors = issubclass(type(right), torch.Tensor) and issubclass(type(left), torch.Tensor)
    if are_tensors and not frame.program.is_library:
        is_traced = frame.watcher.host.is_traced
        # Two that are recorded apart may be one at some step, as a carry is its initial value at the first.
        if left is not right and (is_traced(left) or is_traced(right)):
            raise Unfusable("asks whether a tensor of the loop `is` another", "pass a flag in xs")
    if type(left) is type(right) and type(left) in _HAVE_COPIES:
        frame.watcher.log.spoil("asks whether two values are one object, which `==` cannot tell")
    frame.stack[-1] = frame.watcher.is_same(left, right) != bool(inverted)


@opcode("CONTAINS_OP", by_number)
def is_in(frame: Frame, inverted: int) -> None:
    item, container = frame.pop(2)
    frame.stack.append(contains(frame.watcher, container, item) != bool(inverted))


def _attribute(instruction: Any, program: Program) -> tuple[str, bool]:
    if instruction.opname == "LOAD_METHOD":
        return instruction.argval, VERSION >= (3, 11)
    return instruction.argval, VERSION >= (3, 12) and bool(instruction.arg & 1)


@opcode("LOAD_ATTR LOAD_METHOD", _attribute)
def load_attribute(frame: Frame, argument: tuple[str, bool]) -> None:
    stack = frame.stack
    stack[-1] = get_attribute(frame.watcher, stack[-1], argument[0])
    if argument[1]:
        stack.append(MISSING)


@opcode("LOAD_SUPER_ATTR", lambda instruction, _: (instruction.argval, instruction.arg))
def load_from_super(frame: Frame, argument: tuple[str, int]) -> None:
    name, flags = argument
    function, *args = frame.pop(3)
    frame.stack.append(apply(frame.watcher, function, tuple(args) if flags & 2 else ()))
    load_attribute(frame, (name, bool(flags & 1)))


@opcode("STORE_ATTR")
def store_attribute(frame: Frame, name: str) -> None:
    value, owner = frame.pop(2)
    call_special(frame.watcher, owner, "__setattr__", name, value)


@opcode("DELETE_ATTR")
def delete_attribute(frame: Frame, name: str) -> None:
    call_special(frame.watcher, frame.stack.pop(), "__delattr__", name)


@opcode("STORE_SUBSCR")
def store_item(frame: Frame, _: None) -> None:
    value, container, key = frame.pop(3)
    call_special(frame.watcher, container, "__setitem__", key, value)


@opcode("DELETE_SUBSCR")
def delete_item(frame: Frame, _: None) -> None:
    container, key = frame.pop(2)
    call_special(frame.watcher, container, "__delitem__", key)


@opcode("BUILD_SLICE")
def build_slice(frame: Frame, count: int) -> None:
    frame.stack.append(slice(*frame.pop(count)))


@opcode("BINARY_SLICE")
def load_slice(frame: Frame, _: None) -> None:
    build_slice(frame, 2)
    operate(frame, None)


@opcode("STORE_SLICE")
def store_slice(frame: Frame, _: None) -> None:
    build_slice(frame, 2)
    store_item(frame, None)


@opcode("CONVERT_VALUE", by_number)
def convert(frame: Frame, conversion: int) -> None:
    if conversion:
        frame.stack[-1] = apply(frame.watcher, _CONVERSIONS[conversion], (frame.stack[-1],))


@opcode("FORMAT_VALUE", by_number)
@opcode("FORMAT_SIMPLE", always(0))
@opcode("FORMAT_WITH_SPEC", always(4))
def format_value(frame: Frame, flags: int) -> None:
    specification = frame.stack.pop() if flags & 4 else ""
    convert(frame, flags & 3)
    frame.stack[-1] = call_special(frame.watcher, frame.stack[-1], "__format__", specification)


@opcode("BUILD_STRING")
def build_string(frame: Frame, count: int) -> None:
    frame.stack.append("".join(frame.pop(count)))
