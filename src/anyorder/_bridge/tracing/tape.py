"""A step's calls as hashable data, and their replay through the rules."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from anyorder._bridge.tracing.folding import restate_folded
from anyorder._bridge.tracing.symbols import Builder, Context, Folded, Spec, Symbol, Unfusable
from anyorder._bridge.tracing.table import RULES
from anyorder._ir.limits import MOST_TRACED_OPS


class Literal(NamedTuple):
    """An argument that is unhashable, as a slice is, or would equal an integer, as True and 1.0 do."""

    make: Any
    parts: tuple[Any, ...]


# A rule's name, its arguments, its keywords' names and their values. Each tensor is replaced by its `Spec`.
Call = tuple[str, tuple[Any, ...], tuple[str, ...], tuple[Any, ...]]
# Each tensor has a slot, in order of appearance. An entry is a tensor from outside, or a call with the slots
# of its tensor arguments.
Entry = Spec | tuple[Call, tuple[int, ...]]
Tape = tuple[Entry, ...]

_KEYWORD_ALIASES = {"input": "x", "axis": "dim", "axis0": "dim0", "axis1": "dim1", "keepdims": "keepdim"}


@lru_cache(maxsize=8192)
def result_specs(call: Call, context: Context) -> tuple[type | None, tuple[Spec, ...]]:
    """What a call returns: the type of its tuple, if it is one, and its tensors."""
    builder = Builder(context)
    specs = [*_specs_in(call[1]), *_specs_in(call[3])]
    result = _restate(call, [builder.leaf(slot, spec) for slot, spec in enumerate(specs)])
    if isinstance(result, Symbol):
        return None, (result.spec,)
    return type(result), tuple([symbol.spec for symbol in result])


def replay(entry: Entry, symbols: list[Symbol], builder: Builder) -> None:
    """Adds an entry's ops to the body, and its results to `symbols`."""
    if isinstance(entry, Spec):
        symbols.append(builder.leaf(len(symbols), entry))
        return
    call, slots = entry
    result = _restate(call, [symbols[slot] for slot in slots])
    symbols.extend([result] if isinstance(result, Symbol) else result)
    if len(builder.graph.nodes) > MOST_TRACED_OPS:
        raise Unfusable(f"has more than {MOST_TRACED_OPS:,} ops")


def _restate(call: Call, operands: list[Symbol]) -> Any:
    name, args, keywords, values = call
    symbols, folded = iter(operands), [x for x in operands if isinstance(x, Folded)]
    args, values = _thaw(args, symbols), _thaw(values, symbols)
    kwargs = {_KEYWORD_ALIASES.get(key, key): value for key, value in zip(keywords, values, strict=True)}
    try:
        return (
            restate_folded(name, args, kwargs, folded[0]) if folded else RULES[name].restate(*args, **kwargs)
        )
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        # If the arguments are simply wrong, the plain loop raises PyTorch's own error.
        raise Unfusable(f"calls {name} with arguments that are not fused") from error


def _thaw(frozen: Any, symbols: Iterator[Symbol]) -> Any:
    if isinstance(frozen, Spec):
        return next(symbols)
    if isinstance(frozen, Literal):
        return frozen.make(*frozen.parts)
    return tuple([_thaw(item, symbols) for item in frozen]) if isinstance(frozen, tuple) else frozen


def _specs_in(frozen: tuple[Any, ...]) -> Iterator[Spec]:
    for item in frozen:
        if isinstance(item, Spec):
            yield item
        elif type(item) is tuple:
            yield from _specs_in(item)
