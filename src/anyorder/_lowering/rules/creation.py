"""Copies, casts, constant tensors and checks."""

from typing import Any

import torch

from anyorder import _torch
from anyorder._ir.graph import Value
from anyorder._ir.ops import DType
from anyorder._lowering.axes import broadcasting, unrelated
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.rows import Operand, Site
from anyorder._lowering.rules.elementwise import as_result, elementwise, with_history
from anyorder._lowering.table import rule

elementwise("clone", working=as_result)(lambda x: x)
elementwise("detach", working=as_result)(lambda x: x.detach())
elementwise("with_history", working=as_result)(lambda x, history: with_history(x, history))


@rule("_to_copy", axes=broadcasting)
def cast(site: Site, x: Value) -> Value:
    """A return to the precision of the step's arguments, or autocast's, is bookkeeping. Others quantise."""
    source, target = site.application.operands[0].dtype, site.application.results[0].dtype
    is_half = target in (torch.float16, torch.bfloat16)
    if is_half and source not in (target, torch.bool) and target not in site.rows.storage_dtypes:
        raise Unfusable(f"rounds {source} to {target}", "compute in the state's dtype")
    return x


@rule("full", "full_like", "fill.Scalar", axes=broadcasting, lazy=True)
def full(site: Site, x: Any, fill_value: float | None = None, value: float | None = None) -> Value:
    """A `_like` op reads no value, but tells where the batch lies."""
    number = fill_value if value is None else value
    assert number is not None
    return site.value_of(number)


@rule("arange.start_step", axes=unrelated)
def arange(site: Site, x: float, end: float, step: float) -> Value:
    wide = DType.FLOAT64 if isinstance(x + step, float) else DType.INT64
    positions = site.rows.positions(site.shape[0]).cast(wide)
    return positions * site.value_of(step, wide) + site.value_of(x, wide)


@rule("lift_fresh_copy", axes=unrelated, costly=True)
def made_before_the_launch(site: Site, x: Any) -> Value:
    raise Unfusable("makes a tensor that cannot be made before the launch")


@rule("_assert_async.msg", axes=broadcasting, lazy=True, may_fail=True)
def check(site: Site, x: Operand, assert_msg: str) -> None:
    """Unlike PyTorch's, this takes a tensor of any shape, all of which must be true."""
    site.rows.fail_if(~site.value_of(x, DType.BOOL), assert_msg)


def require(condition: torch.Tensor, failure: str) -> None:
    """For decompositions: where the condition is false, the plain loop raises."""
    _torch.ASSERT(condition, failure)
