"""What a recorded step is made of. All of it is hashable, so a step seen before is not lowered again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import torch

from anyorder._ir.ops import Shape

# The batch size of a trace that serves for any: a prime that no width will equal, or be a multiple of.
ANY_BATCH = 1_000_000_007


class Spec(NamedTuple):
    """All that a call may know about a tensor. With no shape, it is a Python number given at each launch."""

    shape: Shape | None
    dtype: torch.dtype


# A `torch.Generator` is given at each launch too, so that a new one lowers nothing again.
GENERATOR = Spec(None, torch.uint8)


class Kind(IntEnum):
    CARRY = auto()
    SEQUENCE = auto()
    CONSTANT = auto()  # The same at every step.


class Leaf(NamedTuple):
    """A value from outside the step. `axis` is its batch axis, where that is known before it is used."""

    spec: Spec
    kind: Kind
    axis: int | None = None


class Literal(NamedTuple):
    """An argument that is unhashable, as a list is, or would equal an integer, as True and 1.0 do."""

    make: Callable[..., Any]
    parts: tuple[Any, ...]


class Autocast(NamedTuple):
    kind: str  # Of the device, whose lists of ops apply.
    dtype: torch.dtype


class Call(NamedTuple):
    """One call of a torch function, with a `Spec` for each tensor, and the modes that it ran in."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: tuple[str, ...]
    values: tuple[Any, ...]
    is_detached: bool  # The step has switched gradients off.
    autocast: Autocast | None
    default_dtype: torch.dtype


class Ref(NamedTuple):
    """One of a call's tensors. Its arguments are counted first, and then each instruction's results."""

    number: int


class Effect(Enum):
    NEW = auto()
    VIEW = auto()  # Of its first argument, which a write to it changes.
    # Gives `x`, which may or may not share the memory of `base`, or does so in a way that is not followed.
    LOOSE_VIEW = auto()
    WRITE = auto()  # Puts `value` into `x`.


class Instruction(NamedTuple):
    """An ATen op with all its arguments by name, and a `Ref` for each tensor. The first is called `x`."""

    op: Any
    arguments: dict[str, Any]
    results: tuple[Spec, ...]
    effect: Effect = Effect.NEW
    is_detached: bool = False


@dataclass(frozen=True, eq=False)
class Decomposed:
    """A call in ATen ops. `build` makes what it returns from one tensor for each of `returned`."""

    call: Call
    name: str
    instructions: tuple[Instruction, ...]
    returned: tuple[Ref, ...]
    specs: tuple[Spec, ...]
    build: Callable[[list[Any]], Any] | None  # None if it returns one tensor.
    written: frozenset[int]  # The arguments that it changes.
    autocast: torch.dtype | None
    is_identity: bool = False  # It gives its first argument itself, as `to` does if that changes nothing.


class Entry(NamedTuple):
    """A call, and the slots of its tensor arguments. Leaves and results take slots in order of appearance."""

    call: Decomposed
    slots: tuple[int, ...]


class Trace(NamedTuple):
    """A recorded step. The carries are in the order of their leaves. With no batch axis, `batch` is None."""

    tape: tuple[Leaf | Entry, ...]
    batch: int | None
    next_carries: tuple[int, ...]
    outputs: tuple[int, ...]
    paths: tuple[int, ...] = ()  # If the tape has several through the step: where each ends.
    path_number: int | None = None  # The slot that tells which is taken, and so whose checks count.


def mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """An argument, with a function applied to it or to its members where they are of a kind."""
    if isinstance(value, kind):
        return function(value)
    return [mapped(item, kind, function) for item in value] if type(value) in (list, tuple) else value


def thawed(frozen: Any, make: Callable[[Spec], Any]) -> Any:
    """A call's arguments, with a stand-in for each `Spec`."""
    if isinstance(frozen, Spec):
        return make(frozen)
    if isinstance(frozen, Literal):
        return frozen.make(*thawed(frozen.parts, make))
    return tuple([thawed(item, make) for item in frozen]) if type(frozen) is tuple else frozen
