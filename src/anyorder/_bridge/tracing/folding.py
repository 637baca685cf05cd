"""Ops on tensors that `view(B * heads, ...)` has folded: each runs with the two axes apart again."""

import inspect
from typing import Any

from anyorder._bridge.tracing.rules import activations, arithmetic, creation, cumulative, ordering, reductions
from anyorder._bridge.tracing.rules.movement import sizes_of
from anyorder._bridge.tracing.symbols import FOLDS_ROWS, Captured, Folded, Symbol, Unfusable
from anyorder._bridge.tracing.table import RULES
from anyorder._ir.scan import Role

# These go by shapes alone, and so take a folded tensor as it is.
_RESHAPES = {"reshape", "view", "reshape_as", "view_as", "flatten", "unflatten"}
_PRODUCTS = {"matmul", "mm", "bmm", "mv", "linear"}
_CELLS = {"rnn_tanh_cell", "rnn_relu_cell", "gru_cell", "lstm_cell"}
_ADD_AN_AXIS = {"stack", "unsqueeze"}
# These count axes from the end, or name them in the arguments below.
_ROW_WISE = {
    *[
        name
        for name, rule in RULES.items()
        if inspect.getmodule(rule.restate)
        in (activations, arithmetic, creation, cumulative, ordering, reductions)
        and not name.startswith(("new_", "prelu"))
    ],
    *("layer_norm", "rms_norm", "transpose", "squeeze", "cat", "concat", "concatenate"),
    *("chunk", "split", "unbind", "narrow", "select", "roll", "gather", "scatter", "scatter_add"),
    *_ADD_AN_AXIS,
}
_AXIS_ARGUMENTS = ("dim", "dims", "dim0", "dim1")


def restate_folded(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], folded: Folded) -> Any:
    """Applies a rule to operands of which `folded` is one."""
    restate = RULES[name].restate
    if name in _RESHAPES:
        return restate(*args, **kwargs)
    call = inspect.signature(restate).bind(*args, **kwargs)
    call.apply_defaults()
    if name in _PRODUCTS and name != "linear":
        restate = RULES["matmul"].restate  # The others insist on their ranks.
    if name == "permute":
        first, *others = sizes_of(*args[1:]) or kwargs["dims"]
        if folded.dim(first):
            raise Unfusable(FOLDS_ROWS)
        result = restate(folded.apart, 0, 1, *_shifted(tuple(others), folded.rank))
    elif name == "__getitem__":
        result = restate(_apart(args[0], folded), _index_apart(args[1], folded))
    elif name in _PRODUCTS | _CELLS and folded.rank == 2:
        # The second axis is summed over, so the input and the state have rows, and the weights have none.
        count = 2 if name in _CELLS else 1
        rows, weights = call.args[:count], call.args[count:]
        if any(w is not None and (w.axis is not None or w.rank > 2) for w in weights):
            raise Unfusable(FOLDS_ROWS)
        result = restate(*_apart(rows, folded), *weights)
    elif name in _ROW_WISE or (name in (*_PRODUCTS, "scaled_dot_product_attention") and folded.rank > 2):
        rank = folded.rank + (name in _ADD_AN_AXIS)
        for key, value in call.arguments.items():
            is_axis = key in _AXIS_ARGUMENTS and not isinstance(value, Symbol)  # As in `max(a, b)`.
            call.arguments[key] = _shifted(value, rank) if is_axis else _apart(value, folded)
        result = restate(*call.args, **call.kwargs)
    else:
        raise Unfusable(FOLDS_ROWS)
    return _folded(result, folded)


def _shifted(dim: Any, rank: int) -> Any:
    if isinstance(dim, tuple):
        return tuple([_shifted(each, rank) for each in dim])
    if type(dim) is not int or dim == 0 or dim <= -rank:
        raise Unfusable(FOLDS_ROWS)
    return dim + (dim > 0)


def _index_apart(index: tuple[Any, ...], folded: Folded) -> tuple[Any, ...]:
    if index[0] == slice(None):
        return (slice(None), *index)
    if index[0] is ... and sum(item is not None for item in index[1:]) < folded.rank:
        return index
    raise Unfusable(FOLDS_ROWS)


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


def _folded(result: Any, like: Folded) -> Any:
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)([_folded(each, like) for each in result])
    if result.axis != 0 or result.shape[:2] != like.apart.shape[:2]:
        raise Unfusable(FOLDS_ROWS)
    return Folded(result)
