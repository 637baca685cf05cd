"""The decompositions of PyTorch's that we use, and the calls of its composites that we must not.

A decomposition need only match its op almost everywhere, and several have other derivatives at a kink.
So only those are used that `make op-database` has compared with their ops.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._lowering.refusal import OUTSIDE_THE_STEP, ReadsValues, Unfusable
from anyorder._lowering.rules.creation import require
from anyorder._lowering.table import BORROWED, decomposition

_ELEMENTWISE = """
    addcdiv addcmul deg2rad frac gelu glu hardshrink heaviside isneginf isposinf ldexp leaky_relu logaddexp2
    mish mvlgamma nan_to_num rad2deg round silu softshrink threshold
"""
_MOVEMENT = """
    alias_copy block_diag channel_shuffle diag_embed diagonal_copy expand_copy im2col narrow_copy permute_copy
    pixel_shuffle pixel_unshuffle rot90 select_scatter split_with_sizes_copy squeeze_copy t_copy
    transpose_copy tril triu unbind_copy unfold_copy unsqueeze_copy view_copy
"""
_INDEXING = "index_add index_copy max_unpool2d max_unpool3d"
_REDUCTIONS = "addr aminmax count_nonzero dist linalg_cross nansum norm renorm trace vdot"
_LAYERS = "mse_loss soft_margin_loss"
BORROWED.update(" ".join([_ELEMENTWISE, _MOVEMENT, _INDEXING, _REDUCTIONS, _LAYERS]).split())


@decomposition(
    *[f"{name}.data" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")],
    *(
        "_pack_padded_sequence",
        "_pad_packed_sequence",
        "ctc_loss",
        "choose_qparams_optimized",
        "_rowwise_prune",
    ),
    "tensor_split.tensor_indices_or_sections",
)
def reads_memory(*args: Any, **kwargs: Any) -> NoReturn:
    """These read a tensor's memory where no mode sees it, and would find a stand-in's zeros."""
    raise ReadsValues


@decomposition("native_layer_norm", checked=True)
def native_layer_norm(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The op's statistics have no derivatives, where those of its decomposition do."""
    theirs: Any = _torch.decomposition_of(torch.ops.aten.native_layer_norm.default, True)
    result, mean, scale = theirs(*args)
    return result, mean.detach(), scale.detach()


@decomposition("quantile.default", "nanquantile.default")
def quantile(x: Tensor, q: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Under a mode, PyTorch leaves out this check."""
    require((q >= 0) & (q <= 1), "a quantile is not between 0 and 1")
    return NotImplemented


@decomposition("upsample_bilinear2d", "upsample_bicubic2d")
def interpolate(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not x.is_floating_point():  # PyTorch's kernel then has a fixed-point arithmetic of its own.
        raise Unfusable("interpolates integers", OUTSIDE_THE_STEP)
    return NotImplemented
