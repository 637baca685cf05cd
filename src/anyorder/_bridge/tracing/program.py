"""Closes a tape into a scan, with its padding and resets, and gathers that scan's operands."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from anyorder._bridge.tracing.symbols import Builder, Context, Kind, Port, Spec, Symbol
from anyorder._bridge.tracing.tape import Tape, replay
from anyorder._ir.graph import Value
from anyorder._ir.ops import Op
from anyorder._ir.scan import Role, Scan

# Origins of operands that are not on the tape. The caller gives the first two, and `operands` makes the rest.
LIVE, RESET, NO_RESET_PENDING = "live", "reset", "no reset pending"
_DRAWS = {"uniform": torch.rand, "normal": torch.randn}


class Trace(NamedTuple):
    """A recorded step. Its first slots are the carries."""

    tape: Tape
    context: Context
    next_carries: tuple[int, ...]
    outputs: tuple[int, ...]
    is_one_step: bool = False  # Then no result has an axis of time.


class Looping(NamedTuple):
    """How the step is run over time."""

    reverse: bool = False
    padded: bool = False
    resets: bool = False
    # Where each carry's state after a reset comes from. Empty if they return to zero.
    reset_origins: tuple[str, ...] = ()


class Program(NamedTuple):
    """The scan's results start with the trace's carries and then its outputs."""

    scan: Scan
    ports: tuple[Port, ...]
    index_limits: Mapping[int, int]
    dtype: torch.dtype  # Wide enough for every tensor of the step.

    def operands(
        self, given: Mapping[Any, Any], steps: int, batch: int, dtype: torch.dtype, device: torch.device
    ) -> list[torch.Tensor | None]:
        """`given` holds a tensor for each origin on the tape and each mask. Random numbers are drawn here."""
        operands = []
        for (origin, permutation, shape), port in zip(self.ports, self.scan.inputs, strict=True):
            if origin in given:
                operand = given[origin]
                operand = operand if permutation is None else operand.permute(permutation)
                if shape is not None and port.role is Role.ROW:
                    shape = (batch, *shape[1:])
                operands.append(operand if shape is None else operand.reshape(shape))
            elif origin == NO_RESET_PENDING:
                operands.append(None)
            elif origin == "positions":
                operands.append(torch.arange(port.shape[0], dtype=dtype, device=device))
            else:
                operands.append(_DRAWS[str(origin)]((steps, batch, *port.shape), dtype=dtype, device=device))
        return operands


@lru_cache(maxsize=256)
def assemble(trace: Trace, looping: Looping) -> Program:
    builder = Builder(trace.context)
    graph, count = builder.graph, len(trace.next_carries)
    symbols: list[Symbol] = []
    for entry in trace.tape[:count]:
        replay(entry, symbols, builder)
    entering = list(symbols)
    extra_results = _apply_resets(symbols, builder, looping) if looping.resets else []
    for entry in trace.tape[count:]:
        replay(entry, symbols, builder)

    carries = [
        symbols[slot].per_row(old.axis) for slot, old in zip(trace.next_carries, entering, strict=True)
    ]
    outputs = [
        symbols[slot].per_row(output_axis(symbols[slot].spec, trace.context)) for slot in trace.outputs
    ]
    carry_role, output_role = (Role.ROW, Role.ROW) if trace.is_one_step else (Role.CARRY, Role.SEQUENCE)
    live = builder.input(Port(LIVE), Role.SEQUENCE, ()) if looping.padded else None
    scan = graph.finish(
        [(carry_role, value) for value in carries]
        + [(output_role, value) for value in outputs]
        + [(Role.CARRY, value) for value in extra_results],
        reverse=looping.reverse,
        live=live,
        keep_subnormals=any(node.op is Op.RECUR for node in graph.nodes),
    )
    dtypes = {trace.context.dtype, *[symbol.dtype for symbol in symbols if symbol.rank]}
    dtype = torch.float64 if torch.float64 in dtypes else torch.float32
    return Program(scan, tuple(builder.ports), builder.index_limits, dtype)


def output_axis(spec: Spec, context: Context) -> int | None:
    """The batch axis of an output. A tensor from outside is taken to have one if it can."""
    if spec.kind is Kind.CAPTURED and context.batch > 1 and spec.shape[:1] == (context.batch,):
        return 0
    return spec.axis


def _apply_resets(carries: list[Symbol], builder: Builder, looping: Looping) -> list[Value]:
    """Replaces each carry by its value after a reset. Returns the next values of the carries that it adds."""
    marked = resets_now = builder.input(Port(RESET), Role.SEQUENCE, ())
    if looping.reverse:
        # Backwards, the boundary comes after the marked step, so the mark is carried to the next live one.
        resets_now = builder.input(Port(NO_RESET_PENDING), Role.CARRY, ())
    for position, carry in enumerate(carries):
        origin = looping.reset_origins[position] if looping.reset_origins else None
        fresh = 0 if origin is None else builder.input(Port(origin), Role.ROW, carry.value.shape)
        carries[position] = carry.holding(resets_now.where(fresh, carry.value))
    return [marked] if looping.reverse else []


def reset_origins(count: int) -> tuple[str, ...]:
    return tuple([f"reset state {position}" for position in range(count)])


def mask_operand(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A mask of any dtype as zeros and ones."""
    return (mask if mask.dtype is torch.bool else mask != 0).to(dtype)


def number_operand(number: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A Python number, or a compiler's symbol for one, as a tensor."""
    if isinstance(number, (torch.SymInt, torch.SymFloat)):
        one: Any = torch.ones((), dtype=dtype, device=device)
        free: torch.Tensor = one * number  # The form that compilers leave free.
        return free
    return torch.full((), float(number), dtype=dtype, device=device)
