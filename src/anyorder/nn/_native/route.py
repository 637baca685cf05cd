"""Decides whether a layer's call takes the native route, and runs it there."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from anyorder import _torch
from anyorder._functional.lengths import Lengths, lengths_as_tensor
from anyorder._functional.native import Routes, are_plain, is_native, run_natively, runs_cudnn_rnn
from anyorder._functional.precision import autocast_dtype
from anyorder._lowering.devices import on_device
from anyorder._lowering.results import standalone
from anyorder.nn._driver import Input, State, Timeline, zero_padding
from anyorder.nn._native.blocks import as_the_op_wants, block_for
from anyorder.nn._native.stack import Stack, by_op, by_scans, widest
from anyorder.nn._packing import Packing, packing_of

_MOST_CUDNN_STEPS = 65_535  # It refuses a longer sequence.


def try_native(
    layer: nn.RNNBase,
    mode: str,
    timeline: Timeline,
    lengths: Lengths | None,
    hx: Any,
    weights_by_unit: Sequence[dict[str, Any]],
    dtypes: Sequence[torch.dtype] | None,
) -> tuple[Input, State] | None:
    """The output and the final state, in `dtypes` if given. None if the call is one for scans."""
    stack, x = _stack_of(layer, mode), timeline.x
    state = [] if hx is None else list(hx) if mode == "LSTM" else [hx]
    weights = [unit[name] for unit in weights_by_unit for name in stack.weight_names]
    if not is_native([x, *state, *weights], partial(_op_can_run, stack, x, weights, lengths)):
        return None
    if hx is None:
        state = [x.new_zeros((stack.units, x.shape[1], width)) for width in stack.state_widths]
    elif not timeline.batched:
        state = [member.unsqueeze(1) for member in state]
    packing = _packing_by(lengths, x) if timeline.packed is None else packing_of(timeline.packed)
    if packing is not None:
        x = (packing.packed if timeline.packed else packing.pack(x)).data
        # A graph keeps this for its scans, and must not keep the input alive by it.
        packing = packing._replace(packed=packing.packed._replace(data=x.new_empty((x.shape[0], 0))))
    output, *finals = _run_parts(layer, stack, packing, [x, *state, *weights])
    if dtypes is not None:
        output, finals = output.to(dtypes[0]), [h.to(dtype) for h, dtype in zip(finals, dtypes, strict=True)]
    final = tuple(finals if timeline.batched else [standalone(h.squeeze(1)) for h in finals])
    if timeline.packed is not None:
        return PackedSequence(output, *timeline.packed[1:]), final
    if packing is not None:
        output = zero_padding(packing.pad(output), packing.live)
    return timeline.restore(output), final


def move_into_blocks(layer: nn.RNNBase, mode: str, only_from_block: bool = False) -> None:
    """Moves the layer's parameters to where cuDNN can read them, if it is cuDNN that will.

    With `only_from_block`, only from the one block that torch.nn's layer gave them, which nobody else owns.
    """
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return
    parameters = dict(layer.named_parameters(recurse=False))
    weights: list[Any] = [parameters.get(name) for name in _torch.weight_names_of(layer)]
    if not all(type(w) is nn.Parameter for w in weights) or not are_plain(weights):
        return
    stack, dtype = _stack_of(layer, mode), weights[0].dtype
    if not _fit(stack, weights) or any(w.dtype != dtype or w.is_inference() for w in weights):
        return
    whole = block_for(stack, dtype, weights[0].device)
    if whole is None or (only_from_block and not whole.holds(weights, dtype)):
        return
    parts = stack.parts(bool(layer.dropout))
    for part, own in zip(parts, _shares(weights, len(parts)), strict=True):
        for weight, moved in zip(own, as_the_op_wants(part, [w.detach() for w in own], dtype), strict=True):
            weight.data = moved


def _stack_of(layer: nn.RNNBase, mode: str) -> Stack:
    sizes = (int(layer.input_size), int(layer.hidden_size), int(layer.proj_size), int(layer.num_layers))
    return Stack(mode, *sizes, bool(layer.bias), bool(layer.bidirectional))


def _op_can_run(stack: Stack, x: Tensor, weights: Sequence[Tensor], lengths: Lengths | None) -> bool:
    # The scans say what is wrong with weights that do not fit.
    if not _fit(stack, weights) or (autocast_dtype(x) is None and any(w.dtype != x.dtype for w in weights)):
        return False
    if x.numel() == 0 or (stack.proj_size and x.is_mps):
        return False
    if x.is_cuda and x.shape[0] > _MOST_CUDNN_STEPS:
        return False
    if lengths is None:
        return True
    # The op takes lengths from the host, and no empty row. To fetch them would be to wait for the device.
    lengths = lengths_as_tensor(lengths)
    return lengths.is_cpu and bool(lengths.all())


def _fit(stack: Stack, weights: Sequence[Tensor]) -> bool:
    return [w.shape for w in weights] == stack.weight_shapes() and len({w.device for w in weights}) == 1


def _packing_by(lengths: Lengths | None, x: Tensor) -> Packing | None:
    """None if no row is padded. Its steps are those of `x`, though no row may reach the last ones."""
    if lengths is None:
        return None
    lengths, order = lengths_as_tensor(lengths).flatten().long().sort(descending=True, stable=True)
    if lengths[-1] == x.shape[0]:
        return None
    sizes = (torch.arange(x.shape[0], device="cpu")[:, None] < lengths).sum(1)
    indices = [on_device(index, x.device) for index in (order, order.argsort())]
    packed = PackedSequence(x.new_empty((int(lengths.sum()), 0)), sizes, *indices)
    return packing_of(packed)._replace(packed=packed._replace(batch_sizes=sizes[: int(lengths[0])]))


def _run_parts(
    layer: nn.RNNBase, stack: Stack, packing: Packing | None, tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    x, state, weights = stack.split(tensors)
    wide = widest(tensors)
    dtype = _dtype_for_op(x, wide)
    steps, rows = x.shape[:2] if packing is None else packing.live.shape
    sizes = f"{steps} steps × {rows} rows of {dtype}"
    # In eval mode too, since the parameters lie in a block for each part.
    parts = stack.parts(bool(layer.dropout))
    if len(parts) == 1:
        return run_natively(_routes(stack, packing, dtype, sizes), tensors)
    starts = zip(*[member.chunk(len(parts)) for member in state], strict=True)
    finals: list[Sequence[Tensor]] = []
    for part, start, own in zip(parts, starts, _shares(weights, len(parts)), strict=True):
        if finals and layer.training:
            # A mask depends on the shape and the dtype, so these are the ones that scans would give.
            x = F.dropout(x.to(wide) if packing is None else packing.pad(x.to(wide)), layer.dropout)
            x = x if packing is None else packing.pack(x).data
        x, *final = run_natively(_routes(part, packing, dtype, sizes), [x, *start, *own])
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))


def _dtype_for_op(x: Tensor, wide: torch.dtype) -> torch.dtype:
    narrow = autocast_dtype(x)
    if narrow is None or wide is torch.float64:
        return wide
    # Under autocast torch.nn gives cuDNN float16, so a cuDNN that lacks bfloat16 must not cost us the op.
    runs = partial(runs_cudnn_rnn, x.device)
    return torch.float16 if not runs(narrow) and runs(torch.float16) else narrow


def _routes(stack: Stack, packing: Packing | None, dtype: torch.dtype, sizes: str) -> Routes:
    def prepare(tensors: Sequence[Tensor]) -> list[Tensor]:
        x, state, weights = stack.split(tensors)
        return [*[t.to(dtype).contiguous() for t in (x, *state)], *as_the_op_wants(stack, weights, dtype)]

    description = f"torch.{stack.mode.lower()} on {sizes}"
    return Routes(
        prepare, partial(by_op, stack, packing), partial(by_scans, stack, packing, dtype), description
    )


def _shares(weights: Sequence[Tensor], count: int) -> list[Sequence[Tensor]]:
    each = len(weights) // count
    return [weights[start : start + each] for start in range(0, len(weights), each)]
