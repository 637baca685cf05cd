"""Follows how a step's tensors lie in memory. A kernel does not, but a program can tell.

`dropout` and `randn_like` fill their result in the order of its memory, and `view` may refuse a transposed
tensor. So a step's draws must be for contiguous tensors, and what leaves a loop must lie as it would have.
PyTorch tells how that is: the step's calls run on stand-ins that lie as the real tensors do.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._ir.ops import Shape
from anyorder._lowering.decomposing import on_stand_in_values, on_stand_ins
from anyorder._lowering.noise import is_draw
from anyorder._lowering.tape import GENERATOR, Call, Decomposed, Entry, Kind, Leaf, Spec, Trace, thawed
from anyorder._lowering.terms import Obstacle

OUT_OF_ORDER = "a tensor that may be transposed or channels last"
MAKE_CONTIGUOUS = "make that tensor contiguous first, or give a layer batch_first=False"
Strides = Shape | None  # None if it is contiguous, or a number.
Odd = tuple[tuple[int, Shape], ...]  # The slots that are not contiguous, each with its strides.
Order = tuple[int, ...] | None  # A tensor's axes, the outermost in memory first. None is the usual order.


def own_copy(x: Tensor) -> Tensor:
    """As a recorded call: stands for a tensor that the step changes in place, and so lies as that does."""
    return x.clone()


class Layouts:
    """Of one step. What it is `given` is named by slot: the leaves, and the own copies that are `placed`."""

    def __init__(self, trace: Trace, placed: frozenset[int] = frozenset()) -> None:
        self._trace, self._placed = trace, placed
        self._leaves: dict[int, Leaf] = {}
        self.shapes: list[Shape] = []  # By slot.
        for entry in trace.tape:
            if isinstance(entry, Leaf):
                self._leaves[len(self.shapes)] = entry
            specs = [entry.spec] if isinstance(entry, Leaf) else entry.call.specs
            self.shapes += [spec.shape or () for spec in specs]
        self._carries = [slot for slot, leaf in self._leaves.items() if leaf.kind is Kind.CARRY]
        self.first_disorder = functools.lru_cache(maxsize=64)(self._first_disorder)
        self.of_steps = functools.lru_cache(maxsize=8)(self._of_steps)

    def odd(self, given: Mapping[int, Any]) -> Odd:
        return tuple(
            [
                (slot, strides)
                for slot, x in given.items()
                if isinstance(x, Tensor) and x.layout is torch.strided and not x.is_contiguous()
                if (strides := _alike(x.shape, x.stride(), self.shapes[slot]))
            ]
        )

    def draws_in_order(self, given: Mapping[int, Any], changed: Tensor | None = None) -> bool:
        """`changed` is a tensor that steps change in place, and of which the kernel is given a copy."""
        odd = self.odd(given)
        copied = (
            None
            if changed is None
            else (changed.shape, _alike(changed.shape, changed.stride(), changed.shape))
        )
        return not (odd or copied) or self.first_disorder(odd, copied) is None

    def _first_disorder(self, odd: Odd, copied: tuple[Shape, Strides] | None) -> int | None:
        """The entry that first draws out of order, in as many steps as the carries take to lie as before."""
        leaves: dict[int, Strides] = dict(odd)
        seen = set()
        while (start := tuple(map(leaves.get, self._carries))) not in seen:
            seen.add(start)
            slots, disorder = self._step(leaves, copied, is_wary=True)
            if disorder is not None:
                return disorder
            leaves.update(
                zip(self._carries, [slots[slot] for slot in self._trace.next_carries], strict=False)
            )
        return None

    def _of_steps(self, odd: Odd, ways: tuple[tuple[int, ...], ...], taken: bytes) -> dict[int, list[Order]]:
        """By result, its order at each step, unless that is always the usual one.

        `ways` has each path's results, the carries first, and `taken` has each step's path.
        """

        @functools.cache
        def sides(start: tuple[Strides, ...]) -> list[tuple[Strides, ...]]:
            slots, _ = self._step(
                dict(odd) | dict(zip(self._carries, start, strict=True)), None, is_wary=False
            )
            return [tuple([slots[slot] for slot in way]) for way in ways]

        start, steps = tuple(map(dict(odd).get, self._carries)), []
        for path in taken:
            steps.append(sides(start)[path])
            if steps[-1][: len(start)] == start and len(set(sides(start))) == 1:
                break
            start = steps[-1][: len(start)]
        found = {}
        for at, column in enumerate(zip(*steps, strict=True)):
            orders = {strides: _order(self.shapes[ways[0][at]], strides) for strides in set(column)}
            if any(orders.values()):
                found[at] = [*map(orders.get, column), *[orders[column[-1]]] * (len(taken) - len(column))]
        return found

    def _step(
        self, leaves: Mapping[int, Strides], copied: tuple[Shape, Strides] | None, *, is_wary: bool
    ) -> tuple[list[Strides], int | None]:
        """How each slot lies. If it `is_wary`, it stops at an entry that may draw out of order."""
        slots: list[Strides] = []
        for at, entry in enumerate(self._trace.tape):
            if isinstance(entry, Leaf) or (
                len(slots) in self._placed and entry.call.call.function is own_copy
            ):
                slots.append(leaves.get(len(slots)))
                continue
            call, given = entry.call, tuple([slots[i] for i in entry.slots])
            if call.call.function is own_copy:
                is_changed = copied is not None and copied[0] == call.specs[0].shape
                slots.append((is_changed and copied and copied[1]) or given[0])
            elif is_wary and _may_merge(call):
                slots.append(given[1] or given[2])  # It gives either side as it lies.
            elif (results := _results(call, given)) is not None:
                slots += results
            elif is_wary and _draws(call):
                return slots, at
            else:
                slots += [_turned_round(x.shape or ()) if is_wary else None for x in call.specs]
        return slots, None


def layouts_of_draws(trace: Trace) -> Layouts | None:
    """If the step draws numbers for a tensor. It raises if they are out of order whatever it is given."""
    if not any(_draws(entry.call) for entry in trace.tape if isinstance(entry, Entry) and entry.slots):
        return None
    layouts = Layouts(trace)
    if (at := layouts.first_disorder((), None)) is not None:
        raise Obstacle(at, f"draws random numbers for {OUT_OF_ORDER}", MAKE_CONTIGUOUS)
    return layouts


def _may_merge(call: Decomposed) -> bool:
    return call.call.function is torch.where and call.call.args == (Spec((), torch.bool), *call.specs * 2)


def order_of(x: Tensor) -> Order:
    return None if x.is_contiguous() else _order(x.shape, x.stride())


@functools.lru_cache(maxsize=1024)
def _order(shape: Shape, strides: Strides) -> Order:
    """That which an op on such a tensor would give its result."""
    if strides is None:
        return None
    with _torch.undisturbed():  # No page is touched. The meta kernel of `empty_like` would import sympy.
        dense = torch.empty_like(torch.empty_strided(shape, strides, dtype=torch.uint8, device="cpu"))
    return None if dense.is_contiguous() else tuple(sorted(range(len(shape)), key=dense.stride, reverse=True))


def _draws(call: Decomposed) -> bool:
    return any(is_draw(each.op) for each in call.instructions)


@functools.lru_cache(maxsize=1024)
def _alike(shape: Shape, strides: Shape, wanted: Shape) -> Strides:
    """Small strides for the `wanted` shape, with the order, gaps and repeats that the last axes have here."""
    count = min(len(shape), len(wanted))
    found, end, step = [0] * len(wanted), 1, 1
    for axis in sorted(range(-1, -count - 1, -1), key=strides.__getitem__):
        if strides[axis] and shape[axis] > 1:
            step *= 1 if strides[axis] == end else 2
            found[axis], end = step, strides[axis] * shape[axis]
            step *= wanted[axis]
        elif shape[axis] == 1:
            found[axis] = step
    is_dense = torch.empty_strided(wanted, found, device="meta").is_contiguous()
    return None if is_dense else tuple(found)


@functools.lru_cache(maxsize=8192)
def _results(decomposed: Decomposed, given: tuple[Strides, ...]) -> list[Strides] | None:
    """How the call's results lie, or None if it draws out of order, or rejects the stand-ins' values."""
    call, strides = decomposed.call, iter(given)
    if not _draws(decomposed) and not any(len(x.shape or ()) for x in decomposed.specs):
        return [None] * len(decomposed.specs)
    with on_stand_ins(call), _autocast_of(call):
        args, values = thawed((call.args, call.values), lambda spec: _stand_in(spec, next(strides)))
        try:
            with _WatchingDraws():
                result = call.function(*args, **dict(zip(call.keywords, values, strict=True)))
        except Exception:
            return None
        members = result if isinstance(result, (tuple, list)) else [result]
        return [None if x.is_contiguous() else tuple(x.stride()) for x in members if x is not None]


def _autocast_of(call: Call) -> torch.autocast:
    return torch.autocast("cpu", call.autocast and call.autocast.dtype, enabled=call.autocast is not None)


def _stand_in(spec: Spec, strides: Strides) -> Any:
    """Its values pass for indices, for probabilities and for a matrix that can be factored."""
    if spec.shape is None:
        return torch.Generator() if spec == GENERATOR else 0.5 if spec.dtype.is_floating_point else 1
    is_real = spec.dtype.is_floating_point or spec.dtype.is_complex
    x = torch.empty(spec.shape, dtype=spec.dtype)
    x = (x if strides is None else x.new_empty_strided(spec.shape, strides)).fill_(0.5 * is_real)
    if is_real and x.ndim > 1:
        x.diagonal(0, -2, -1).fill_(1)
    return x


def _turned_round(shape: Shape) -> Strides:
    return _alike(shape, tuple(torch.empty(shape[::-1], device="meta").stride()[::-1]), shape)


class _OutOfOrder(Exception):
    pass


class _WatchingDraws(_torch.QuickDispatchMode):
    """It moves none of the user's generators."""

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not is_draw(op) or not _torch.draws(op, args, kwargs):
            return op(*args, **kwargs)
        if not any(isinstance(x, Tensor) for x in args):  # It is given a shape, or `randperm`'s length.
            shape = next((x for x in args if isinstance(x, list)), args[:1])
            return torch.zeros(shape, dtype=kwargs.get("dtype"))
        if _torch.schema_of(op).is_mutable:
            filled = args[0]
        elif op is torch.ops.aten.multinomial.default and not torch.empty_like(args[0]).is_contiguous():
            raise _OutOfOrder  # It draws a number for each weight.
        elif op.overloadpacket.__name__.endswith("_like"):
            filled = torch.zeros_like(args[0], **{k: v for k, v in kwargs.items() if k != "generator"})
        else:
            filled = on_stand_in_values(op, args, kwargs)
        if not filled.is_contiguous():
            raise _OutOfOrder
        return filled
