"""Ops on tensors that `view(B * heads, ...)` has folded: each runs with the two axes apart again."""

import inspect
from typing import Any

from anyorder._bridge.tracing.rules import activations, arithmetic, creation, reductions
from anyorder._bridge.tracing.symbols import FOLDS_ROWS, Captured, Folded, Symbol, Unfusable
from anyorder._bridge.tracing.table import RULES
from anyorder._ir.scan import Role

# These go by shapes alone, and so take a folded tensor as it is.
_RESHAPES = {"reshape", "view", "reshape_as", "view_as", "flatten", "unflatten"}
_PRODUCTS = {"matmul", "mm", "bmm", "mv", "linear"}
# These count axes from the end, or name them in the arguments below.
_ROW_WISE = {
    name
    for name, rule in RULES.items()
    if inspect.getmodule(rule.restate) in (activations, arithmetic, creation, reductions)
    and not name.startswith(("new_", "prelu"))
} | {
    "layer_norm",
    "rms_norm",
    "cumsum",
    "transpose",
    "squeeze",
    "unsqueeze",
    "cat",
    "stack",
    "chunk",
    "split",
}
_AXIS_ARGUMENTS = ("dim", "dim0", "dim1")


def restate_folded(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], folded: Folded) -> Any:
    """Applies a rule to operands of which `folded` is one."""
    restate = RULES[name].restate
    if name in _RESHAPES:
        return restate(*args, **kwargs)
    call = inspect.signature(restate).bind(*args, **kwargs)
    call.apply_defaults()
    arguments = call.arguments
    if name in _PRODUCTS and folded.rank == 2:
        # The second axis is summed over, so only the left operand has rows.
        left, *weights = call.args
        if left is not folded or any(w is not None and (w.axis is not None or w.rank > 2) for w in weights):
            raise Unfusable(FOLDS_ROWS)
        return Folded(RULES["linear" if name == "linear" else "matmul"].restate(folded.apart, *weights))
    if name == "__getitem__" and arguments["index"][0] == slice(None):
        arguments["index"] = (slice(None), *arguments["index"])
    elif name not in _ROW_WISE and not (name in _PRODUCTS and folded.rank > 2):
        raise Unfusable(FOLDS_ROWS)
    for key, value in arguments.items():
        arguments[key] = _shifted(value, folded) if key in _AXIS_ARGUMENTS else _apart(value, folded)
    result = (RULES["matmul"].restate if name == "bmm" else restate)(*call.args, **call.kwargs)
    return (
        _folded(result, folded) if isinstance(result, Symbol) else tuple([_folded(x, folded) for x in result])
    )


def _shifted(dim: Any, folded: Folded) -> Any:
    if isinstance(dim, tuple):
        return tuple([_shifted(each, folded) for each in dim])
    if type(dim) is not int or dim == 0 or dim <= -folded.rank:
        raise Unfusable(FOLDS_ROWS)
    return dim + (dim > 0)


def _apart(x: Any, folded: Folded) -> Any:
    if isinstance(x, tuple):
        return tuple([_apart(each, folded) for each in x])
    if not isinstance(x, Symbol):
        return x
    if x.axis is None and (x.rank < folded.rank or (x.rank, x.shape[0]) == (folded.rank, 1)):
        return x
    if (x.rank, x.shape[0]) == (folded.rank, folded.shape[0]):
        if isinstance(x, Folded):
            return x.apart
        if isinstance(x, Captured):
            return Symbol(x.builder, x.as_input(Role.ROW, (folded.apart.shape[1], *x.shape[1:])), 0, x.dtype)
    raise Unfusable(FOLDS_ROWS)


def _folded(result: Symbol, like: Folded) -> Folded:
    if result.axis != 0 or result.shape[:2] != like.apart.shape[:2]:
        raise Unfusable(FOLDS_ROWS)
    return Folded(result)
