"""`functional_call`, which lends a module other weights for one call, and so leaves it as it was."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import torch

from anyorder._tracing.purity.attributes import get_attribute
from anyorder._tracing.purity.calls import apply, program_of
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.frames import interpret
from anyorder._tracing.purity.iteration import items_of
from anyorder._tracing.purity.operators import pairs_of
from anyorder._tracing.purity.rules import PYTHON_FUNCTIONS, Args, Kwargs
from anyorder._tracing.purity.stores import OutsideStores

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher

_Loan = tuple[dict[str, Any], str, torch.Tensor]  # A module's table of parameters or buffers, and an entry.


def _functional_call(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    loans = _loans(watcher, function, *args[:2], **kwargs) if len(args) == 4 else None
    if loans is None:
        return interpret(watcher, function, program_of(function), args, kwargs)
    module, _, inputs, options = args
    inputs = () if inputs is None else inputs if isinstance(inputs, tuple) else (inputs,)
    keywords = {} if options is None else dict(pairs_of(watcher, options))
    with contextlib.ExitStack() as stack:
        for table, name, tensor in loans:
            stack.callback(table.__setitem__, name, table[name])
            table[name] = tensor
            watcher.log.overwritten(table, name)
        return apply(watcher, module, tuple(items_of(watcher, inputs)), keywords)


def _loans(
    watcher: Watcher, function: Any, module: Any, tensors: Any, tie_weights: bool = True, strict: bool = False
) -> list[_Loan] | None:
    """None for all but the usual call. Other stores may let the call replace a tensor that is lent."""
    watcher.log.enter(function)
    untie = watcher.log.item(function.__globals__, "_untie_named_tensors_map")
    is_plain = isinstance(module, torch.nn.Module) and not isinstance(module, torch.nn.DataParallel)
    if strict or untie is MISSING or not is_plain or type(watcher.stores) is not OutsideStores:
        return None
    if tie_weights:
        tensors = apply(watcher, untie, (module, tensors))
    loans = []
    watcher.log.open(tensors)
    for path, tensor in dict.items(tensors):
        if type(path) is not str:
            return None
        *parents, name = path.split(".")
        owner = functools.reduce(functools.partial(get_attribute, watcher), parents, module)
        tables = [get_attribute(watcher, owner, kind) for kind in ("_parameters", "_buffers")]
        tables = [table for table in tables if isinstance(table, dict)]
        tables = [table for table in tables if watcher.log.item(table, name) is not MISSING]
        if not tables or not isinstance(tensor, torch.Tensor):
            return None
        loans.append((tables[0], name, tensor))
    return loans


PYTHON_FUNCTIONS["torch.nn.utils.stateless", "_functional_call"] = _functional_call
