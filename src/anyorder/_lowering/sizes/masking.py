"""Builds a pattern as one scan, with room to spare along each axis whose size changes.

The real elements come first along such an axis. The spare ones may hold anything, and so may their
derivatives. That is harmless in an op that keeps elements apart. Wherever an op or its transpose would mix
them, the spare ones are selected away. A selection's derivative is a selection, so this holds at every order.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder._backends.kernel import TORCH_DTYPES
from anyorder._ir.graph import Graph, Value
from anyorder._ir.ops import DType, Node, Op, Shape, with_size
from anyorder._ir.scan import Role, Scan
from anyorder._ir.signatures import ELEMENTWISE, ON_MATRICES
from anyorder._lowering.sizes.patterns import Symbol, Unpaddable

Values = Sequence[Any]  # By the number of each symbol.
Sizes = Sequence[Any]  # A pattern's shape.

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


class Roomy(NamedTuple):
    """The scan's inputs are the pattern's, padded with zeros, and then one from each of `makers`."""

    scan: Scan
    capacities: dict[Symbol, int]
    makers: tuple[Callable[[Values], Tensor], ...]


def with_room(pattern: Scan, capacity_of: Callable[[Symbol], int], now: Values, before: Values) -> Roomy:
    """`capacity_of` is asked for the sizes that follow from no others. Two samples show how the rest do."""
    builder = _Builder(pattern, {}, capacity_of, (now, before), is_backward=False)
    scan = builder.finish()
    return Roomy(scan, builder.capacities, tuple([make for _, make in builder.extras.values()]))


def value_in(size: Any, values: Values) -> Any:
    return values[size.number] if type(size) is Symbol else size


def padded_to(x: Tensor, shape: Shape) -> Tensor:
    """Zeros go after the elements of the last axes."""
    gaps = [gap for size, own in zip(shape[::-1], x.shape[::-1], strict=False) for gap in (0, size - own)]
    return torch.constant_pad_nd(x, gaps) if any(gaps) else x


class _Builder:
    def __init__(
        self,
        pattern: Scan,
        capacities: dict[Symbol, int],
        capacity_of: Callable[[Symbol], int],
        samples: tuple[Values, Values],
        is_backward: bool,
    ) -> None:
        self.pattern, self.graph, self.capacities = pattern, Graph(), capacities
        self._capacity_of, self._samples = capacity_of, samples
        self.extras: dict[Hashable, tuple[Value, Callable[[Values], Tensor]]] = {}
        self._values = [self.graph.input(x.role, self._room(x.shape), x.dtype) for x in pattern.inputs]
        # Padding made before the launch is zero, and its gradient is dropped there.
        unpadded = (Role.ROW,) if is_backward else (Role.CARRY,)
        self._clean = {at for at, port in enumerate(pattern.inputs) if port.role not in unpadded}
        self._differentiated = {x for node in pattern.nodes if node.op is not Op.DETACH for x in node.args}
        self._differentiated.update([result.node for result in pattern.results])

    def finish(self) -> Scan:
        pattern, values = self.pattern, self._values
        for node in pattern.nodes[len(pattern.inputs) :]:
            values.append(self._built(node, [values[arg] for arg in node.args]))
        results = [(result.role, values[result.node]) for result in pattern.results]
        return self.graph.finish_like(
            pattern, results, live=None if pattern.live is None else values[pattern.live]
        )

    def _built(self, node: Node, args: list[Value]) -> Value:
        if node.op in _RULES:
            return _RULES[node.op](self, node, *args)
        changing = [axis - len(x) for x in (node.shape, *self._shapes(node)) for axis in _changing(x)]
        keeps_apart = node.op in ELEMENTWISE or node.op is Op.GUARD
        if changing and not keeps_apart and not (node.op in ON_MATRICES and max(changing) < -2):
            raise Unpaddable
        return self.graph.add(node.op, args, node.attrs)

    def _shapes(self, node: Node) -> list[Sizes]:
        return [self.pattern.nodes[arg].shape for arg in node.args]

    def _room(self, shape: Sizes) -> Shape:
        for size in shape:
            if type(size) is Symbol and size not in self.capacities:
                self.capacities[size] = self._capacity_of(size)
        return tuple([self.capacities[size] if type(size) is Symbol else size for size in shape])

    def _settled(self, size: Any, natural: int) -> int:
        """The room for a size, which is `natural` unless it already has some."""
        if type(size) is not Symbol:
            return int(size)
        return self.capacities.setdefault(size, max(natural, value_in(size, self._samples[0])))

    def _extra(self, key: Hashable, shape: Shape, dtype: DType, make: Callable[[Values], Tensor]) -> Value:
        if key not in self.extras:
            self.extras[key] = self.graph.input(Role.INVARIANT, shape, dtype), make
        return self.extras[key][0]

    def _is_real(self, shape: Sizes, axis: int) -> Value:
        size = shape[axis]
        (room,) = self._room([size])
        line = self._extra(size, (room,), DType.BOOL, lambda values: torch.arange(room) < values[size.number])
        return line.reshape(with_size((1,) * len(shape), axis, room))

    def _selected(self, x: Value, shape: Sizes, axes: Iterable[int], other: Value | float) -> Value:
        for axis in sorted(set(axes) & set(_changing(shape))):
            x = self._is_real(shape, axis).where(x, other)
        return x

    def _zeroed(self, at: int, axes: Iterable[int]) -> Value:
        """An operand whose spare elements would be added to real ones."""
        x = self._values[at]
        return x if at in self._clean else self._selected(x, self.pattern.nodes[at].shape, axes, 0)

    def _sealed(self, x: Value, shape: Sizes, axes: Iterable[int]) -> Value:
        """A result whose spare cotangents would be. Its value is the same, so a forward pays nothing."""
        return self._selected(x, shape, axes, x.detach()) if x.dtype.is_float else x

    def _resized(self, x: Value, axis: int, room: int) -> Value:
        if room <= x.shape[axis]:
            return x.slice(axis, 0, room)
        zeros = self.graph.const(0, with_size(x.shape, axis, room - x.shape[axis]), x.dtype)
        return self.graph.join([x, zeros], axis)

    def _picked(self, x: Value, axis: int, room: int, places: Callable[[Values], Tensor]) -> Value:
        """Elements from places along an axis that are known only at the launch."""
        index = self._extra(places, (room,), DType.INT64, lambda values: padded_to(places(values), (room,)))
        order = [*range(axis), *range(axis + 1, len(x.shape)), axis]
        lines = x.transpose(order)
        picked = lines.gather(index.broadcast((*lines.shape[:-1], room)))
        return picked.transpose([order.index(each) for each in range(len(order))])

    def _const(self, node: Node) -> Value:
        (number,), shape, dtype = node.attrs, self._room(node.shape), node.dtype
        if type(number) is not Symbol:
            return self.graph.copy(node._replace(shape=shape), [])

        def make(values: Values) -> Tensor:
            return torch.tensor(
                node._replace(attrs=(values[number.number],)).number, dtype=TORCH_DTYPES[dtype]
            )

        return self._extra((number, dtype), (), dtype, make).broadcast(shape)

    def _broadcast(self, node: Node, x: Value) -> Value:
        (old,) = self._shapes(node)
        repeated = [axis for axis, size in enumerate(old) if size != node.shape[axis]]
        if any(old[axis] != 1 for axis in repeated):
            raise Unpaddable
        return self._sealed(x.broadcast(self._room(node.shape)), node.shape, repeated)

    def _transpose(self, node: Node, x: Value) -> Value:
        if node.args[0] in self._clean:
            self._clean.add(len(self._values))
        return x.transpose(node.attrs)

    def _reshape(self, node: Node, x: Value) -> Value:
        (old,) = self._shapes(node)
        old_runs, runs = _runs(old), _runs(node.shape)
        if old_runs == runs:
            if node.args[0] in self._clean:
                self._clean.add(len(self._values))
            return x.reshape(self._room(node.shape))
        if min(len(old_runs), len(runs)) > 1 and old_runs[:-2] == runs[:-2]:
            # The changing axis is the outermost of those merged or split, so real elements still come first.
            lines = x.reshape((math.prod(self._room(runs[:-2])), math.prod(self._room(old_runs[-2:]))))
            room = self._settled(runs[-2], -(-lines.shape[1] // runs[-1]))
            return self._resized(lines, 1, room * runs[-1]).reshape(self._room(node.shape))
        shared = 0
        while old[shared : shared + 1] == node.shape[shared : shared + 1]:
            shared += 1
        old_room, shape = x.shape[shared:], self._room(node.shape)

        def places(values: Values) -> Tensor:
            real = tuple([slice(value_in(size, values)) for size in old[shared:]])
            moved = torch.arange(math.prod(old_room)).view(old_room)[real]
            moved = moved.reshape([value_in(size, values) for size in node.shape[shared:]])
            return padded_to(moved, shape[shared:]).flatten()

        lines = x.reshape((*x.shape[:shared], math.prod(old_room)))
        picked = self._picked(lines, shared, math.prod(shape[shared:]), places)
        return self._sealed(picked.reshape(shape), node.shape, range(shared, len(shape)))

    def _slice(self, node: Node, x: Value) -> Value:
        (old,), (axis, start, _, step) = self._shapes(node), node.attrs
        size, whole = node.shape[axis], -(-x.shape[axis] // step)
        lost = {-(-value_in(old[axis], sample) // step) - value_in(size, sample) for sample in self._samples}
        room = self._settled(size, whole - lost.pop() if len(lost) == 1 else whole)
        if type(start) is Symbol:

            def places(values: Values) -> Tensor:
                return values[start.number] + step * torch.arange(value_in(size, values))  # type: ignore[no-any-return]

            return self._sealed(self._picked(x, axis, room, places), node.shape, [axis])
        stop = start + (room - 1) * step + 1
        piece = self._resized(x, axis, max(stop, x.shape[axis])).slice(axis, start, stop, step)
        return self._sealed(piece, node.shape, [axis])

    def _join(self, node: Node, *args: Value) -> Value:
        (axis,), shapes, pieces = node.attrs, self._shapes(node), list(args)
        first = next((at for at, shape in enumerate(shapes) if axis in _changing(shape)), len(pieces) - 1)
        later = [piece.node for piece in pieces[first + 1 :]]
        room = self._settled(node.shape[axis], sum([piece.shape[axis] for piece in pieces]))
        if all(piece.op is Op.CONST and piece.attrs == later[0].attrs for piece in later):
            if later:  # As round a convolution: the constant starts among the spare elements.
                pieces[first] = self._selected(pieces[first], shapes[first], [axis], later[0].number)
                short = room - sum([piece.shape[axis] for piece in pieces])
                if short > 0:
                    rest = with_size(later[0].shape, axis, short)
                    pieces.append(self.graph.const(later[0].number, rest, node.dtype))
            return self._resized(self.graph.join(pieces, axis), axis, room)
        rooms = [piece.shape[axis] for piece in pieces]

        def places(values: Values) -> Tensor:
            runs = zip(torch.arange(sum(rooms)).split(rooms), shapes, strict=True)
            return torch.cat([run[: value_in(shape[axis], values)] for run, shape in runs])

        return self._sealed(
            self._picked(self.graph.join(pieces, axis), axis, room, places), node.shape, [axis]
        )

    def _sum(self, node: Node, x: Value) -> Value:
        return self._zeroed(node.args[0], node.attrs).sum(node.attrs)

    def _max(self, node: Node, x: Value) -> Value:
        (shape,), axes = self._shapes(node), node.attrs
        peak = self._selected(x, shape, axes, -math.inf if x.dtype.is_float else _LOWEST).max(axes)
        is_masked = not set(axes).isdisjoint(_changing(shape))
        if not (is_masked and x.dtype.is_float and len(self._values) in self._differentiated):
            return peak
        # If all are -inf, the spare elements would tie with them, and take a share of the gradient.
        is_lowest = peak.equals(-math.inf)
        mean = self._selected(x, shape, axes, 0).sum(axes) / self._selected(x.full(1), shape, axes, 0).sum(
            axes
        )
        return is_lowest.where(mean, peak)

    def _matmul(self, node: Node, x: Value, matrix: Value) -> Value:
        """The matrix's gradient is a sum over all the other axes."""
        axes = range(len(x.shape))
        product = self.graph.add(Op.MATMUL, [self._zeroed(node.args[0], axes), matrix], node.attrs)
        return self._sealed(product, node.shape, axes)

    def _bmm(self, node: Node, a: Value, b: Value) -> Value:
        axes = range(len(a.shape))[-2:]
        return self._sealed(
            self._zeroed(node.args[0], axes) @ self._zeroed(node.args[1], axes), node.shape, axes
        )

    def _take(self, node: Node, table: Value, index: Value) -> Value:
        return self._sealed(table.take(index), node.shape, range(len(index.shape)))

    def _gather(self, node: Node, x: Value, index: Value) -> Value:
        return self._sealed(x.gather(index), node.shape, [len(x.shape) - 1])

    def _scatter(self, node: Node, x: Value, index: Value) -> Value:
        return self._zeroed(node.args[0], [len(x.shape) - 1]).scatter(index, self._room(node.shape)[-1])

    def _overwrite(self, node: Node, x: Value, index: Value, values: Value) -> Value:
        shape, last = self._shapes(node)[1], len(x.shape) - 1
        if last not in _changing(shape):
            return x.overwrite(index, values)
        room = x.shape[last]  # Spare writes go to one more element, which is dropped.
        places = self._selected(index, shape, [last], room)
        return self._resized(x, last, room + 1).overwrite(places, values).slice(last, 0, room)

    def _argsort(self, node: Node, x: Value) -> Value:
        """The sort is stable, so spare elements stay behind any that tie with them."""
        return self._selected(
            x, node.shape, [len(x.shape) - 1], math.nan if x.dtype.is_float else _HIGHEST
        ).argsort()

    def _recur(self, node: Node, a: Value, b: Value) -> Value:
        last, reverse = len(a.shape) - 1, bool(node.attrs[0])
        if last not in _changing(node.shape):
            return a.recur(b, reverse)
        is_real = self._is_real(node.shape, last)
        # The first factor that a run meets is never read.
        a = (is_real.shift(False, reverse=True) if reverse else is_real).where(a, 0)
        return is_real.where(a.recur(is_real.where(b, 0), reverse), 0)

    def _custom(self, node: Node, *args: Value) -> Value:
        inner = _Builder(node.attrs[0], self.capacities, self._capacity_of, self._samples, is_backward=True)
        backward = inner.finish()
        extras = [self._extra(key, x.shape, x.dtype, make) for key, (x, make) in inner.extras.items()]
        return self.graph.add(Op.CUSTOM, [*args, *extras], (backward, node.attrs[1]))


_RULES: dict[Op, Callable[..., Value]] = {
    Op.CONST: _Builder._const,
    Op.BROADCAST: _Builder._broadcast,
    Op.TRANSPOSE: _Builder._transpose,
    Op.RESHAPE: _Builder._reshape,
    Op.SLICE: _Builder._slice,
    Op.JOIN: _Builder._join,
    Op.SUM: _Builder._sum,
    Op.MAX: _Builder._max,
    Op.MATMUL: _Builder._matmul,
    Op.BMM: _Builder._bmm,
    Op.TAKE: _Builder._take,
    Op.GATHER: _Builder._gather,
    Op.SCATTER: _Builder._scatter,
    Op.OVERWRITE: _Builder._overwrite,
    Op.ARGSORT: _Builder._argsort,
    Op.RECUR: _Builder._recur,
    Op.CUSTOM: _Builder._custom,
}


def _changing(shape: Sizes) -> list[int]:
    return [axis for axis, size in enumerate(shape) if type(size) is Symbol]


def _runs(shape: Sizes) -> list[Any]:
    """The symbols, and the product of the fixed sizes before, between and after them."""
    runs: list[Any] = [1]
    for size in shape:
        if type(size) is Symbol:
            runs += [size, 1]
        else:
            runs[-1] *= size
    return runs
