"""Draws a step function, as source that a failure can print."""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from hypothesis import strategies as st
from support.fuzzing.expressions import FAMILIES
from support.fuzzing.oracle import PLAIN_NAMES

# On both sides of each vector width, and of the widest tile of a product.
WIDTHS = (3, 1, 2, 4, 5, 7, 8, 9, 15, 16, 17, 19, 32, 33, 67)
_MOST_ELEMENTS, _MOST_AXES = 300, 3
_PROBE_ROWS = 2


class Cell(NamedTuple):
    """`step` takes and returns lists. Shapes leave out the axes of time and batch."""

    source: str
    carries: tuple[tuple[int, ...], ...]
    inputs: tuple[tuple[int, ...], ...]
    weights: tuple[tuple[int, ...], ...]  # Named w0, w1...
    rows: tuple[tuple[int, ...], ...]  # Named r0, r1...


class Writer:
    """A step under construction. Running each line on blank tensors tells its shape."""

    def __init__(self, pick):
        self.pick, self.lines, self.shapes, self.unused = pick, [], {}, []
        self.declared = {"h": [], "x": [], "w": [], "r": []}
        self._probes = dict(PLAIN_NAMES)

    def declare(self, kind, shape):
        name = f"{kind}{len(self.declared[kind])}"
        self.declared[kind].append(shape)
        self._probes[name] = torch.ones(shape if kind == "w" else (_PROBE_ROWS, *shape))
        if kind in "hx":
            self.shapes[name] = shape
            self.unused.append(name)
        return name

    def assign(self, expression):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        self._probes[name] = eval(expression, self._probes)
        shape = self.shapes[name] = tuple(self._probes[name].shape[1:])
        if len(shape) > _MOST_AXES:
            return self.assign(f"{name}.flatten(1, 2)")
        if math.prod(shape) > _MOST_ELEMENTS:
            axis = shape.index(max(shape))
            return self.assign(f"{name}.narrow({axis + 1}, 1, {shape[axis] // 3})")
        return name

    def take(self):
        """Mostly a value that nothing has used yet, so that few lines are dead."""
        if self.unused and self.pick((True, True, True, False)):
            return self.unused.pop(self.pick((-1, -1, 0)))
        return self.pick(list(self.shapes))

    def fit(self, name, shape):
        """An expression of this shape that depends on the value."""
        have, want = math.prod(self.shapes[name]), math.prod(shape)
        if self.shapes[name] == shape:
            return name
        flat = name if len(self.shapes[name]) == 1 else f"{name}.reshape(-1, {have})"
        if have != want and have * want < 5000 and self.pick((False, True)):
            flat = f"({flat} @ {self.declare('w', (have, want))})"
        elif have != want:
            flat = (f"{flat}.repeat(1, {-(-want // have)})" if have < want else flat) + f"[:, -{want}:]"
        return flat if len(shape) == 1 else f"{flat}.reshape{(-1, *shape)}".replace(",)", ")")

    def add_op(self, family):
        least_rank, templates = FAMILIES[family]
        name = self.take()
        while len(self.shapes[name]) < least_rank:
            size = self.pick(WIDTHS[:5])
            name = self.assign(f"{name}[..., None] * {self.fit(self.take(), (size,))}" + self._spread(name))
        self.unused.append(self.assign(self.pick(templates).format_map(Operand(self, name))))

    def _spread(self, name):
        return "[:, None]" * len(self.shapes[name])


class Operand:
    """The fields of one use of a template."""

    def __init__(self, writer, name):
        self.a, self._writer, self._pick, self._shape = name, writer, writer.pick, writer.shapes[name]
        self._pending = [name]
        self.weight = _ByShape(self, lambda shape: writer.declare("w", shape))
        self.row = _ByShape(self, lambda shape: writer.declare("r", shape))
        self.value = _ByShape(self, lambda shape: writer.fit(self._next_value(), shape))

    def __getitem__(self, field):
        return getattr(self, field)

    def _next_value(self):
        return self._pending.pop() if self._pending else self._writer.take()

    def _broadcastable(self):
        writer, shape = self._writer, tuple(self._pick((size, size, size, 1)) for size in self._shape)
        kind = self._pick(("value", "value", "value", "w", "r"))
        if kind == "value":
            return writer.fit(writer.take(), shape)
        return writer.declare(kind, shape[self._pick(range(len(shape) + 1)) :] if kind == "w" else shape)

    b = c = property(_broadcastable)
    like = property(lambda self: self._writer.fit(self._writer.take(), self._shape))
    noise = property(lambda self: self._writer.declare("r", self._shape))  # It breaks ties.
    square = cached_property(lambda self: self._writer.declare("w", (self.last, self.last)))
    number = property(lambda self: self._pick((0.37, -1.21, 2)))
    flag = property(lambda self: self._pick((False, True)))
    n = cached_property(lambda self: self._pick(WIDTHS))
    k = cached_property(lambda self: self._pick((2, 3, 1, 5)))
    last = property(lambda self: self._shape[-1])
    dim = cached_property(lambda self: self._pick([*range(-len(self._shape), len(self._shape) + 1)]) or -1)
    size = property(lambda self: (_PROBE_ROWS, *self._shape)[self.dim])
    start = cached_property(lambda self: self._pick(range(self.size)))
    length = cached_property(lambda self: self.size - self.start - self._pick(range(self.size - self.start)))


class _ByShape:
    def __init__(self, operand, make):
        self._operand, self._make = operand, make

    def __getitem__(self, sizes):
        return self._make(eval(f"({sizes},)", {}, self._operand))


@st.composite
def cells(draw, families=tuple(FAMILIES)):
    def pick(options):
        return options[draw(st.integers(0, len(options) - 1))]

    writer = Writer(pick)
    rank = pick((1, 1, 1, 1, 1, 1, 2, 2, 2, 3, 0))

    def new_shape():
        return (*[pick(WIDTHS[:5]) for _ in range(rank - 1)], pick(WIDTHS[: 5 if rank > 2 else None]))[:rank]

    usual = new_shape()
    for kind, counts in (("x", (1, 1, 1, 1, 1, 2, 0)), ("h", (1, 1, 1, 1, 2, 2, 3, 0))):
        for _ in range(pick(counts) or (kind == "h" and not writer.shapes)):
            writer.declare(kind, pick((usual, usual, usual, new_shape())))
    for _ in range(pick((1, 2, 2, 3, 3, 4, 6))):
        writer.add_op(pick(families[:2] if rank == 0 else (*families, "binary", "products")))

    carries = []
    for position, shape in enumerate(writer.declared["h"]):
        form = pick(("{}.tanh()", "0.5 * h{position} + {}.sin()", "{}"))
        carries.append(form.format(writer.fit(writer.take(), shape), position=position))
    outputs = [*writer.unused, *[writer.take() for _ in range(pick((1, 0)) or not carries)]]

    def unpack(kind, whole):
        return f"[{', '.join(f'{kind}{i}' for i in range(len(writer.declared[kind])))}] = {whole}"

    body = [unpack("h", "carry"), unpack("x", "x or ()"), *writer.lines]
    body.append(f"return [{', '.join(carries)}], [{', '.join(outputs)}]")
    source = "\n    ".join(["def step(carry, x):", *body])
    return Cell(source, *(tuple(writer.declared[kind]) for kind in "hxwr"))
