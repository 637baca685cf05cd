"""RNN, GRU and LSTM. They inherit their constructors, so parameters and their first values are torch.nn's."""

from __future__ import annotations  # Dynamo cannot evaluate those of nested functions.

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from anyorder import _torch
from anyorder._bridge.capture import exporting_to_onnx, refuse_torchscript
from anyorder._bridge.warm import recall
from anyorder._functional.equations import Repeat, run_equations
from anyorder._functional.lengths import Lengths
from anyorder._functional.native import may_be_native
from anyorder._lowering.results import standalone
from anyorder._torch import never_compile_alone
from anyorder.nn._adapters.autocast import stock_dtypes
from anyorder.nn._adapters.onnx import has_onnx_operator, run_as_onnx
from anyorder.nn._adapters.opacus import OpacusAware
from anyorder.nn._checks import check_device, check_dtype, check_state
from anyorder.nn._driver import Input, State, Timeline, arrange, run_layers
from anyorder.nn._equations import EQUATIONS
from anyorder.nn._native.route import move_into_blocks, try_native
from anyorder.nn._ragged import States, buckets_for, run_stack
from anyorder.nn._repeats import may_repeat, remember

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


class _FusedLayer(OpacusAware, nn.RNNBase):
    """Holds no state of its own, so that `convert` need only change a stock layer's class.

    Its helpers are functions, since methods could clash with the attributes of a user's subclass.
    """

    if not TYPE_CHECKING:  # A type checker keeps torch.nn's overloads.

        def __init__(self, *args, device=None, **kwargs):
            # `skip_init` looks for this argument by name.
            super().__init__(*args, **kwargs, **({} if device is None else {"device": device}))

    @property
    def _flat_weights(self) -> list[Any]:
        """torch.nn stores this list, which goes stale or keeps graphs alive when weights are swapped."""
        return [getattr(self, name, None) for name in _torch.weight_names_of(self)]

    @_flat_weights.setter
    def _flat_weights(self, weights: list[Any]) -> None:
        """Ignores torch.nn's attempts to store it."""

    def flatten_parameters(self) -> None:
        """Puts the parameters where cuDNN reads them, to spare each call a copy. Else does nothing."""
        move_into_blocks(self, mode_of(self))

    def forward(
        self,
        input: Input,
        hx: Any = None,
        *,
        lengths: Lengths | None = None,
        reset: Input | None = None,
        reset_state: Any = None,
    ) -> tuple[Any, Any]:
        """Returns `(output, final_state)`, as the torch.nn layer does.

        Args:
            input: (T, B, input_size), or (B, T, input_size) with `batch_first`; (T, input_size) for one
                sequence; or a PackedSequence.
            hx: The initial state, zero by default: (layers · directions, B, width), or a pair for LSTM.
            lengths: How many steps of each row are real. Padding is never read and its outputs are zero. The
                final state is that at the row's own end, and an empty row keeps its initial state.
            reset: A 0/1 mask laid out like the input's first two axes. Before a marked step the row's state
                returns to `reset_state`. The reverse direction is cut at the same boundaries.
            reset_state: Shaped like `hx`, and zero by default.
        """
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            if lengths is not None or reset is not None or reset_state is not None:
                refuse_torchscript(f"{type(self).__name__} with lengths= or reset=")
            # TorchScript and the older ONNX exporter know torch.nn's op.
            return super().forward(input, hx)  # type: ignore[no-any-return]
        return _run(self, input, hx, lengths, reset, reset_state)


class RNN(_FusedLayer, nn.RNN):
    """`torch.nn.RNN`, fused at every order of derivative. `forward` also takes lengths and resets."""


class GRU(_FusedLayer, nn.GRU):
    """`torch.nn.GRU`, fused at every order of derivative. `forward` also takes lengths and resets."""


class LSTM(_FusedLayer, nn.LSTM):
    """`torch.nn.LSTM`, fused at every order of derivative. `forward` also takes lengths and resets."""


# Without `allow_rnn`, Dynamo gives up on `forward`, and would then compile scraps of what this calls.
@never_compile_alone
def _run(
    layer: _FusedLayer, input: Input, hx: Any, lengths: Lengths | None, reset: Input | None, reset_state: Any
) -> tuple[Any, Any]:
    # By name, and once a call: hooks, parametrisations and functional_call all replace attributes.
    names, mode, key = _names_of_weights(layer), mode_of(layer), None
    directions = ("", "_reverse") if layer.bidirectional else ("",)
    flat = [
        getattr(layer, f"{name}_l{depth}{end}")
        for depth in range(layer.num_layers)
        for end in directions
        for name in names
    ]
    is_whole = type(input) is Tensor and lengths is None and reset is None and reset_state is None
    if may_repeat(layer) and is_whole and not may_be_native(input):  # type: ignore[arg-type]
        members = () if hx is None else hx if type(hx) is tuple else (hx,)
        key = id(layer), type(hx) is tuple, len(members), len(flat), torch.is_grad_enabled()
        tensors = [*members, input, *flat]
        known = recall(key, tensors)
        if known and known[0] == (mode, _settings_of(layer)):  # NumPy's values would not do as keys.
            return _repeat(layer, known[1], input, members, flat)
    timeline = arrange(input, layer.input_size, layer.batch_first, lengths, reset, reset_state)
    weights: list[dict[str, Any]] = [
        dict.fromkeys(_WEIGHTS) | dict(zip(names, flat[start:], strict=False))
        for start in range(0, len(flat), len(names))
    ]
    check_dtype("input", timeline.x, weights[0]["weight_ih"], ValueError)
    check_device("input", timeline.x, weights[0]["weight_ih"])
    is_lstm = mode == "LSTM"
    hidden = (int(layer.hidden_size),)
    shapes = ((int(layer.proj_size or layer.hidden_size),), hidden) if is_lstm else (hidden,)
    initial = _states_by_unit("hx", hx, timeline, len(weights), shapes)
    after_reset = _states_by_unit("reset_state", reset_state, timeline, len(weights), shapes)
    step, settings = EQUATIONS[mode]
    opacus = layer._active_opacus()
    run: Callable[..., Any] = run_equations if opacus is None else opacus.run_equations
    if exporting_to_onnx() and has_onnx_operator(weights[0], timeline.reset):
        run = partial(run_as_onnx, mode)
    dtypes = stock_dtypes(mode, timeline, hx, bool(layer.proj_size))
    if run is run_equations and reset is None and may_be_native(timeline.x):
        native = try_native(layer, mode, timeline, lengths, hx, weights, dtypes)
        if native is not None:
            return native[0], native[1] if is_lstm else native[1][0]

    repeats: list[Repeat] = []
    if key and timeline.batched and run is run_equations:
        run = partial(run_equations, repeats=repeats)

    def unit(
        timeline: Timeline, initial: States, after_reset: States, index: int, x: Tensor, reverse: bool
    ) -> tuple[Tensor, State]:
        final, (output,) = run(
            step,
            initial[index],
            (x,),
            weights[index],
            state_shapes=shapes,
            settings=settings,
            reverse=reverse,
            live=timeline.live,
            reset=timeline.reset,
            reset_state=after_reset[index],
        )
        return output, final

    def stack(timeline: Timeline, initial: States, after_reset: States) -> tuple[Tensor, list[State]]:
        units = partial(unit, timeline, initial, after_reset)
        dropout = layer.dropout if layer.training else 0.0
        output, finals = run_layers(units, timeline.x, layer.num_layers, layer.bidirectional, dropout)
        return output if dtypes is None else output.to(dtypes[0]), finals

    buckets = None
    if timeline.is_ragged() and opacus is None:  # Opacus expects one call, with the whole batch.
        buckets = buckets_for(timeline, [w for own in weights for w in own.values()], len(weights), hidden[0])
    output, finals = run_stack(stack, timeline, buckets, initial, after_reset)
    state = tuple([timeline.join(member) for member in zip(*finals, strict=True)])
    if len(repeats) == len(weights):
        remember(key, tensors, ((mode, _settings_of(layer)), repeats))
    if dtypes is not None:
        state = tuple([member.to(dtype) for member, dtype in zip(state, dtypes, strict=True)])
    return output, state if is_lstm else state[0]


_settings_of = attrgetter(
    "input_size", "hidden_size", "num_layers", "bias", "batch_first", "bidirectional", "proj_size"
)


def _repeat(
    layer: _FusedLayer, repeats: list[Repeat], input: Any, members: State, weights: list[Tensor]
) -> tuple[Tensor, Any]:
    is_lstm, each = isinstance(layer, nn.LSTM), len(weights) // len(repeats)
    starts = list(zip(*[x.unbind() for x in members], strict=True)) or [(None,) * (1 + is_lstm)] * len(
        repeats
    )

    def unit(index: int, x: Tensor, reverse: bool) -> tuple[Tensor, State]:
        *final, output = repeats[index]([*starts[index], x, *weights[index * each : (index + 1) * each]])
        return output, tuple(final)

    x, dropout = input.transpose(0, 1) if layer.batch_first else input, layer.dropout if layer.training else 0
    output, finals = run_layers(unit, x, layer.num_layers, layer.bidirectional, dropout)
    state = tuple(map(torch.stack, zip(*finals, strict=True)))
    return standalone(output.transpose(0, 1)) if layer.batch_first else output, state if is_lstm else state[0]


def mode_of(layer: nn.RNNBase) -> str:
    # Only torch.nn's RNN reads `mode`, so a subclass of the others may use that name for something else.
    return "LSTM" if isinstance(layer, nn.LSTM) else "GRU" if isinstance(layer, nn.GRU) else layer.mode


def _names_of_weights(layer: _FusedLayer) -> tuple[str, ...]:
    """Those that each unit has."""
    return _WEIGHTS[: 4 if layer.bias else 2] + _WEIGHTS[4:] * bool(layer.proj_size)


def _states_by_unit(
    name: str, state: Any, timeline: Timeline, units: int, shapes: tuple[tuple[int, ...], ...]
) -> Sequence[State | None]:
    if state is None:
        return [None] * units
    if len(shapes) == 1:
        members = {name: state}
    elif isinstance(state, (tuple, list)) and len(state) == 2:
        members = {f"{name}[0]": state[0], f"{name}[1]": state[1]}
    else:
        found = f"{len(state)} members" if isinstance(state, (tuple, list)) else type(state).__name__
        raise RuntimeError(f"{name}: expected a pair (h, c), got {found}")
    for (label, member), shape in zip(members.items(), shapes, strict=True):
        check_state(label, member, (units, *timeline.batch_axis(), *shape), timeline.x, RuntimeError)
    return list(zip(*[timeline.split(member) for member in members.values()], strict=True))
