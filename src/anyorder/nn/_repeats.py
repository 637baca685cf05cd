"""Spares a call its checks, if its settings are an earlier call's and its tensors look the same.

At one step of a narrow layer, as in generation, the checks cost more than torch.nn's whole call.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from anyorder._bridge import warm
from anyorder._functional.equations import is_in_a_step
from anyorder.nn._adapters.opacus import OpacusAware


def may_repeat(module: OpacusAware) -> bool:
    return not torch.compiler.is_dynamo_compiling() and module._opacus is None and not is_in_a_step()


def remember(key: Hashable, tensors: Sequence[Any], decided: object) -> None:
    """For `warm.recall`, after a call that has passed its checks."""
    if warm.are_plain(tensors) and all(x is not None for x in tensors):
        warm.keep(key, tensors, decided)
