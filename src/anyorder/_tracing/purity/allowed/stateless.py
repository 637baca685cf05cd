"""`functional_call`, which lends a module other weights for one call, and so leaves it as it was."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import torch

from anyorder._lowering.refusal import Unfusable
from anyorder._tracing.purity.attributes import get_attribute
from anyorder._tracing.purity.calls import apply, program_of
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.frames import interpret
from anyorder._tracing.purity.iteration import items_of
from anyorder._tracing.purity.operators import pairs_of
from anyorder._tracing.purity.rules import PYTHON_FUNCTIONS, Args, Kwargs

if TYPE_CHECKING:
    from anyorder._tracing.purity.watcher import Watcher

# A module, its table of parameters or buffers, and an entry.
_Loan = tuple[object, dict[str, Any], str, torch.Tensor]


def _functional_call(watcher: Watcher, function: Any, args: Args, kwargs: Kwargs) -> Any:
    loans = _loans(watcher, function, *args[:2], **kwargs) if len(args) == 4 else None
    if loans is None:
        return interpret(watcher, function, program_of(function), args, kwargs)
    module, _, inputs, options = args
    inputs = () if inputs is None else inputs if isinstance(inputs, tuple) else (inputs,)
    keywords = {} if options is None else dict(pairs_of(watcher, options))
    with contextlib.ExitStack() as stack:
        for _, table, name, tensor in loans:
            stack.callback(table.__setitem__, name, table[name])
            table[name] = tensor
            watcher.log.overwritten(table, name)
        result = apply(watcher, module, tuple(items_of(watcher, inputs)), keywords)
    if any(watcher.stores.sets_attribute(owner, name) for owner, _, name, _ in loans):
        raise Unfusable("replaces a buffer that it also lends with functional_call", "change it in place")
    return result


def _loans(
    watcher: Watcher, function: Any, module: Any, tensors: Any, tie_weights: bool = True, strict: bool = False
) -> list[_Loan] | None:
    """None for all but the usual call."""
    watcher.log.enter(function)
    untie = watcher.log.item(function.__globals__, "_untie_named_tensors_map")
    is_plain = isinstance(module, torch.nn.Module) and not isinstance(module, torch.nn.DataParallel)
    if strict or untie is MISSING or not is_plain:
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
        watcher.stores.check_is_unchanged(tables[0])
        loans.append((owner, tables[0], name, tensor))
    return loans


PYTHON_FUNCTIONS["torch.nn.utils.stateless", "_functional_call"] = _functional_call
