"""Results are tensors in their own right: `detach_` and `resize_` refuse views, and `view` needs a layout."""

import torch
from torch import Tensor

from anyorder import _torch


def standalone(view: Tensor) -> Tensor:
    """The same memory and strides, no longer marked as a view.

    Only for a view of a fresh result that nothing else holds, since autograd will not see a change made
    through one in the other. `torch.matmul` returns its own reshaped results this way.
    """
    if torch.compiler.is_compiling():
        return view
    return _torch.unsafe_view(view, view.shape)
