"""What SRU and SRUpp share: a stack of cells, one a layer, in the `sru` package's layout."""

from __future__ import annotations  # Dynamo cannot evaluate those of nested functions.

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anyorder._functional.lengths import Lengths
from anyorder.nn._checks import check_is_tensor, check_rate, check_sizes, check_state
from anyorder.nn._driver import Device, Input, State, Timeline, arrange, run_layers, zero_padding
from anyorder.nn._ragged import States, buckets_for_cells, run_stack
from anyorder.nn._sru.cell_base import only_given


class SRUStackBase(nn.Module):
    rnn_lst: nn.ModuleList
    batch_first = False  # The `sru` package's modules, once converted, have no such attribute of their own.

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        num_layers: int,
        dropout: float,
        bidirectional: bool,
        layer_norm: bool,
        nn_rnn_compatible_return: bool,
        batch_first: bool,
    ) -> None:
        super().__init__()
        check_sizes(input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.num_directions = 2 if bidirectional else 1
        self.output_size = self.num_directions * hidden_size
        self.dropout = check_rate("dropout", float(dropout))  # The package takes False.
        self.bidirectional = bidirectional
        self.use_layer_norm = layer_norm
        self.nn_rnn_compatible_return = nn_rnn_compatible_return
        self.batch_first = batch_first

    def extra_repr(self) -> str:
        return "batch_first=True" if self.batch_first else ""

    def _cells(self) -> list[Any]:
        return list(self.rnn_lst)

    def _add_input_projection(self, wanted: bool, device: Device, dtype: torch.dtype | None) -> list[int]:
        """Returns the width of each layer's input."""
        self.input_to_hidden = None
        widths = [self.output_size] * self.num_layers
        if wanted and self.input_size != self.output_size:
            self.input_to_hidden = nn.Linear(self.input_size, self.output_size, False, device, dtype)
            return widths
        return [self.input_size, *widths[1:]]

    def _arrange(
        self, input: Input, lengths: Lengths | None, reset: Input | None, reset_state: Tensor | None
    ) -> Timeline:
        if isinstance(input, Tensor) and input.dim() != 3:
            axes = "batch, steps" if self.batch_first else "steps, batch"
            raise ValueError(
                f"input: expected 3-D, ({axes}, {self.input_size}), got shape {tuple(input.shape)}"
            )
        return arrange(
            input,
            self.input_size,
            self.batch_first,
            lengths,
            reset,
            reset_state,
            ValueError,
            may_be_empty=True,
        )

    def _run(
        self,
        timeline: Timeline,
        c0: Tensor | None,
        mask_pad: Tensor | None,
        reset_state: Tensor | None,
        keywords: Sequence[dict[str, Any]],
    ) -> tuple[Input, Tensor, list[Tensor]]:
        """The output, the final state and each layer's input. `keywords` has more arguments for each cell."""
        initial = self._states_by_layer("c0", c0, timeline.x)
        after_reset = self._states_by_layer("reset_state", reset_state, timeline.x)
        mask_pad = mask_pad if timeline.packed is None else None
        cells, layer_inputs = self._cells(), []

        def stack(timeline: Timeline, initial: States, after_reset: States) -> tuple[Tensor, list[State]]:
            x, live = timeline.x, timeline.live_except(mask_pad)
            padding = None if live is None else ~live
            if self.input_to_hidden is not None:
                x = self.input_to_hidden(zero_padding(x, live))

            def unit(index: int, x: Tensor, reverse: bool) -> tuple[Tensor, State]:
                layer_inputs.append(x)
                resets = only_given(reset=timeline.reset, reset_state=after_reset[index])
                h, c = cells[index](x, initial[index], mask_pad=padding, **resets, **keywords[index])
                return h, (c,)

            # A cell holds both directions.
            h, finals = run_layers(unit, x, self.num_layers, bidirectional=False)
            if self.use_layer_norm and cells[-1].normalize_after:
                h = zero_padding(h, timeline.live)
            return h, finals

        buckets = None
        if mask_pad is None and not any(keywords):  # Those hold tensors for the whole batch.
            modules = cells if self.input_to_hidden is None else [self.input_to_hidden, *cells]
            buckets = buckets_for_cells(timeline, modules, self.output_size)
        h, finals = run_stack(stack, timeline, buckets, initial, after_reset, is_shared=True)
        by_layer = [c for (c,) in finals]
        if self.nn_rnn_compatible_return and self.bidirectional:
            by_layer = [own for c in by_layer for own in c.chunk(2, -1)]
        return h, timeline.join(by_layer), layer_inputs

    def _states_by_layer(self, name: str, state: Tensor | None, x: Tensor) -> Sequence[Tensor | None]:
        """Takes (layers, B, output_size), and also the layout in which the final state is returned."""
        if state is None:
            return [None for _ in range(self.num_layers)]
        check_is_tensor(name, state)
        layers, batch = self.num_layers, x.shape[1]
        if self.nn_rnn_compatible_return and self.bidirectional and state.shape[-1:] != (self.output_size,):
            check_state(name, state, (2 * layers, batch, self.hidden_size), x, ValueError)
            state = state.unflatten(0, (layers, 2)).transpose(1, 2).flatten(2)
        check_state(name, state, (layers, batch, self.output_size), x, ValueError)
        return state.unbind(0)
