"""The dtypes that torch.nn's layers and cells return under autocast, which ours return too."""

import torch
from torch import Tensor

from anyorder._functional.precision import autocast_dtype


def stock_dtype(state: Tensor, mixes_in_state: bool) -> torch.dtype | None:
    """None where autocast changes nothing. `state` is the initial state's last member, or else the input.

    On the CPU, torch.nn's GRU, GRUCell and LSTMCell narrow only their products, and then mix in the state.
    """
    narrow = autocast_dtype(state)
    if narrow is None or state.dtype is torch.float64:
        return None
    return torch.float32 if mixes_in_state and state.is_cpu and state.dtype is not narrow else narrow
