"""The dtypes that torch.nn's layers and cells return under autocast, which ours return too."""

from typing import Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._functional.precision import autocast_dtype
from anyorder.nn._driver import Timeline

# On these devices, torch.nn narrows only a cell's products, and then mixes in the state.
_MIX_IN_STATE = {"GRU": ("cpu", "mps"), "LSTM": ("cpu",)}


def stock_dtype(state: Tensor, mode: str = "RNN") -> torch.dtype | None:
    """None where autocast changes nothing. `state` is the initial state's last member, or else the input."""
    narrow = autocast_dtype(state)
    if narrow is None or state.dtype is torch.float64:
        return None
    is_mixed_in = state.device.type in _MIX_IN_STATE.get(mode, ())
    return torch.float32 if is_mixed_in and state.dtype is not narrow else narrow


def stock_dtypes(mode: str, timeline: Timeline, hx: Any, projects: bool) -> tuple[torch.dtype, ...] | None:
    """Of each member of a layer's final state. The output's is the first's."""
    x = timeline.x
    if autocast_dtype(x) is None:
        return None
    last = x if hx is None else hx[1] if mode == "LSTM" else hx
    narrow, mixed = stock_dtype(last), stock_dtype(last, mode)
    if narrow is None or mixed is None:
        return None
    if mode != "LSTM":
        return (mixed,)
    if projects:
        return narrow, mixed
    return (narrow, narrow) if _suits_onednn(timeline) else (mixed, mixed)


def _suits_onednn(timeline: Timeline) -> bool:
    """Whether torch.nn's LSTM would be one op, which autocast narrows whole, and not a loop over its cell."""
    if timeline.x.dtype is torch.float16 and (torch.is_grad_enabled() or not _torch.HAS_ONEDNN_FLOAT16):
        return False
    steps, batch = timeline.x.shape[:2]
    is_ragged = timeline.packed is not None and timeline.packed.data.shape[0] != steps * batch
    return _torch.HAS_ONEDNN and bool(torch.backends.mkldnn.enabled) and batch != 0 and not is_ragged
