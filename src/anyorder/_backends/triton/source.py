"""Prints a scan as one Triton kernel, whose state stays in registers and whose matrices stay on chip.

Time is cut into `chunks` of `span` steps, and each chunk of each batch row is one row of a tile. A recurrence
is one chunk, and a scan without carries has a chunk for each step. Every name in the source is made here.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anyorder._backends.kernel import TORCH_DTYPES
from anyorder._backends.triton.expressions import (
    COMBINED_BY,
    COMBINERS,
    NEAREST_TF32,
    POINTER_TYPES,
    TYPES,
    constant_source,
    elementwise_source,
    neutral_term,
)
from anyorder._backends.triton.lanes import Elements, index_formula, is_count, terms_of, works_on_lines
from anyorder._backends.triton.lines import BITS, FROM_BITS, LINE_FUNCTIONS
from anyorder._backends.triton.tiles import Read, Tile, Tiles, without_repeats
from anyorder._backends.triton.tiling import Tiling, choose_tiling
from anyorder._ir.ops import DType, Op
from anyorder._ir.scan import Role, Scan
from anyorder._ir.signatures import ELEMENTWISE, REDUCTIONS

KERNEL_NAME = "anyorder_scan"


class Source(NamedTuple):
    """The kernel takes four sizes, then each operand and each result with its three leading strides."""

    text: str
    signature: tuple[tuple[str, str], ...]
    tiling: Tiling
    matrix_bytes: int
    unrolled: int  # The elements that one thread computes, of the values that outnumber the threads.


class Place(NamedTuple):
    positions: Elements  # Where each element of the first part lies in the whole.
    strides: list[int]  # From one part to the next, for each cut.


class Layout(NamedTuple):
    """The scan is one part of a larger one, whose tensors the kernel takes. Each part has its programs."""

    parts: tuple[int, ...]  # How many each cut makes.
    places: list[Place]  # For each operand and result.


def generate(scan: Scan, tf32: bool, gated: bool = False, layout: Layout | None = None) -> Source:
    """A `gated` kernel takes one more tensor, and does nothing if its one element is false."""
    return _Printer(scan, tf32, layout).source(gated)


class _Printer:
    def __init__(self, scan: Scan, tf32: bool, layout: Layout | None) -> None:
        self._layout = layout
        self._scan = scan
        self._tf32 = tf32
        self._tiles = Tiles(scan)
        self._tiling = choose_tiling(scan, max(len(tile.elements) for tile in self._tiles.reads))
        self._before: list[str] = []
        self._step: list[str] = []
        self._after: list[str] = []
        self._variables: dict[str, str] = {}
        self._names: dict[Tile, str] = {}
        self._varying: set[str] = set()
        self._matrices: dict[str, int] = {}

    def source(self, gated: bool) -> Source:
        scan = self._scan
        for tile, reads in self._tiles.reads.items():
            self._names[tile] = self._compute(tile, reads)
        for position in range(len(scan.results)):
            self._store_result(position)
        self._advance_state()

        signature = [(size, "i64") for size in ("steps", "span", "chunks", "batch")]
        dtypes = [*(port.dtype for port in scan.inputs), *scan.result_dtypes, *[DType.BOOL] * gated]
        for tensor, dtype in enumerate(dtypes):
            signature.append((f"p{tensor}", POINTER_TYPES[dtype]))
            signature += [(f"p{tensor}_{axis}", "i64") for axis in ("group", "time", "batch")]
        lines = [*self._locate_program(signature[-4][0] if gated else None), *self._before]
        step = [
            "position = chunk * span + step" if scan.carries else "position = chunk",
            f"time = {'steps - 1 - position' if scan.reverse else 'position'}",
            "active = present & (position < steps)",
            *self._step,
        ]
        lines += ["for step in range(span):", *("    " + line for line in step)] if scan.carries else step
        body = "".join(f"    {line}\n" for line in [*lines, *self._after])
        text = f"{COMBINERS}{LINE_FUNCTIONS}@jit\ndef {KERNEL_NAME}({', '.join(dict(signature))}):\n{body}"
        shares = [self._tiling.share(len(tile.elements)) for tile in self._tiles.reads]
        unrolled = sum(share for share in shares if share > 1)
        return Source(text, tuple(signature), self._tiling, sum(self._matrices.values()), unrolled)

    def _locate_program(self, gate: str | None) -> list[str]:
        rows, lane_blocks = self._tiling.rows, self._tiling.lane_blocks
        lines = [
            f"lane_block = tl.program_id(0) % {lane_blocks}",
            f"program = (tl.program_id(0) // {lane_blocks}).to(tl.int64)",
        ]
        for cut, parts in reversed(list(enumerate(self._layout.parts if self._layout else ()))):
            lines += [f"part{cut} = program % {parts}", f"program = program // {parts}"]
        lines += [
            "rows = chunks * batch",
            f"row_blocks = (rows + {rows - 1}) // {rows}",
            "group = program // row_blocks",
            f"row = program % row_blocks * {rows} + tl.arange(0, {rows})[:, None]",
            "chunk = row // batch",
            "member = row - chunk * batch",
        ]
        if gate:
            lines += [f"is_open = tl.load({gate}).to(tl.int64)", "rows *= is_open", "span *= is_open"]
        return [*lines, "present = row < rows"]

    def _let(self, expression: str, varies: bool = False) -> str:
        """A variable for the expression. What does not vary from step to step is computed before the loop."""
        if expression not in self._variables:
            name = self._variables[expression] = f"v{len(self._variables)}"
            (self._step if varies else self._before).append(f"{name} = {expression}")
            if varies:
                self._varying.add(name)
        return self._variables[expression]

    def _apply(self, template: str, *args: str) -> str:
        return self._let(template.format(*args), not self._varying.isdisjoint(args))

    def _lanes(self, length: int, across: bool = True) -> tuple[str, str]:
        """The number of each lane, and whether it is within the segment."""
        lane = f"tl.arange(0, {self._tiling.width(length)})[{'None, :' if across else ':, None'}]"
        if self._tiling.lane_blocks > 1 and length > 1:
            lane += f" + lane_block * {self._tiling.lanes}"
        lane = self._let(lane)
        return lane, self._let(f"{lane} < {length}")

    def _offsets(self, elements: Elements, across: bool = True) -> tuple[str, str]:
        lane, within = self._lanes(len(elements), across)
        return self._let(index_formula(elements, lane)), within

    def _place(self, tensor: int, role: Role, elements: Elements) -> tuple[str, str]:
        """Pointers to some elements of an operand or result, and their mask."""
        start = f"p{tensor} + group * p{tensor}_group"
        if self._layout:
            positions, strides = self._layout.places[tensor]
            start += "".join(f" + part{cut} * {stride}" for cut, stride in enumerate(strides))
            elements = positions[elements]
        offsets, within = self._offsets(elements)
        if role is Role.INVARIANT:
            return f"{self._let(start)} + {offsets}", within
        start = self._let(f"{start} + member * p{tensor}_batch")
        varies = role is Role.SEQUENCE
        time, rows = ("time", "active") if varies else ("chunk", "present")
        start = self._let(f"{start} + {time} * p{tensor}_time", varies)
        return f"{start} + {offsets}", self._let(f"{rows} & {within}", varies)

    def _load(self, operand: int, elements: Elements) -> str:
        role = self._scan.inputs[operand].role
        pointers, mask = self._place(operand, role, elements)
        return self._let(f"tl.load({pointers}, mask={mask}, other=0)", role is Role.SEQUENCE)

    def _compute(self, tile: Tile, reads: Sequence[Read]) -> str:
        node = self._scan.nodes[tile.node]
        args = [self._names[read.tile] for read in reads]
        if node.op is Op.INPUT:
            value = self._load(tile.node, tile.elements)
            if tile.node in self._scan.carries:
                self._varying.add(value)
            return value
        if node.op is Op.CONST:
            return self._let(constant_source(node.number, node.dtype))
        if is_count(self._scan, node):
            places, width = tile.elements % node.shape[-1], node.shape[-1]
            counts, _ = self._offsets(without_repeats(width - places if node.attrs[0] else places + 1))
            return self._apply(elementwise_source(Op.CAST, node.dtype), counts)
        if works_on_lines(self._scan, node):
            return self._along_line(tile, reads)
        if node.op is Op.MATMUL:
            return self._fold(Op.ADD, node.dtype, [self._product(tile, read) for read in reads])
        if node.op in REDUCTIONS:
            for position, read in enumerate(reads):
                if read.places is not None:
                    args[position] = self._reduce(node.op, node.dtype, args[position], len(read.places))
            return self._fold(COMBINED_BY[node.op], node.dtype, args)
        if node.op in ELEMENTWISE:
            return self._apply(elementwise_source(node.op, node.dtype), *args)
        return args[0]

    def _fold(self, op: Op, dtype: DType, terms: Sequence[str]) -> str:
        return functools.reduce(functools.partial(self._apply, elementwise_source(op, dtype)), terms)

    def _padded(self, op: Op, dtype: DType, value: str, length: int) -> str:
        """The whole tile, ready for a reduction. Until now its spare lanes may have held anything."""
        within, padding = self._lanes(length)[1], self._let(constant_source(neutral_term(op, dtype), dtype))
        shape = self._tiling.shape(length)
        return self._apply(f"tl.broadcast_to(tl.where({within}, {{0}}, {padding}), {shape})", value)

    def _reduce(self, op: Op, dtype: DType, value: str, length: int) -> str:
        if length == 1:
            return value
        template = f"tl.reduce({{0}}, 1, {COMBINED_BY[op].value})[:, None]"
        return self._apply(template, self._padded(op, dtype, value, length))

    def _product(self, tile: Tile, read: Read) -> str:
        """One segment of a vector, times the block of the matrix that leads from it to `tile`."""
        node, places = self._scan.nodes[tile.node], read.places
        assert places is not None
        vector, matrix = self._names[read.tile], node.args[1]
        vectors, depth = terms_of(self._scan, node).shape
        width, heads = node.shape[-1], math.prod(self._scan.nodes[matrix].shape[:-2])
        head = tile.elements[0] // width // (vectors // heads)
        place_stride, column_stride = (1, depth) if node.attrs[0] else (width, 1)
        rows = places * place_stride + head * depth * width
        columns = tile.elements % width * column_stride
        if len(rows) == 1 or len(columns) == 1:
            products = self._fold(Op.MUL, node.dtype, [vector, self._load(matrix, rows + columns)])
            return self._reduce(Op.SUM, node.dtype, products, len(rows))

        pointers, in_width = self._place(matrix, Role.INVARIANT, columns)
        offsets, in_depth = self._offsets(rows, across=False)
        block = self._let(f"tl.load({pointers} + {offsets}, mask={in_width} & {in_depth}, other=0.0)")
        vector, mode = self._padded(Op.SUM, node.dtype, vector, len(rows)), "ieee"
        if self._tf32 and node.dtype is DType.FLOAT32:
            vector, block, mode = self._apply(NEAREST_TF32, vector), self._apply(NEAREST_TF32, block), "tf32"
        area = self._tiling.width(len(rows)) * self._tiling.width(len(columns))
        self._matrices[block] = area * TORCH_DTYPES[node.dtype].itemsize
        dot = f"tl.dot({{0}}, {block}, input_precision='{mode}', out_dtype={TYPES[node.dtype]})"
        return self._apply(dot, vector)

    def _along_line(self, tile: Tile, reads: Sequence[Read]) -> str:
        nodes = self._scan.nodes
        node = nodes[tile.node]
        x, *others = (self._line(arg, reads) for arg in node.args)
        width, places = nodes[node.args[0]].shape[-1], tile.elements % node.shape[-1]
        lane, within = self._lanes(width)
        if node.op is Op.ARGSORT:
            ranks = self._apply(f"ranks({{0}}, {lane}, {width})", x)
            return self._apply(
                f"collect({lane}, {{0}}, {within}, {self._offsets(places)[0]}).to(tl.int64)", ranks
            )
        if node.op is Op.RECUR:
            turn = f"{width - 1} - {lane}" if node.attrs[0] else lane
            line = self._apply(f"recur({{0}}, {{1}}, {turn}, {width})", x, *others)
            return self._moved([(line, np.arange(width))], places, node.dtype)
        if node.op is Op.SCATTER:
            keys = self._apply(f"nearest({{0}}, {node.shape[-1]})", *others)
            return self._apply(f"collect({{0}}, {{1}}, {within}, {self._offsets(places)[0]})", x, keys)
        index = self._moved([(others[0], np.arange(node.shape[-1]))], places, DType.INT64)
        wanted = self._apply(f"nearest({{0}}, {width})", index)
        return self._picked([(x, np.arange(width))], wanted, node.dtype)

    def _line(self, arg: int, reads: Sequence[Read]) -> str:
        """One whole line of an argument, from its segments."""
        node = self._scan.nodes[arg]
        pieces = [
            (self._names[x.tile], x.places) for x in reads if x.tile.node == arg and x.places is not None
        ]
        line = self._moved(pieces, np.arange(node.shape[-1]), node.dtype)
        return self._apply(f"tl.broadcast_to({{0}}, {self._tiling.shape(node.shape[-1])})", line)

    def _moved(self, pieces: Sequence[tuple[str, Elements]], places: Elements, dtype: DType) -> str:
        """Some places of a line, from tiles that each hold the places given beside them."""
        if np.array_equal(pieces[0][1], places):
            return pieces[0][0]
        return self._picked(pieces, self._offsets(places)[0], dtype)

    def _picked(self, pieces: Sequence[tuple[str, Elements]], wanted: str, dtype: DType) -> str:
        bits = [
            self._apply(f"collect({BITS[dtype]}, {{2}}, {{3}}, {{1}})", value, wanted, *self._offsets(places))
            for value, places in pieces
        ]
        return self._apply(FROM_BITS[dtype], self._fold(Op.OR, DType.INT64, bits))

    def _store_result(self, position: int) -> None:
        role, dtype = self._scan.results[position].role, self._scan.result_dtypes[position]
        for number, tile in enumerate(self._tiles.results[position]):
            value = self._names[tile]
            if role is Role.ROW:
                total, shape = f"total{position}_{number}", self._tiling.shape(len(tile.elements))
                self._before.append(f"{total} = tl.full({shape}, 0.0, {TYPES[dtype]})")
                self._step.append(f"{total} += tl.where(active, {value}, 0.0)")
                value = total
            pointers, mask = self._place(len(self._scan.inputs) + position, role, tile.elements)
            lines = self._step if role is Role.SEQUENCE else self._after
            lines.append(f"tl.store({pointers}, {value}, mask={mask})")

    def _advance_state(self) -> None:
        """In two passes, since one carry's next value may be another carry."""
        state = [(self._names[tile], self._names[following]) for tile, following in self._tiles.state.items()]
        self._step += [f"{name}_next = tl.where(active, {following}, {name})" for name, following in state]
        self._step += [f"{name} = {name}_next" for name, _ in state]
