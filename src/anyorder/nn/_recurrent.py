"""`Recurrent`: makes a layer of any cell, by running it under `anyorder.scan`."""

from __future__ import annotations  # Dynamo cannot evaluate those of nested functions.

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anyorder._functional.lengths import Lengths
from anyorder._functional.options import with_plain_options
from anyorder._functional.scan import scan
from anyorder.nn._cell_step import Advance, as_step, calling, with_mask, with_own_start, with_zoneout
from anyorder.nn._checks import check_device, check_dtype, check_rate, check_sizes, check_state
from anyorder.nn._driver import Device, Input, State, Timeline, arrange, dropout_mask, run_layers
from anyorder.nn._ragged import States, buckets_for_cells, run_stack
from anyorder.nn._state_layout import StateLayout, discover_layout, layout_of, members_of


class Recurrent(nn.Module):
    """A layer made of your own cell, fused at every order of derivative.

    The protocol is that of torch's cells. `cell(x, state)` takes a (B, features) input and returns the new
    state: a tensor, or a tuple whose first member is the output. A cell may define `initial_state(batch)`.
    Otherwise it is tried once here, to learn the shape of its state.

    Args:
        make_cell: Called as `make_cell(input_size, hidden_size)` for each layer and direction.
        input_size: The input's width.
        hidden_size: The width of the output in each direction.
        num_layers: How many layers.
        batch_first: Whether input, output and masks have the batch as their first axis.
        dropout: Dropout between layers.
        bidirectional: Whether each layer has a second cell that runs backwards in time.
        zoneout: The probability that a unit keeps its old value at a step (Krueger et al., 2017), or one for
            each member of the state. In eval mode, old and new values are mixed in that proportion.
        recurrent_dropout: Dropout on the output that is fed back, with one mask for each sequence (Gal and
            Ghahramani, 2016). A cell whose `forward` has a `recurrent_mask` argument applies the mask itself.
    """

    _trial_failures = ""  # What a cell raised, if it took none of the states that it was tried with.

    @with_plain_options
    def __init__(
        self,
        make_cell: Callable[[int, int], nn.Module],
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        zoneout: float | Sequence[float] = 0.0,
        recurrent_dropout: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        if not callable(make_cell) or isinstance(make_cell, nn.Module):
            raise TypeError(
                "make_cell: expected a class or function that makes a cell, as in "
                f"Recurrent(torch.nn.GRUCell, 8, 16), got an instance of {type(make_cell).__name__}"
            )
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.batch_first = batch_first
        self.dropout = check_rate("dropout", dropout)
        self.bidirectional = bidirectional
        self.recurrent_dropout = check_rate("recurrent_dropout", recurrent_dropout)
        self.zoneout: float | tuple[float, ...] = (
            tuple([check_rate("zoneout", rate) for rate in zoneout])
            if isinstance(zoneout, Sequence)
            else check_rate("zoneout", zoneout)
        )
        self.cells = nn.ModuleList()
        self._layouts: list[StateLayout | None] = []
        self._applies_mask: list[bool] = []
        directions, width = 2 if bidirectional else 1, input_size
        for _ in range(num_layers):
            for _ in range(directions):
                cell = _built(make_cell, width, hidden_size, device)
                if not isinstance(cell, nn.Module):
                    raise TypeError(f"make_cell: expected it to return a Module, got {type(cell).__name__}")
                self.cells.append(cell.to(device=device, dtype=dtype))
                layout = discover_layout(cell, width, hidden_size)
                if isinstance(layout, str):
                    self._trial_failures = layout
                self._layouts.append(None if isinstance(layout, str) else layout)
                self._applies_mask.append("recurrent_mask" in inspect.signature(cell.forward).parameters)
            width = directions * (hidden_size if isinstance(layout, str) else layout.shapes[0][-1])

    def forward(
        self,
        input: Input,
        hx: Any = None,
        *,
        lengths: Lengths | None = None,
        reset: Input | None = None,
        reset_state: Any = None,
    ) -> tuple[Any, Any]:
        """Returns `(output, final_state)`. The arguments are those of `anyorder.nn.LSTM.forward`.

        A state is structured like the cell's, and each member is (layers · directions, B, ...). A member
        whose shape differs between layers is a list with one (B, ...) tensor for each cell.
        """
        timeline = arrange(input, self.input_size, self.batch_first, lengths, reset, reset_state)
        weight = next(self.parameters(), None)
        if weight is not None:
            check_dtype("input", timeline.x, weight, ValueError)
            check_device("input", timeline.x, weight)
        layouts = [layout or self._layout_from_hx(hx, timeline) for layout in self._layouts]
        initial = _states_by_cell("hx", hx, timeline, layouts)
        after_reset = _states_by_cell("reset_state", reset_state, timeline, layouts)
        rates = self._zoneout_rates(len(layouts[0].shapes))

        def unit(
            timeline: Timeline, initial: States, after_reset: States, index: int, x: Tensor, reverse: bool
        ) -> tuple[Tensor, State]:
            cell, layout, batch = self.cells[index], layouts[index], x.shape[1]
            advance = self._call_of(index, layout, x)
            state, restart = initial[index], after_reset[index]
            if state is None and hasattr(cell, "initial_state"):
                state = members_of(cell.initial_state(batch))  # type: ignore[operator]
                state = tuple([member.to(layout.typed(i, x)) for i, member in enumerate(state)])
            elif state is None:
                state = layout.zeros(x, batch)
                if layout.starts_itself and _rows_start_together(timeline, x, reverse):
                    first: Advance = partial(_from_none, advance)
                    if any(rates):
                        first, advance = [with_zoneout(f, rates, self.training) for f in (first, advance)]
                    return _first_then_rest(first, advance, state, x, timeline.live, reverse)
                if layout.starts_itself:
                    advance = with_own_start(advance)
                    if timeline.reset is not None:
                        restart = (*(restart or state), x.new_ones(batch, 1))
                    state = (*state, x.new_zeros(batch, 1))
            if any(rates):
                advance = with_zoneout(advance, rates, self.training)
            final, output = scan(
                as_step(advance),
                state,
                x,
                reverse=reverse,
                lengths=None if timeline.live is None else timeline.live.sum(0),
                reset=timeline.reset,
                reset_state=restart,
            )
            return output, final[: len(layout.shapes)]

        def stack(timeline: Timeline, initial: States, after_reset: States) -> tuple[Tensor, list[State]]:
            units = partial(unit, timeline, initial, after_reset)
            dropout = self.dropout if self.training else 0.0
            return run_layers(units, timeline.x, self.num_layers, self.bidirectional, dropout)

        buckets = buckets_for_cells(timeline, self.cells, self.hidden_size)
        output, finals = run_stack(stack, timeline, buckets, initial, after_reset)
        state = [_join(member, timeline) for member in zip(*finals, strict=True)]
        return output, layouts[0].build(state)

    def extra_repr(self) -> str:
        options = ("batch_first", "dropout", "bidirectional", "zoneout", "recurrent_dropout")
        shown = [f"{name}={getattr(self, name)}" for name in options if getattr(self, name)]
        return ", ".join([f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}", *shown])

    def _call_of(self, index: int, layout: StateLayout, x: Tensor) -> Advance:
        """The cell at `index`, with a fresh recurrent mask for this sequence."""
        cell = self.cells[index]
        if not (self.training and self.recurrent_dropout):
            return calling(cell, layout)
        mask = dropout_mask(x, (x.shape[1], *layout.shapes[0]), self.recurrent_dropout)
        if self._applies_mask[index]:
            return calling(partial(cell, recurrent_mask=mask), layout)
        return with_mask(calling(cell, layout), mask)

    def _zoneout_rates(self, members: int) -> tuple[float, ...]:
        rates = self.zoneout if isinstance(self.zoneout, tuple) else (self.zoneout,) * members
        if len(rates) != members:
            raise ValueError(
                f"zoneout: expected a rate for each of {members} members of the state, got {rates}"
            )
        return rates

    def _layout_from_hx(self, hx: Any, timeline: Timeline) -> StateLayout:
        if hx is None:
            raise ValueError(
                "hx: expected an initial state, since the cell raised an error with each state that it was "
                f"tried with. Pass hx, or define the cell's initial_state(batch).\n{self._trial_failures}"
            )
        layout = layout_of(hx, "hx")
        return layout._replace(shapes=tuple([shape[len(timeline.batch_axis()) :] for shape in layout.shapes]))


def _states_by_cell(
    name: str, state: Any, timeline: Timeline, layouts: Sequence[StateLayout]
) -> Sequence[State | None]:
    if state is None:
        return [None] * len(layouts)
    count, bare = len(layouts[0].shapes), layouts[0].container is None
    if not bare and not (isinstance(state, (tuple, list)) and len(state) == count):
        found = f"{len(state)} members" if isinstance(state, (tuple, list)) else type(state).__name__
        raise RuntimeError(f"{name}: expected a tuple of {count} tensors, like the cell's state, got {found}")
    by_member = [
        _split(name if bare else f"{name}[{i}]", member, i, timeline, layouts)
        for i, member in enumerate((state,) if bare else state)
    ]
    return list(zip(*by_member, strict=True))


def _split(
    name: str, member: Any, position: int, timeline: Timeline, layouts: Sequence[StateLayout]
) -> Sequence[Tensor]:
    """One member of the state, as a (B, ...) tensor for each cell."""
    shapes, like = [layout.shapes[position] for layout in layouts], layouts[0].typed(position, timeline.x)
    if all(shape == shapes[0] for shape in shapes):
        check_state(name, member, (len(shapes), *timeline.batch_axis(), *shapes[0]), like, RuntimeError)
        return timeline.split(member)
    if not isinstance(member, (tuple, list)) or len(member) != len(shapes):
        raise RuntimeError(f"{name}: expected a list of {len(shapes)} tensors, with feature shapes {shapes}")
    for i, (own, shape) in enumerate(zip(member, shapes, strict=True)):
        check_state(f"{name}[{i}]", own, (*timeline.batch_axis(), *shape), like, RuntimeError)
    return member if timeline.batched else [own.unsqueeze(0) for own in member]


def _join(member: Sequence[Tensor], timeline: Timeline) -> Tensor | list[Tensor]:
    if all(own.shape == member[0].shape for own in member):
        return timeline.join(member)
    return [own if timeline.batched else own.squeeze(0).clone() for own in member]


def _built(make_cell: Callable[[int, int], nn.Module], width: int, hidden: int, device: Device) -> nn.Module:
    """`skip_init` asks for the meta device. A user's cell may hold tensors that would never leave it."""
    maker = getattr(make_cell, "func", make_cell)
    is_known = str(getattr(maker, "__module__", "")).partition(".")[0] in ("torch", "anyorder")
    if not is_known or str(device) != "meta":
        return make_cell(width, hidden)
    with torch.device("meta"):
        return make_cell(width, hidden)


def _rows_start_together(timeline: Timeline, x: Tensor, reverse: bool) -> bool:
    """A captured graph must also serve a single step, so it cannot set the first apart."""
    is_captured = torch.compiler.is_compiling() or isinstance(x.shape[0], torch.SymInt)
    is_staggered = reverse and timeline.live is not None
    return not is_staggered and timeline.reset is None and not is_captured and len(x) > 0


def _from_none(advance: Advance, state: State, x: Tensor) -> State:
    return advance(None, x)


def _first_then_rest(
    first: Advance, later: Advance, state: State, x: Tensor, live: Tensor | None, reverse: bool
) -> tuple[Tensor, State]:
    """The cell runs once a step, as its hooks and its running statistics expect."""
    lengths = (None, None) if live is None else (live[:1].sum(0), live[1:].sum(0))
    state, head = scan(as_step(first), state, x[-1:] if reverse else x[:1], lengths=lengths[0])
    if len(x) == 1:
        return head, state
    state, tail = scan(
        as_step(later), state, x[:-1] if reverse else x[1:], reverse=reverse, lengths=lengths[1]
    )
    return torch.cat([tail, head] if reverse else [head, tail]), state
