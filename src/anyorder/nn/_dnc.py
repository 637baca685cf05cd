"""`DNC`: a controller and the memory of `_dnc_memory.py`, as one step of `anyorder.scan`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from anyorder._functional.lengths import Lengths
from anyorder._functional.options import with_plain_options
from anyorder._functional.scan import scan
from anyorder._tracing.trees import describe
from anyorder.nn._checks import check_device, check_dtype, check_is_tensor, check_sizes, check_state
from anyorder.nn._dnc_memory import DNCState, access, interface_sizes, parse_interface
from anyorder.nn._driver import Device, Input, Timeline, arrange


class DNCWeightings(NamedTuple):
    """Where a `DNC` read and wrote at every step. The leading axes are laid out like the output's.

    Attributes:
        read: (T, B, read heads, slots).
        write: (T, B, slots).
    """

    read: Input
    write: Input


# Each controller's class, and how many tensors its state has.
_CONTROLLERS: dict[str, tuple[Callable[..., nn.Module], int]] = {
    "lstm": (nn.LSTMCell, 2),
    "gru": (nn.GRUCell, 1),
    "feedforward": (nn.Linear, 0),
}


class DNC(nn.Module):
    """The Differentiable Neural Computer (Graves et al., 2016), fused at every order of derivative.

    At each step a controller sees the input and the last reads, writes to a memory and reads from it. The
    output is a linear map of the controller's output and the new reads. No gradient is cut anywhere.

    Args:
        input_size: The input's width.
        hidden_size: The controller's width.
        memory_slots: The number of slots in a fresh memory. No weight depends on it, so it may be changed.
        slot_size: The width of a slot.
        read_heads: How many slots can be read at each step. There is one write head.
        controller: "lstm", "gru", or "feedforward" for a layer of tanh units, which has no state.
        output_size: The output's width, by default `input_size`.
        batch_first: Whether input, output, masks and weightings have the batch as their first axis.
    """

    @with_plain_options
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        memory_slots: int,
        slot_size: int,
        read_heads: int,
        controller: Literal["lstm", "gru", "feedforward"] = "lstm",
        output_size: int | None = None,
        batch_first: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        output_size = input_size if output_size is None else output_size
        check_sizes(input_size=input_size, hidden_size=hidden_size, output_size=output_size)
        check_sizes(memory_slots=memory_slots, slot_size=slot_size, read_heads=read_heads)
        if not isinstance(controller, str) or controller not in _CONTROLLERS:
            raise ValueError(f"controller: expected one of {list(_CONTROLLERS)}, got {controller!r}")
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.memory_slots = memory_slots
        self.slot_size = slot_size
        self.read_heads = read_heads
        self.controller_type = controller
        self.output_size = output_size
        self.batch_first = batch_first
        reads = read_heads * slot_size
        placing: dict[str, Any] = {"device": device, "dtype": dtype}
        self.controller = _CONTROLLERS[controller][0](input_size + reads, hidden_size, **placing)
        self.interface = nn.Linear(hidden_size, sum(interface_sizes(read_heads, slot_size)), **placing)
        self.output = nn.Linear(hidden_size + reads, output_size, **placing)

    def initial_state(self, batch: int | None, *, memory_slots: int | None = None) -> DNCState:
        """The state of an empty memory, all zeros. For unbatched input, `batch` is None."""
        if batch is not None and batch < 0:
            raise ValueError(f"batch: expected None, or zero or more rows, got {batch}")
        slots = self.memory_slots if memory_slots is None else memory_slots
        like = next(self.parameters(), torch.empty(0, dtype=torch.float32))  # Quantisation leaves none.
        return self._zeros(like, () if batch is None else (batch,), slots)

    def forward(
        self,
        input: Input,
        state: DNCState | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Input | None = None,
        reset_state: DNCState | None = None,
        return_weightings: bool = False,
    ) -> Any:
        """Returns `(output, state)`, or `(output, state, weightings)` with `return_weightings`.

        Args:
            input: (T, B, input_size), or (B, T, input_size) with `batch_first`; (T, input_size) for one
                sequence; or a PackedSequence.
            state: That of an earlier call or of `initial_state`, with any number of slots. By default the
                memory is empty and has `memory_slots`.
            lengths: How many steps of each row are real. Padding is never read, its outputs and weightings
                are zero, and the final state is that at the row's own end.
            reset: A 0/1 mask laid out like the input's first two axes. Before a marked step the row's state,
                memory included, returns to `reset_state`.
            reset_state: Shaped like `state`, and zero by default.
            return_weightings: Also return the `DNCWeightings` of all steps.
        """
        timeline = arrange(input, self.input_size, self.batch_first, lengths, reset, reset_state).padded()
        x, live = timeline.x, timeline.live
        for weight in self.output.parameters():
            check_dtype("input", x, weight, ValueError)
            check_device("input", x, weight)
        if state is None:
            state = self._zeros(x, (x.shape[1],), self.memory_slots)
        else:
            state = self._checked("state", state, timeline, None)
        if reset_state is not None:
            reset_state = self._checked("reset_state", reset_state, timeline, state.memory.shape[1])

        state, (output, *weightings) = scan(
            partial(self._step, with_weightings=return_weightings),
            state,
            x,
            lengths=None if live is None else live.sum(0),
            reset=timeline.reset,
            reset_state=reset_state,
        )
        if not timeline.batched:
            state = _state_of([part.squeeze(0).clone() for part in (*state.controller, *state[1:])])
        if return_weightings:
            return timeline.restore(output), state, DNCWeightings(*map(timeline.restore, weightings))
        return timeline.restore(output), state

    def extra_repr(self) -> str:
        options = ("memory_slots", "slot_size", "read_heads", "output_size", "batch_first")
        shown = [f"{name}={getattr(self, name)}" for name in options if getattr(self, name)]
        return ", ".join([f"{self.input_size}, {self.hidden_size}", *shown])

    def _step(self, state: DNCState, x: Tensor, with_weightings: bool) -> tuple[DNCState, tuple[Tensor, ...]]:
        hidden, controller = self._control(torch.cat([x, state.read_vectors.flatten(1)], 1), state.controller)
        interface = parse_interface(self.interface(hidden), self.read_heads, self.slot_size)
        state = access(state, interface)._replace(controller=controller)
        y = self.output(torch.cat([hidden, state.read_vectors.flatten(1)], 1))
        return state, (y, state.read_weights, state.write_weights) if with_weightings else (y,)

    def _control(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The controller's output, and its next state."""
        if self.controller_type == "lstm":
            h, c = self.controller(x, state)
            return h, (h, c)
        if self.controller_type == "gru":
            h = self.controller(x, *state)
            return h, (h,)
        return self.controller(x).tanh(), ()

    def _shapes(self, slots: int) -> list[tuple[int, ...]]:
        """Of one row's state: the controller's tensors, and then the other fields."""
        check_sizes(memory_slots=slots)
        heads, width = self.read_heads, self.slot_size
        controller = [(self.hidden_size,)] * _CONTROLLERS[self.controller_type][1]
        memory = [
            (slots, width),
            (slots,),
            (slots,),
            (slots, slots),
            (slots,),
            (heads, slots),
            (heads, width),
        ]
        return [*controller, *memory]

    def _zeros(self, like: Tensor, batch: Sequence[int], slots: int) -> DNCState:
        return _state_of([like.new_zeros((*batch, *shape)) for shape in self._shapes(slots)])

    def _checked(self, name: str, state: Any, timeline: Timeline, slots: int | None) -> DNCState:
        """The caller's state, with a batch axis. Unless `slots` is given, its memory sets their number."""
        if not isinstance(state, (tuple, list)) or len(state) != len(DNCState._fields):
            raise TypeError(f"{name}: expected a DNCState, got {describe(state)}")
        controller, memory, *others = state
        count = _CONTROLLERS[self.controller_type][1]
        if not isinstance(controller, (tuple, list)) or len(controller) != count:
            raise TypeError(
                f"{name}.controller: expected a tuple of {count} for the {self.controller_type} controller, "
                f"got {describe(controller)}"
            )
        if slots is None:
            check_is_tensor(f"{name}.memory", memory)
            slots = memory.shape[-2] if memory.dim() > 1 else self.memory_slots
        fields = [*[f"controller[{i}]" for i in range(count)], *DNCState._fields[1:]]
        parts = [*controller, memory, *others]
        for field, part, shape in zip(fields, parts, self._shapes(slots), strict=True):
            check_state(f"{name}.{field}", part, (*timeline.batch_axis(), *shape), timeline.x, RuntimeError)
        return _state_of(parts if timeline.batched else [part.unsqueeze(0) for part in parts])


def _state_of(parts: Sequence[Tensor]) -> DNCState:
    """`parts` are the controller's tensors, and then the other fields."""
    count = len(parts) - len(DNCState._fields[1:])
    return DNCState(tuple(parts[:count]), *parts[count:])
