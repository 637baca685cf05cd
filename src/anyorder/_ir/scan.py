"""`Scan`: a body, and the role of each value that enters or leaves it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Generic, NamedTuple, TypeVar

from anyorder._ir.ops import DType, Node, Shape

T = TypeVar("T")


class _cached(Generic[T]):
    """`functools.cached_property` takes a lock before Python 3.12, which a fork could leave held."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


class Role(str, Enum):
    """What a value varies with. Reverse mode turns an input into a result of the same role, and back."""

    INVARIANT = "invariant"  # In: a weight. Out: a total over time and batch.
    ROW = "row"  # In: a constant of each row. Out: each row's total over time.
    CARRY = "carry"  # In: the initial state. Out: the final state.
    SEQUENCE = "sequence"  # One value for each step and row, both in and out.

    __hash__ = str.__hash__  # `Enum`'s own runs in Python, at every launch.

    def leading_axes(self, steps: int, batch: int) -> Shape:
        """The axes that a tensor in this role has before those of its value in the body."""
        if self is Role.INVARIANT:
            return ()
        return (steps, batch) if self is Role.SEQUENCE else (batch,)


class Input(NamedTuple):
    role: Role
    shape: Shape
    dtype: DType


class Result(NamedTuple):
    """A total over time and batch may have several terms, of one shape and dtype. Others have one."""

    role: Role
    terms: tuple[int, ...]

    @property
    def node(self) -> int:
        return self.terms[0]


@dataclass(frozen=True)
class Scan:
    """A loop over time, stated for one batch row. The number of steps and of rows is given at each launch.

    Node i is input i, for each input. The k-th carry among the results is the next value of the k-th carry
    among the inputs.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[Input, ...]
    results: tuple[Result, ...]
    reverse: bool = False
    # The input, a sequence of booleans, that is false at padding. A dead step passes its carries on, writes
    # zeros and adds nothing to totals.
    live: int | None = None
    # "float16" or "bfloat16" if the step's products with weights were asked for in that type. A backend may
    # then round the factors and the results of a float32 MATMUL or OUTER to it.
    half_products: str | None = None
    # Whether its derivatives tell absent from zero. `_transforms/presence.py` explains that, and witnesses.
    tracks_absence: bool = False
    # Pairs of positions: a value, and its witness.
    input_witnesses: tuple[tuple[int, int], ...] = ()
    result_witnesses: tuple[tuple[int, int], ...] = ()
    # The inputs whose memory the caller may change after the launch, and those of them that the step copies.
    # Both decide only what is kept for a backward, and are no part of the text.
    borrowed: frozenset[int] = frozenset()
    copied: frozenset[int] = frozenset()
    # Nor are these pairs of results, which share work here that the loop does once for each.
    apart: frozenset[tuple[int, int]] = frozenset()

    def __hash__(self) -> int:
        return self._hash

    @_cached
    def _hash(self) -> int:
        return hash((self.nodes, self.inputs, self.results, self.reverse, self.live))

    @_cached
    def positions(self) -> dict[Role, list[int]]:
        """The inputs of each role."""
        return {role: [i for i, port in enumerate(self.inputs) if port.role is role] for role in Role}

    @_cached
    def carries(self) -> dict[int, int]:
        """For each carry, its position among the inputs and its position among the results."""
        leaving = [i for i, port in enumerate(self.results) if port.role is Role.CARRY]
        return dict(zip(self.positions[Role.CARRY], leaving, strict=True))

    def borrowing_as(self, original: "Scan", places: Sequence[tuple[int, int]]) -> "Scan":
        """For a scan that is launched in place of another. `places` pairs that one's inputs with its own."""
        borrowed = frozenset([own for source, own in places if source in original.borrowed])
        copied = frozenset([own for source, own in places if source in original.copied])
        return replace(self, borrowed=borrowed, copied=copied, apart=original.apart)

    def next_value(self, carry: int) -> int:
        """The node that the carry input takes at the next step."""
        return self.results[self.carries[carry]].node

    @_cached
    def result_dtypes(self) -> list[DType]:
        return [self.nodes[result.node].dtype for result in self.results]

    def result_shapes(self, steps: int, batch: int) -> list[Shape]:
        return [role.leading_axes(steps, batch) + self.nodes[terms[0]].shape for role, terms in self.results]
