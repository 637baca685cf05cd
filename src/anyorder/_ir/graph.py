"""Builds a body. Equal nodes are one node, and ops that change nothing are never added."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from anyorder._ir.ops import LARGEST_FLOAT32, DType, Form, MalformedScan, Node, Op, Shape
from anyorder._ir.scan import Input, Result, Role, Scan
from anyorder._ir.signatures import ELEMENTWISE, result_type

# The constant that leaves the other argument as it is, when it stands second.
_NEUTRAL = {
    **dict.fromkeys((Op.ADD, Op.SUB, Op.OR), ("0.0", "0")),
    **dict.fromkeys((Op.MUL, Op.DIV, Op.POW), ("1.0", "1")),
}


class Graph:
    """A body under construction."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.roles: list[Role] = []
        self.inputs: list[Value] = []
        self._positions: dict[Node, int] = {}

    @classmethod
    def of(cls, scan: Scan) -> Graph:
        """A graph that starts as the scan's body, with every node in the same position."""
        graph = cls()
        for port in scan.inputs:
            graph.input(*port)
        graph.nodes = list(scan.nodes)
        graph._positions = {node: index for index, node in enumerate(scan.nodes)}
        return graph

    def input(self, role: Role, shape: Shape, dtype: DType) -> Value:
        value = self._intern(Node(Op.INPUT, (), shape, dtype, (len(self.inputs),)))
        self.roles.append(role)
        self.inputs.append(value)
        return value

    def const(self, number: float, shape: Shape, dtype: DType) -> Value:
        exact = float(number) if dtype.is_float else int(bool(number) if dtype is DType.BOOL else number)
        if dtype is DType.FLOAT32 and abs(exact) > LARGEST_FLOAT32:
            exact = array("f", [exact])[0]  # PyTorch refuses to round it to infinity.
        return self._intern(Node(Op.CONST, (), shape, dtype, (repr(exact),)))

    def add(self, op: Op, args: Sequence[Value], attrs: tuple[Any, ...] = ()) -> Value:
        """Any op but a leaf, on arguments that already have the shapes and dtypes it needs."""
        shape, dtype = result_type(op, [arg.node for arg in args], attrs)
        if op in ELEMENTWISE:
            simpler = self._simpler_elementwise(op, args, attrs, shape)
        else:
            simpler = self._simpler_movement(op, args, attrs, shape)
        if simpler is not None:
            return simpler
        return self._intern(Node(op, tuple([arg.index for arg in args]), shape, dtype, attrs))

    def copy(self, node: Node, args: Sequence[Value]) -> Value:
        """Another graph's node, on arguments from this one."""
        return self._intern(node) if node.op is Op.CONST else self.add(node.op, args, node.attrs)

    def replay(self, nodes: Sequence[Node], values: dict[int, Value], indices: Iterable[int]) -> None:
        """Copies those of another graph's nodes that `values` lacks, and adds them to it."""
        for index in sorted(set(indices) - values.keys()):
            values[index] = self.copy(nodes[index], [values[arg] for arg in nodes[index].args])

    def inline(self, body: Scan, args: Sequence[Value]) -> list[Value]:
        """The results of one step of a scan."""
        values = dict(enumerate(args))
        self.replay(body.nodes, values, range(len(body.nodes)))
        return [values[result.node] for result in body.results]

    def elementwise(self, op: Op, *args: Value | float, attrs: tuple[Any, ...] = ()) -> Value:
        """Broadcasts as NumPy does. Numbers take the dtype of the last value."""
        values = [arg for arg in args if isinstance(arg, Value)]
        shape, dtype = broadcast_shapes([value.shape for value in values]), values[-1].dtype
        whole = [x.broadcast(shape) if isinstance(x, Value) else self.const(x, shape, dtype) for x in args]
        return self.add(op, whole, attrs)

    def join(self, pieces: Sequence[Value], axis: int) -> Value:
        return self.add(Op.JOIN, pieces, (axis,))

    def finish(
        self,
        results: Sequence[tuple[Role, Value | Sequence[Value]]],
        *,
        reverse: bool = False,
        live: Value | None = None,
        half_products: str | None = None,
    ) -> Scan:
        """The scan of all the inputs, in the order they were made, and of the nodes that the results need."""
        listed = [(role, [terms] if isinstance(terms, Value) else terms) for role, terms in results]
        needed = [False] * len(self.nodes)
        for _, terms in listed:
            for value in terms:
                needed[value.index] = True
        for index in range(len(needed) - 1, -1, -1):
            if needed[index]:
                for arg in self.nodes[index].args:
                    needed[arg] = True
        nodes = [value.node for value in self.inputs]
        moved = {value.index: position for position, value in enumerate(self.inputs)}
        for index, node in enumerate(self.nodes):
            if needed[index] and node.op is not Op.INPUT:
                moved[index] = len(nodes)
                nodes.append(node._replace(args=tuple([moved[arg] for arg in node.args])))
        return Scan(
            tuple(nodes),
            tuple([Input(role, x.shape, x.dtype) for role, x in zip(self.roles, self.inputs, strict=True)]),
            tuple([Result(role, tuple([moved[value.index] for value in terms])) for role, terms in listed]),
            reverse,
            None if live is None else moved[live.index],
            half_products,
        )

    def finish_like(
        self,
        original: Scan,
        results: Sequence[tuple[Role, Value | Sequence[Value]]],
        *,
        reverse: bool | None = None,
        live: Value | None = None,
    ) -> Scan:
        """As `finish`, for a scan made from another, whose flags it keeps."""
        return self.finish(
            results,
            reverse=original.reverse if reverse is None else reverse,
            live=live,
            half_products=original.half_products,
        )

    def _intern(self, node: Node) -> Value:
        index = self._positions.get(node)
        if index is None:
            index = self._positions[node] = len(self.nodes)
            self.nodes.append(node)
        return Value(self, index)

    def _simpler_elementwise(
        self, op: Op, args: Sequence[Value], attrs: tuple[Any, ...], shape: Shape
    ) -> Value | None:
        first, last = args[0].node, args[-1].node
        if op in _NEUTRAL:
            if last.op is Op.CONST and last.attrs[0] in _NEUTRAL[op]:
                return args[0]
            if first.op is Op.CONST and op in (Op.ADD, Op.MUL, Op.OR) and first.attrs[0] in _NEUTRAL[op]:
                return args[1]
        if op is Op.NEG and first.op is Op.NEG:
            return args[0].args[0]
        if op is Op.ADD and last.op is Op.NEG:
            return args[0] - args[1].args[0]
        if op is Op.CAST and first.dtype is attrs[0]:
            return args[0]
        if op is Op.CAST and first.op is Op.CONST and first.number in (0, 1):  # Others may round.
            return self.const(first.number, shape, attrs[0])
        if op is Op.WHERE and first.op is Op.CONST:
            return args[1 if first.number else 2]
        if op is Op.WHERE and args[1].index == args[2].index:
            return args[1]
        if op is not Op.ALIAS and all(arg.node.op in (Op.BROADCAST, Op.CONST) for arg in args):
            return self._before_broadcast(op, args, attrs, shape)
        return None

    def _before_broadcast(
        self, op: Op, args: Sequence[Value], attrs: tuple[Any, ...], shape: Shape
    ) -> Value | None:
        """Work on values that are all repeated is done once, then repeated."""
        sources = [arg.args[0] if arg.node.op is Op.BROADCAST else arg for arg in args]
        shapes = [source.shape for source in sources if source.node.op is not Op.CONST]
        if not shapes or broadcast_shapes(shapes) == shape:
            return None
        small = [self.const(s.node.number, (), s.dtype) if s.node.op is Op.CONST else s for s in sources]
        return self.elementwise(op, *small, attrs=attrs).broadcast(shape)

    def _simpler_movement(
        self, op: Op, args: Sequence[Value], attrs: tuple[Any, ...], shape: Shape
    ) -> Value | None:
        x = args[0]
        inner = x.node
        if op in (Op.BROADCAST, Op.RESHAPE, Op.SLICE, Op.JOIN, Op.SUM, Op.MAX) and shape == inner.shape:
            return x
        if op in (Op.BROADCAST, Op.RESHAPE, Op.SLICE, Op.TRANSPOSE) and inner.op is Op.CONST:
            return self.const(inner.number, shape, inner.dtype)
        if op in (Op.BROADCAST, Op.RESHAPE) and inner.op is op:
            return self.add(op, x.args, attrs)
        if op is Op.TRANSPOSE:
            if inner.op is Op.TRANSPOSE:
                return x.args[0].transpose([inner.attrs[axis] for axis in attrs])
            long_axes = [axis for axis in attrs if inner.shape[axis] > 1]
            if long_axes == sorted(long_axes):
                return x.reshape(shape)
        if op is Op.SLICE and inner.op is Op.JOIN and inner.attrs[0] == attrs[0]:
            axis, start, stop, step = attrs
            offset = 0
            for piece in x.args:
                if offset <= start and stop <= offset + piece.shape[axis]:
                    return piece.slice(axis, start - offset, stop - offset, step)
                offset += piece.shape[axis]
        return None


class Value:
    """A node of a graph under construction. Axes count from zero and are never negative."""

    __slots__ = ("dtype", "graph", "index", "node", "shape")

    def __init__(self, graph: Graph, index: int) -> None:
        self.graph = graph
        self.index = index
        self.node = graph.nodes[index]
        self.shape, self.dtype = self.node.shape, self.node.dtype

    @property
    def args(self) -> list[Value]:
        return [Value(self.graph, arg) for arg in self.node.args]

    def apply(self, op: Op, *others: Value | float) -> Value:
        """An elementwise op with this value as its first argument."""
        return self.graph.elementwise(op, self, *others)

    def where(self, if_true: Value | float, if_false: Value | float) -> Value:
        return self.apply(Op.WHERE, if_true, if_false)

    def full(self, number: float) -> Value:
        """A constant of this shape and dtype."""
        return self.graph.const(number, self.shape, self.dtype)

    def cast(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else self.graph.add(Op.CAST, [self], (dtype,))

    def detach(self) -> Value:
        return self.apply(Op.DETACH) if self.dtype.is_float and self.node.op is not Op.CONST else self

    def equals(self, other: Value | float) -> Value:
        return self.apply(Op.EQ, other)

    def differs(self, other: Value | float) -> Value:
        return self.apply(Op.NE, other)

    def __lt__(self, other: Value | float) -> Value:
        return self.apply(Op.LT, other)

    def __le__(self, other: Value | float) -> Value:
        return self.apply(Op.LE, other)

    def __gt__(self, other: Value | float) -> Value:
        return self.graph.elementwise(Op.LT, other, self)

    def __ge__(self, other: Value | float) -> Value:
        return self.graph.elementwise(Op.LE, other, self)

    def __and__(self, other: Value | int) -> Value:
        return self.apply(Op.AND, other)

    def __or__(self, other: Value | int) -> Value:
        return self.apply(Op.OR, other)

    def __xor__(self, other: Value | int) -> Value:
        return self.apply(Op.XOR, other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.apply(Op.ABS)

    def __neg__(self) -> Value:
        return self.apply(Op.NEG)

    def __add__(self, other: Value | float) -> Value:
        return self.apply(Op.ADD, other)

    def __sub__(self, other: Value | float) -> Value:
        return self.apply(Op.SUB, other)

    def __mul__(self, other: Value | float) -> Value:
        return self.apply(Op.MUL, other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.apply(Op.DIV, other)

    def __radd__(self, other: float) -> Value:
        return self + other

    def __rmul__(self, other: float) -> Value:
        return self * other

    def __rsub__(self, other: float) -> Value:
        return self.graph.elementwise(Op.SUB, other, self)

    def __rtruediv__(self, other: float) -> Value:
        return self.graph.elementwise(Op.DIV, other, self)

    def power(self, exponent: float) -> Value:
        """A fixed power. Small whole and half exponents become products and roots, which are much faster."""
        if exponent == 0:
            return self.full(1)
        if exponent == 1:
            return self
        if exponent == 1:
            return self
        if exponent == 0.5:
            return self.apply(Op.SQRT)
        if exponent in (-0.5, -1, -2):
            return 1 / self.power(-exponent)
        if exponent in (2, 3, 4):
            return self.power(exponent - 1) * self
        return self.apply(Op.POW, exponent)

    def broadcast(self, shape: Shape) -> Value:
        if shape == self.shape:
            return self
        same_rank = self.reshape((1,) * (len(shape) - len(self.shape)) + self.shape)
        return self.graph.add(Op.BROADCAST, [same_rank], shape)

    def reshape(self, shape: Sequence[int]) -> Value:
        shape = tuple(shape)
        return self if shape == self.shape else self.graph.add(Op.RESHAPE, [self], shape)

    def transpose(self, permutation: Sequence[int]) -> Value:
        return self.graph.add(Op.TRANSPOSE, [self], tuple(permutation))

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> Value:
        return self.graph.add(Op.SLICE, [self], (axis, start, stop, step))

    def sum(self, axes: Sequence[int]) -> Value:
        return self.graph.add(Op.SUM, [self], tuple(sorted(axes))) if axes else self

    def max(self, axes: Sequence[int]) -> Value:
        return self.graph.add(Op.MAX, [self], tuple(sorted(axes))) if axes else self

    def matmul(self, matrix: Value, transposed: bool = False) -> Value:
        return self.graph.add(Op.MATMUL, [self, matrix], (int(transposed),))

    def outer(self, other: Value, heads: bool = False) -> Value:
        return self.graph.add(Op.OUTER, [self, other], (int(heads),))

    def take(self, index: Value) -> Value:
        return self.graph.add(Op.TAKE, [self, index])

    def put(self, index: Value, rows: int) -> Value:
        return self.graph.add(Op.PUT, [self, index], (rows,))

    @property
    def mT(self) -> Value:
        rank = len(self.shape)
        return self.transpose((*range(rank - 2), rank - 1, rank - 2))

    def __matmul__(self, other: Value) -> Value:
        if self.shape[-1] == 1 == other.shape[-2]:  # Nothing is summed, so it fuses with its neighbours.
            return self * other
        return self.graph.add(Op.BMM, [self, other])

    def solve(self, other: Value, form: int = Form.GENERAL) -> Value:
        return self.graph.add(Op.SOLVE, [self, other], (form,))

    def argsort(self) -> Value:
        return self.graph.add(Op.ARGSORT, [self])

    def gather(self, index: Value) -> Value:
        return self.graph.add(Op.GATHER, [self, index])

    def scatter(self, index: Value, width: int) -> Value:
        return self.graph.add(Op.SCATTER, [self, index], (width,))

    def overwrite(self, index: Value, values: Value) -> Value:
        return self.graph.add(Op.OVERWRITE, [self, index, values])

    def recur(self, addend: Value, reverse: bool = False) -> Value:
        """All of h[i] = self[i] h[i-1] + addend[i] along the last axis, from zero."""
        return self.graph.add(Op.RECUR, [self, addend], (int(reverse),))

    def shift(self, fill: float, reverse: bool = False) -> Value:
        """Each element of the last axis moved one place on, or back, with `fill` in the place left empty."""
        axis, width = len(self.shape) - 1, self.shape[-1]
        edge = self.graph.const(fill, (*self.shape[:-1], 1), self.dtype)
        if width == 1:
            return edge
        pieces = [self.slice(axis, 1, width), edge] if reverse else [edge, self.slice(axis, 0, width - 1)]
        return self.graph.join(pieces, axis)


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape != result:
            rank = max(len(shape), len(result))
            left, right = (1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape
            if any(a != b and a != 1 and b != 1 for a, b in zip(left, right, strict=True)):
                raise MalformedScan(f"shapes {list(shapes)} do not broadcast")
            result = tuple([max(a, b) for a, b in zip(left, right, strict=True)])
    return result
