"""What every layer shares: the input's layout, padding, resets, depth, directions and dropout."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from anyorder._functional.lengths import Lengths, live_steps
from anyorder._lowering.devices import on_device
from anyorder._lowering.results import standalone
from anyorder.nn._checks import check_is_tensor, check_shape
from anyorder.nn._packing import Packing, outline_of, packing_of

Device = torch.device | str | int | None
Input = Tensor | PackedSequence
State = tuple[Tensor, ...]
# One direction of one layer: (its index, its input, whether time runs backwards) -> (output, final state).
Unit = Callable[[int, Tensor, bool], tuple[Tensor, State]]


class Timeline(NamedTuple):
    """A layer's input in time-major form, and the way back to the form it came in.

    Packed input is only outlined until `padded` is called: `x` has just its shape, and `live` is None.
    """

    x: Tensor  # (T, B, features)
    live: Tensor | None  # (T, B), false at padding
    reset: Tensor | None  # (T, B)
    batched: bool
    batch_first: bool
    packed: PackedSequence | None = None
    packing: Packing | None = None

    def padded(self) -> "Timeline":
        if self.packed is None or self.packing is not None:
            return self
        packing = packing_of(self.packed)
        x = packing.pad(self.packed.data)
        return Timeline(x, packing.live, self.reset, True, self.batch_first, self.packed, packing)

    # These two are methods, since Dynamo in PyTorch 2.10 cannot read a property of a named tuple.
    def is_ragged(self) -> bool:
        return self.live is not None or self.packed is not None

    def batch_axis(self) -> tuple[int, ...]:
        """The batch axis as the caller's states have it."""
        return (self.x.shape[1],) if self.batched else ()

    def restore(self, output: Tensor, is_shared: bool = False) -> Input:
        """Never a view. `is_shared` says that a user's hook or method may hold `output` too."""
        if self.packing is not None:
            return self.packing.pack(output)
        if self.batched and not self.batch_first:
            return output
        view = output.transpose(0, 1) if self.batched else output.squeeze(1)
        return view.clone() if is_shared else standalone(view)

    def time_major(self, name: str, mask: Input) -> Tensor:
        """A mask laid out like the input's first two axes, as (T, B) on the input's device."""
        if isinstance(mask, PackedSequence):
            mask = self._padded(name, mask)
        else:
            steps, batch = self.x.shape[:2]
            shape = (batch, steps) if self.batch_first else (steps, batch)
            check_shape(name, mask, shape if self.batched else (steps,), ValueError)
            mask = _to_time_major(mask, self.batched, self.batch_first)
        return on_device(mask, self.x.device)

    def live_except(self, mask_pad: Tensor | None) -> Tensor | None:
        """`live`, less the steps that `mask_pad` marks."""
        if mask_pad is None:
            return self.live
        unmasked = self.time_major("mask_pad", mask_pad) == 0
        return unmasked if self.live is None else unmasked & self.live

    def split(self, state: Tensor) -> Sequence[Tensor]:
        """A state of all units, (units, B, ...), as one (B, ...) tensor for each."""
        return (state if self.batched else state.unsqueeze(1)).unbind(0)

    def join(self, states: Sequence[Tensor]) -> Tensor:
        # A copy even of one state, since truncated backpropagation calls detach_(), which views refuse.
        return torch.stack(tuple(states)) if self.batched else torch.cat(tuple(states))

    def _padded(self, name: str, mask: PackedSequence) -> Tensor:
        if self.packed is None or not torch.equal(mask.batch_sizes, self.packed.batch_sizes):
            raise ValueError(f"{name}: a packed mask needs an input that is packed with the same lengths")
        check_shape(f"{name}.data", mask.data, self.packed.data.shape[:1], ValueError)
        return packing_of(mask).pad(mask.data)


def arrange(
    input: Input,
    input_size: int,
    batch_first: bool,
    lengths: Lengths | None,
    reset: Input | None,
    reset_state: object,
    width_error: type[Exception] = RuntimeError,
    may_be_empty: bool = False,
) -> Timeline:
    """Checks a layer's input and masks. The exception types are torch.nn's."""
    live, packed = None, None
    if isinstance(input, PackedSequence):
        if lengths is not None:
            raise ValueError("lengths: expected None, since a PackedSequence has its own lengths")
        if input.data.dim() != 2:
            raise width_error(f"input: expected 2-D packed data, got shape {tuple(input.data.shape)}")
        x, packed, batched = outline_of(input), input, True
    else:
        check_is_tensor("input", input)
        if input.dim() not in (2, 3):
            raise ValueError(
                f"input: expected 2-D or 3-D, got {input.dim()}-D, of shape {tuple(input.shape)}"
            )
        batched = input.dim() == 3
        x = _to_time_major(input, batched, batch_first)
    steps, batch, width = x.shape
    if width != input_size:
        raise width_error(f"input: expected a last axis of input_size, {input_size}, got {width}")
    if lengths is not None:
        live = live_steps(lengths, steps, batch if batched else None, x.device)
    elif steps == 0 and not may_be_empty:
        raise RuntimeError("input: expected at least 1 step, got 0")
    timeline = Timeline(x, live, None, batched, batch_first, packed)
    if reset is not None:
        return Timeline(x, live, timeline.time_major("reset", reset), batched, batch_first, packed)
    if reset_state is not None:
        raise ValueError("reset_state: expected None, since no reset mask was given")
    return timeline


def run_layers(
    unit: Unit, x: Tensor, num_layers: int, bidirectional: bool, dropout: float = 0.0
) -> tuple[Tensor, list[State]]:
    """The top layer's output, and each unit's final state. Units are numbered by layer, then direction."""
    finals: list[State] = []
    for layer in range(num_layers):
        if layer and dropout:
            x = F.dropout(x, dropout)
        output, final = unit(len(finals), x, False)
        finals.append(final)
        if bidirectional:
            backwards, final = unit(len(finals), x, True)
            finals.append(final)
            output = torch.cat((output, backwards), -1)
        x = output
    return x, finals


def dropout_mask(like: Tensor, shape: Sequence[int], rate: float) -> Tensor:
    """0 with probability `rate`, and otherwise the value that keeps the mean at 1."""
    return F.dropout(like.new_ones(shape), rate)


def zero_padding(x: Tensor, live: Tensor | None) -> Tensor:
    """For work outside a scan, where a NaN in the padding would reach the gradients of the weights."""
    return x if live is None else torch.where(live.unsqueeze(-1), x, 0)


def _to_time_major(tensor: Tensor, batched: bool, batch_first: bool) -> Tensor:
    if not batched:
        return tensor.unsqueeze(1)
    return tensor.transpose(0, 1) if batch_first else tensor
