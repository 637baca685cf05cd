"""Finds the draws whose numbers depend on how a tensor lies in memory, which a kernel does not follow.

`dropout` and `randn_like` fill their result in the order of its memory. So a seed gives the loop's numbers
only if their argument has its axes in the usual order.
"""

from torch import Tensor

from anyorder._lowering.noise import is_draw
from anyorder._lowering.tape import Effect, Entry, Kind, Leaf, Trace
from anyorder._lowering.terms import Obstacle

OUT_OF_ORDER = "draws random numbers for a tensor that may be transposed or channels last"
_MAKE_ORDER = {"contiguous", "linear", "matmul", "mm", "bmm", "addmm", "embedding", "stack"}
_MAKE_ORDER |= {"layer_norm", "softmax", "log_softmax", "gru_cell", "lstm_cell"}
_MAKE_ORDER |= {"rnn_tanh_cell", "rnn_relu_cell", "scaled_dot_product_attention"}
_PERMUTED = -1  # Stands among slots for a view that the step takes.


def is_out_of_order(x: Tensor, lead: int) -> bool:
    """Apart from its first `lead` axes."""
    strides = [
        step for size, step in zip(x.shape[lead:], x.stride()[lead:], strict=True) if size > 1 and step
    ]
    return strides != sorted(strides, reverse=True)


def _permutes(entry: Entry) -> bool:
    instructions = entry.call.instructions
    is_view = all(each.effect is not Effect.NEW for each in instructions) or entry.call.name == "einsum"
    return is_view and any("permute" in str(each.op) for each in instructions)


def _draws_in_order(entry: Entry) -> bool:
    name = entry.call.name
    is_like = "dropout" in name or name.endswith(("_like", "_"))
    return is_like and any(is_draw(each.op) for each in entry.call.instructions)


def ordered_leaves(trace: Trace) -> tuple[tuple[int, int], ...]:
    """The slots whose tensors must be in order, each with how many axes of time it has."""
    sources: list[set[int]] = []  # For each slot, those whose order it may have.
    leaves: dict[int, Leaf] = {}
    draws: list[tuple[int, int]] = []
    for at, entry in enumerate(trace.tape):
        if isinstance(entry, Leaf):
            leaves[len(sources)] = entry
            specs, found = (entry.spec,), {len(sources)}
        else:
            specs, found = entry.call.specs, set().union(*[sources[slot] for slot in entry.slots])  # type: ignore[assignment]
            found = set() if entry.call.name.strip("_") in _MAKE_ORDER else found
            found |= {_PERMUTED} if _permutes(entry) else set()
            draws += [(at, entry.slots[0])] if _draws_in_order(entry) else []
        sources += [found if sum(size > 1 for size in spec.shape or ()) > 1 else set() for spec in specs]
    carries = [slot for slot, leaf in leaves.items() if leaf.kind is Kind.CARRY]
    nexts = dict(zip(carries, trace.next_carries, strict=False))
    needed: set[int] = set()
    for at, slot in draws:
        more = sources[slot]
        while more := more - needed:
            needed |= more
            more = set().union(*[sources[nexts[each]] for each in more if each in nexts])
        if _PERMUTED in needed:
            raise Obstacle(at, OUT_OF_ORDER, "make it contiguous first")
    return tuple([(slot, int(leaves[slot].kind is Kind.SEQUENCE)) for slot in sorted(needed)])
