"""Turns a schedule into a `Program`: which values are stored, and which loop computes each one.

Elementwise nodes of one shape fuse into one loop. A value goes to memory only where something reads it at
other indices (a view, a reduction, a product) or in a later loop.
"""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from anyorder._backends.cpu.allocation import allocate
from anyorder._backends.cpu.program import (
    Buffer,
    LastAxisOp,
    Loop,
    MatMul,
    Matrix,
    Outer,
    Program,
    Space,
    Stage,
    Store,
    Total,
    View,
    round_up,
)
from anyorder._backends.cpu.tiles import Tile
from anyorder._ir.ops import ALONG_LAST_AXIS, ELEMENTWISE, REDUCTIONS, VIEWS, Node, Op, Shape
from anyorder._ir.scan import Role, split_total
from anyorder._transforms.analysis import closure
from anyorder._transforms.schedule import Phase, Schedule


class Moment(NamedTuple):
    """Orders the work of one step. A stage's products run after all of its levels."""

    phase: Phase
    stage: int = 0
    level: int = 0

    def next_level(self) -> "Moment":
        return self._replace(level=self.level + 1)


_START, _END = Moment(Phase.BEFORE), Moment(Phase.AFTER, 1 << 30)


def lower(schedule: Schedule, tile: Tile) -> Program:
    """Work that could be done early would have to store its intermediate values for the loop.

    So a first pass finds the loop's busiest stage, and a second moves to it all the work that can wait.
    """
    draft = _Lowering(schedule, tile, {})
    program = draft.program()
    computes: Counter[Moment] = Counter()
    for (when, _), loop in draft.loops.items():
        if when.phase is Phase.LOOP:
            computes[when._replace(level=0)] += len(loop.computes)
    if not computes:
        return program
    ((busiest, _),) = computes.most_common(1)
    nodes = schedule.scan.nodes
    products = [i for i, node in enumerate(nodes) if node.op is Op.MATMUL and draft.ready[i] <= busiest]
    urgent = closure(products, lambda index: nodes[index].args)
    return _Lowering(schedule, tile, {i: busiest for i in range(len(nodes)) if i not in urgent}).program()


class _Lowering:
    def __init__(self, schedule: Schedule, tile: Tile, not_before: dict[int, Moment]) -> None:
        self.not_before = not_before
        self.scan, self.phases, self.tile = schedule.scan, schedule.phases, tile
        self.nodes = self.scan.nodes
        self.ready: dict[int, Moment] = {}  # When a loop can first use each node.
        self.memory: dict[
            int, View
        ] = {}  # The nodes that no loop computes: inputs, views, products and so on.
        self.copies: dict[int, tuple[View, Moment]] = {}  # Dense copies, and when they are written.
        self.loops: dict[tuple[Moment, Shape], Loop] = {}
        self.last_axis_ops: dict[Moment, list[LastAxisOp]] = defaultdict(list)
        self.products: dict[Moment, list[MatMul | Outer]] = defaultdict(list)
        self.matrices: dict[tuple[int, bool], Matrix] = {}
        self.carries: dict[int, Buffer] = {}
        # Stores that may happen at any time in a range, and so can join a loop that exists anyway.
        self.movable: list[tuple[Moment, Moment, Store]] = []

    def program(self) -> Program:
        for index, node in enumerate(self.nodes):
            self.ready[index] = max(self._place(index, node), self.not_before.get(index, _START))
        totals = [self._add_result(position) for position in range(len(self.scan.results))]
        for earliest, limit, store in sorted(self.movable, key=lambda entry: entry[0], reverse=True):
            shape = self.nodes[store.node].shape
            existing = [when for when, other in self.loops if other == shape and earliest <= when < limit]
            self._store(min(existing, default=earliest), store)
        self._fill_loops()
        matrices, present = list(self.matrices.values()), [total for total in totals if total]
        return allocate(Program(self.scan, self._stages(), self.carries, matrices, present, {}), self.tile)

    def _place(self, index: int, node: Node) -> Moment:
        latest = max((self.ready[arg] for arg in node.args), default=_START)
        latest = max(latest, self.not_before.get(index, _START))
        if node.op in ELEMENTWISE or node.op in (Op.CONST, Op.OUTER):
            return latest
        if node.op is Op.INPUT:
            return self._place_input(index, node)
        if node.op in VIEWS:
            return self._place_view(index, node)
        if node.op is Op.MATMUL:
            return self._place_matmul(index, node)
        target = self.memory[index] = _new_view(node.shape)
        if node.op in REDUCTIONS:
            spread = target.broadcast(self.nodes[node.args[0]].shape)
            self._store(
                latest, Store(node.args[0], spread, Op.ADD if node.op is Op.SUM else Op.MAXIMUM, True)
            )
        elif node.op in ALONG_LAST_AXIS:
            args, moments = zip(*map(self._dense, node.args), strict=True)
            latest = max(moments)
            self.last_axis_ops[latest].append(LastAxisOp(index, list(args), target))
        else:
            (axis,), start = node.attrs, 0
            for piece in node.args:
                shape = self.nodes[piece].shape
                self._store(latest, Store(piece, target.slice(shape, axis, start)))
                start += shape[axis]
        return latest.next_level()

    def _place_input(self, index: int, node: Node) -> Moment:
        size = math.prod(node.shape)
        if index not in self.scan.carries:
            self.memory[index] = View.dense(Buffer(size, Space.TENSOR, index), node.shape)
            return _START
        self.carries[index] = Buffer(size, Space.BLOCK)
        self.memory[index] = View.dense(self.carries[index], node.shape)
        return Moment(Phase.LOOP)

    def _place_view(self, index: int, node: Node) -> Moment:
        (arg,) = node.args
        source, ready = (self.memory[arg], self.ready[arg]) if arg in self.memory else self._dense(arg)
        if node.op is Op.BROADCAST:
            view = source.broadcast(node.shape)
        elif node.op is Op.TRANSPOSE:
            view = source.transpose(node.attrs)
        elif node.op is Op.SLICE:
            axis, start, _, step = node.attrs
            view = source.slice(node.shape, axis, start, step)
        elif reshaped := source.reshape(node.shape):
            view = reshaped
        else:
            source, ready = self._dense(arg)
            view = View.dense(source.buffer, node.shape, source.offset)
        self.memory[index] = view
        return ready

    def _place_matmul(self, index: int, node: Node) -> Moment:
        (arg, operand), transposed = node.args, bool(node.attrs[0])
        x, ready = self._dense(arg, in_workspace=True)
        depth, width = x.shape[-1], node.shape[-1]
        if (operand, transposed) not in self.matrices:
            heads = math.prod(self.nodes[operand].shape[:-2])
            packed = Buffer(heads * self.tile.packed_size(depth, width), Space.PACKED)
            self.matrices[operand, transposed] = Matrix(operand, transposed, heads, depth, width, packed)
        # A product writes whole vectors, so the last row of its result spills over.
        size = math.prod(node.shape) - width + round_up(width, self.tile.lanes)
        target = self.memory[index] = View.dense(Buffer(size), node.shape)
        when = max(ready._replace(level=0), Moment(self.phases[index]))
        self.products[when].append(MatMul(x, self.matrices[operand, transposed], target))
        return when._replace(stage=when.stage + 1)

    def _dense(self, index: int, in_workspace: bool = False) -> tuple[View, Moment]:
        """The node as a dense array, and when that can first be read."""
        view = self.memory.get(index)
        if view and view.is_dense and not (in_workspace and view.buffer.space is Space.TENSOR):
            return view, self.ready[index]
        if index not in self.copies:
            self.copies[index] = _new_view(self.nodes[index].shape), self.ready[index]
            self._store(self.ready[index], Store(index, self.copies[index][0]))
        view, written = self.copies[index]
        return view, written.next_level()

    def _store(self, when: Moment, store: Store) -> None:
        shape = self.nodes[store.node].shape
        self.loops.setdefault((when, shape), Loop(shape)).stores.append(store)

    def _add_result(self, position: int) -> Total | None:
        role, index = self.scan.results[position]
        shape, ready = self.nodes[index].shape, self.ready[index]
        size = math.prod(shape)
        if role is Role.INVARIANT:
            return self._add_total(position, index)
        if role is Role.CARRY:
            (carry,) = (carry for carry, result in self.scan.carries.items() if result == position)
            store = Store(index, View.dense(Buffer(size, Space.NEXT, carry), shape))
            self.movable.append((max(ready, Moment(Phase.LOOP)), Moment(Phase.AFTER), store))
        else:
            target = View.dense(Buffer(size, Space.TENSOR, len(self.scan.inputs) + position), shape)
            self.movable.append((ready, _END, Store(index, target, Op.ADD if role is Role.ROW else None)))
        return None

    def _add_total(self, position: int, index: int) -> Total:
        shape = self.nodes[index].shape
        outers, others = split_total(self.nodes, index)
        padded = recent = earlier = None
        for number, outer in enumerate(outers):
            padded = padded or Buffer(
                math.prod(shape[:-1]) * round_up(shape[-1], self.tile.lanes), Space.TOTAL
            )
            (left, _), (right, _) = (self._dense(arg, True) for arg in self.nodes[outer].args)
            self.products[_END].append(
                Outer(left, right, math.prod(shape[:-2]), padded, position, number == 0)
            )
        if others:
            recent, earlier = Buffer(math.prod(shape), Space.TOTAL), Buffer(math.prod(shape), Space.TOTAL)
            target = View.dense(recent, shape)
            self.movable += [(self.ready[other], _END, Store(other, target, Op.ADD)) for other in others]
        return Total(position, shape, padded, recent, earlier)

    def _fill_loops(self) -> None:
        """The first loop that needs an elementwise node computes it. Later loops load it."""
        homes: dict[int, Loop] = {}
        kept: dict[int, View] = {}
        for _, loop in sorted(self.loops.items(), key=lambda item: item[0][0]):
            pending = [store.node for store in loop.stores]
            while pending:
                index = pending.pop()
                home = homes.get(index)
                if index in self.memory:
                    loop.loads[index] = self.memory[index]
                elif home is None or (home is not loop and self.nodes[index].op is Op.CONST):
                    homes[index] = loop
                    loop.computes.append(index)
                    pending.extend(self.nodes[index].args)
                elif home is not loop:
                    if index not in kept:
                        kept[index] = _new_view(loop.shape)
                        home.stores.append(Store(index, kept[index]))
                    loop.loads[index] = kept[index]
            loop.computes.sort()
            for store in loop.stores:
                if store.combine is None and store.target.buffer.space is not Space.TENSOR:
                    kept.setdefault(store.node, store.target)

    def _stages(self) -> list[Stage]:
        row_work: list[tuple[Moment, Loop | LastAxisOp]] = [
            (when, loop) for (when, _), loop in self.loops.items()
        ]
        row_work += [(when, op) for when, ops in self.last_axis_ops.items() for op in ops]
        moments = {when._replace(level=0) for when, _ in row_work} | set(self.products)
        stages = {when: Stage(when.phase, [], self.products[when]) for when in sorted(moments)}
        for when, work in sorted(row_work, key=lambda item: item[0]):
            stages[when._replace(level=0)].row_work.append(work)
        return list(stages.values())


def _new_view(shape: Shape) -> View:
    return View.dense(Buffer(math.prod(shape)), shape)
