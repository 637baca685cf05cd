"""Turns a schedule into a `Program`: which values are stored, and which loop computes each one.

Elementwise nodes of one shape fuse into one loop. A value goes to memory only where something reads it at
other indices (a view, a reduction, a product) or in a later loop.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from anyorder._backends.cpu.allocation import allocate
from anyorder._backends.cpu.elementary import FUNCTIONS
from anyorder._backends.cpu.linear_algebra import working_shape
from anyorder._backends.cpu.product_sums import product_sums
from anyorder._backends.cpu.program import (
    Buffer,
    Clear,
    Loop,
    MatMul,
    Matrix,
    Outer,
    Program,
    Put,
    Routine,
    RowWork,
    Space,
    Stage,
    Store,
    Sums,
    Total,
    Transfer,
    View,
    dense_strides,
    line_axes,
    side_by_side,
)
from anyorder._backends.cpu.row_products import is_worth_copying
from anyorder._backends.cpu.sorting import needed_part, scratch_shapes
from anyorder._backends.cpu.target import Target
from anyorder._backends.cpu.tiles import Tile, round_up
from anyorder._ir.ops import DType, Node, Op, Shape
from anyorder._ir.scan import Role
from anyorder._ir.signatures import ELEMENTWISE, ON_MATRICES, REDUCTIONS, TERMS, VIEWS
from anyorder._transforms.analysis import closure
from anyorder._transforms.schedule import Phase, Schedule
from anyorder._transforms.sweeps import is_large_matrix


class Moment(NamedTuple):
    """Orders the work of one step. A stage's products run after all of its levels."""

    phase: Phase
    stage: int = 0
    level: int = 0

    def next_level(self) -> "Moment":
        return self._replace(level=self.level + 1)


_START, _END = Moment(Phase.BEFORE), Moment(Phase.AFTER, 1 << 30)
_LEVELS_BETWEEN_SWEEPS = 64
_MOST_REPEATED_OPS = 5  # More would take longer than storing a large matrix and loading it again.
_SLOW = {*FUNCTIONS, Op.DIV, Op.SQRT, Op.QUOTIENT, Op.FMOD}


def lower(schedule: Schedule, target: Target, bundle: int = 1, wholes: Sequence[Shape] = ()) -> Program:
    """Work that could be done early would have to store its intermediate values for the loop.

    So a first pass finds the loop's busiest stage, and a second moves to it all the work that can wait.
    If the scan is for a part, `wholes` has the shapes that its operands and results are cut from.
    """
    draft = _Lowering(schedule, target, bundle, wholes, {})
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
    return _Lowering(
        schedule, target, bundle, wholes, {i: busiest for i in range(len(nodes)) if i not in urgent}
    ).program()


class _Lowering:
    def __init__(
        self,
        schedule: Schedule,
        target: Target,
        bundle: int,
        wholes: Sequence[Shape],
        not_before: dict[int, Moment],
    ) -> None:
        self.bundle, self.wholes, self.not_before = bundle, wholes, not_before
        self.scan, self.phases, self.target = schedule.scan, schedule.phases, target
        self.nodes = self.scan.nodes
        self.users: dict[int, list[int]] = defaultdict(list)
        for index, node in enumerate(self.nodes):
            for arg in node.args:
                self.users[arg].append(index)
        self.sums = product_sums(self.scan, self.users)
        self.summed = {part for found in self.sums.values() for part in found.parts}
        self.rooms: dict[int, View] = {}  # Where each join is built.
        self.ready: dict[int, Moment] = {}  # When a loop can first use each node.
        self.memory: dict[int, View] = {}  # The nodes that no loop computes, such as inputs and views.
        self.copies: dict[int, tuple[View, Moment]] = {}  # Dense copies, and when they are written.
        self.loops: dict[tuple[Moment, Shape], Loop] = {}
        self.routines: dict[Moment, list[Routine | Clear]] = defaultdict(list)
        self.products: dict[Moment, list[MatMul | Outer | Put]] = defaultdict(list)
        self.matrices: dict[tuple[int, bool], Matrix] = {}
        self.carries: dict[int, Buffer] = {}
        self.transfers: dict[Role, list[Transfer]] = defaultdict(list)
        self.operands = len(self.scan.inputs) - (bundle > 1)
        self.counts = Buffer(bundle, DType.BOOL, Space.STEP) if bundle > 1 else None
        # Stores that may happen at any time in a range, and so can join a loop that exists anyway.
        self.movable: list[tuple[Moment, Moment, Store]] = []

    def program(self) -> Program:
        for index, node in enumerate(self.nodes):
            self.ready[index] = max(self._place(index, node), self.not_before.get(index, _START))
            if self._is_swept(node.shape):  # It waits for all the small work, so that few passes are made.
                level = round_up(self.ready[index].level + 1, _LEVELS_BETWEEN_SWEEPS) - 1
                self.ready[index] = self.ready[index]._replace(level=level)
        totals = [self._add_result(position) for position in range(len(self.scan.results))]
        for earliest, limit, store in sorted(self.movable, key=lambda entry: entry[0], reverse=True):
            shape = self.nodes[store.node].shape
            existing = [when for when, other in self.loops if other == shape and earliest <= when < limit]
            # A large carry is written last, when it can go over its old value.
            pick = max if store.target.buffer.space is Space.NEXT and self._is_swept(shape) else min
            self._store(pick(existing, default=earliest), store)
        self._fill_loops()
        self._add_prefetches()
        matrices, present = list(self.matrices.values()), [total for total in totals if total]
        of_bundles = self.bundle, self.transfers[Role.ROW], self.counts
        return allocate(Program(self.scan, self._stages(), self.carries, matrices, present, {}, *of_bundles))

    def _is_swept(self, shape: Shape) -> bool:
        return self.bundle == 1 and is_large_matrix(shape)

    def _place(self, index: int, node: Node) -> Moment:
        latest = max((self.ready[arg] for arg in node.args), default=_START)
        latest = max(latest, self.not_before.get(index, _START))
        if index in self.sums:
            return self._place_sum(index, node)
        if node.op in ELEMENTWISE or node.op in TERMS or node.op is Op.CONST or index in self.summed:
            return latest
        if node.op is Op.INPUT:
            return self._place_input(index, node)
        if node.op in VIEWS:
            return self._place_view(index, node)
        if node.op is Op.MATMUL:
            return self._place_matmul(index, node)
        if node.op is Op.JOIN:
            return self._place_join(index, node, latest)
        if node.op not in REDUCTIONS:
            return self._place_routine(index, node)
        target = self.memory[index] = _new_view(node)
        spread = target.broadcast(self.nodes[node.args[0]].shape)
        self._store(latest, Store(node.args[0], spread, Op.ADD if node.op is Op.SUM else Op.MAXIMUM, True))
        return latest.next_level()

    def _place_join(self, index: int, node: Node, latest: Moment) -> Moment:
        stored = [self.memory[piece] for piece in node.args if piece in self.memory]
        if len(stored) == len(node.args) and (whole := side_by_side(stored, node.attrs[0])):
            self.memory[index] = whole
            return latest
        self.memory[index] = self._room_for(index)
        for piece, place in self._places_of_pieces(index):
            if self.memory.get(piece) != place:
                self._store(latest, Store(piece, place))
        return latest.next_level()

    def _room_for(self, join: int) -> View:
        """A join that is a piece of another, as when two axes are padded, is built in its place there."""
        if join not in self.rooms:
            outer = next((user for user in self.users[join] if self.nodes[user].op is Op.JOIN), None)
            places = {} if outer is None else dict(self._places_of_pieces(outer))
            self.rooms[join] = places.get(join) or _new_view(self.nodes[join])
        return self.rooms[join]

    def _places_of_pieces(self, join: int) -> Iterator[tuple[int, View]]:
        room, (axis,), start = self._room_for(join), self.nodes[join].attrs, 0
        for piece in self.nodes[join].args:
            yield piece, room.slice(self.nodes[piece].shape, axis, start)
            start += self.nodes[piece].shape[axis]

    def _place_input(self, index: int, node: Node) -> Moment:
        if self.counts and index == self.operands:
            self.memory[index] = View.dense(self.counts, node.shape)
            return _START
        if index not in self.scan.carries:
            self.memory[index] = self._tensor(index, self.scan.inputs[index].role, node)
            return _START
        self.carries[index] = Buffer(math.prod(node.shape), node.dtype, Space.BLOCK)
        self.memory[index] = View.dense(self.carries[index], node.shape)
        return Moment(Phase.LOOP)

    def _tensor(self, position: int, role: Role, node: Node) -> View:
        size = math.prod(node.shape)
        if self.bundle == 1 or role is Role.INVARIANT:
            strides = dense_strides(self.wholes[position] if self.wholes else node.shape)
            return View(Buffer(size, node.dtype, Space.TENSOR, position), node.shape, strides)
        view = View.dense(
            Buffer(size, node.dtype, Space.STEP if role is Role.ROW else Space.SCRATCH), node.shape
        )
        self.transfers[role].append(Transfer(position, view))
        return view

    def _place_view(self, index: int, node: Node) -> Moment:
        (arg,) = node.args
        source, ready = self._stored(arg)
        if node.op is Op.BROADCAST:
            view = source.broadcast(node.shape)
        elif node.op is Op.TRANSPOSE:
            view = source.transpose(node.attrs)
            if self._is_worth_turning(index, view):
                view = _new_view(node)
                back = tuple([node.attrs.index(axis) for axis in range(len(node.shape))])
                self._store(ready, Store(arg, view.transpose(back)))
                ready = ready.next_level()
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

    def _is_worth_turning(self, index: int, view: View) -> bool:
        """Whether several loops would each have to transpose a large matrix as they read it."""
        users = [self.nodes[user].op for user in self.users[index]]
        in_loops = sum(op not in ON_MATRICES for op in users)
        return self._is_swept(view.shape) and view.strides[-1] > 1 and in_loops > 1

    def _place_routine(self, index: int, node: Node) -> Moment:
        placed = list(map(self._stored if node.op in ON_MATRICES else self._dense, node.args))
        first, tile, shapes = placed[0][0], Tile.of(self.target, node.dtype), []
        target = self.memory[index] = _new_view(node)
        if node.op is Op.BMM:
            if is_worth_copying(first, placed[1][0], tile):
                placed[1] = self._dense(node.args[1])
        elif node.op in ON_MATRICES:
            shapes = [working_shape(view.shape, tile) for view, _ in placed]
        elif node.op is Op.ARGSORT:
            target = needed_part(self.scan, index, target)
            shapes = scratch_shapes(first, target, self.target)
        when, scratch = max(ready for _, ready in placed), [_new_view(node._replace(shape=s)) for s in shapes]
        self.routines[when].append(Routine(index, [view for view, _ in placed], target, scratch))
        return when.next_level()

    def _place_matmul(self, index: int, node: Node) -> Moment:
        # A product writes whole vectors, so the last row of its result spills over.
        spill = -node.shape[-1] % Tile.of(self.target, node.dtype).lanes
        target = self.memory[index] = View.dense(
            Buffer(math.prod(node.shape) + spill, node.dtype), node.shape
        )
        when, product = self._product(index, target)
        self.products[when].append(product)
        return when._replace(stage=when.stage + 1)

    def _place_sum(self, index: int, node: Node) -> Moment:
        """The first product overwrites its part of the sum, and the rest of the sum is cleared."""
        self.memory[index] = _new_view(node)
        buffer, starts = self.memory[index].buffer, self.sums[index].starts
        placed = [self._product(i, View.dense(buffer, self.nodes[i].shape, at)) for i, at in starts.items()]
        when, first = max(when for when, _ in placed), placed[0][1].target
        gaps = [(0, first.offset), (first.offset + math.prod(first.shape), buffer.size)]
        self.routines[when] += [Clear(View.dense(buffer, (end - at,), at)) for at, end in gaps if at < end]
        self.products[when] += [
            product._replace(accumulates=n > 0, may_spill=False) for n, (_, product) in enumerate(placed)
        ]
        return when._replace(stage=when.stage + 1)

    def _product(self, index: int, target: View) -> tuple[Moment, MatMul]:
        """With the first stage in which it can run."""
        node = self.nodes[index]
        (arg, operand), transposed = node.args, bool(node.attrs[0])
        x, ready = self._in_lines(arg)
        heads, depth, width = math.prod(self.nodes[operand].shape[:-2]), x.shape[-1], node.shape[-1]
        size = heads * Tile.of(self.target, node.dtype).packed_size(depth, width)
        matrix = Matrix(operand, transposed, heads, depth, width, Buffer(size, node.dtype, Space.PACKED), 0)
        matrix = self.matrices.get((operand, transposed), matrix)
        lines = max(matrix.lines, math.prod(x.shape[:-1]) // heads)
        self.matrices[operand, transposed] = matrix._replace(lines=lines)
        return max(ready._replace(level=0), Moment(self.phases[index])), MatMul(x, matrix, target)

    def _stored(self, index: int) -> tuple[View, Moment]:
        """The node in memory with any strides, and when it can first be read."""
        return (self.memory[index], self.ready[index]) if index in self.memory else self._dense(index)

    def _in_lines(self, index: int) -> tuple[View, Moment]:
        """The node as a product can read it: dense lines, which may overlap or have gaps between them."""
        view = self.memory.get(index)
        if view and view.buffer.space is not Space.TENSOR and view.strides[-1] == 1:
            axes = line_axes([view])
            if len(axes) < 2 or axes[-1][0] >= Tile.of(self.target, view.buffer.dtype).rows:
                return view, self.ready[index]
        return self._dense(index, in_workspace=True)

    def _dense(self, index: int, in_workspace: bool = False) -> tuple[View, Moment]:
        """The node as a dense array, and when that can first be read."""
        view = self.memory.get(index)
        if view and view.is_dense and not (in_workspace and view.buffer.space is Space.TENSOR):
            return view, self.ready[index]
        if index not in self.copies:
            self.copies[index] = _new_view(self.nodes[index]), self.ready[index]
            self._store(self.ready[index], Store(index, self.copies[index][0]))
        view, written = self.copies[index]
        return view, written.next_level()

    def _store(self, when: Moment, store: Store) -> None:
        shape = self.nodes[store.node].shape
        self.loops.setdefault((when, shape), Loop(shape, is_sweep=self._is_swept(shape))).stores.append(store)

    def _add_result(self, position: int) -> Total | None:
        role, (index, *_) = self.scan.results[position]
        if role is Role.INVARIANT:
            return self._add_total(position)
        shape, dtype, ready = self.nodes[index].shape, self.nodes[index].dtype, self.ready[index]
        size = math.prod(shape)
        if role is Role.CARRY:
            (carry,) = (carry for carry, result in self.scan.carries.items() if result == position)
            store = Store(index, View.dense(Buffer(size, dtype, Space.NEXT, carry), shape))
            self.movable.append((max(ready, Moment(Phase.LOOP)), Moment(Phase.AFTER), store))
        else:
            target = self._tensor(self.operands + position, role, self.nodes[index])
            self.movable.append((ready, _END, Store(index, target, Op.ADD if role is Role.ROW else None)))
        return None

    def _add_total(self, position: int) -> Total:
        terms = self.scan.results[position].terms
        shape, dtype = self.nodes[terms[0]].shape, self.nodes[terms[0]].dtype
        special = [self.nodes[term] for term in terms if self.nodes[term].op in TERMS]
        plain = [term for term in terms if self.nodes[term].op not in TERMS]
        recent = earlier = None
        if plain:
            recent, earlier = (Buffer(math.prod(shape), dtype, Space.TOTAL) for _ in range(2))
            target = View.dense(recent, shape)
            self.movable += [(self.ready[term], _END, Store(term, target, Op.ADD)) for term in plain]
        return Total(position, shape, self._add_sums(position, special) if special else None, recent, earlier)

    def _add_sums(self, position: int, terms: list[Node]) -> Sums:
        shape, is_cleared = terms[0].shape, any(term.op is Op.PUT for term in terms)
        sums = Sums(Buffer(math.prod(shape), terms[0].dtype, Space.TOTAL), position, is_cleared)
        for number, term in enumerate(terms):
            (left, _), (right, _) = (
                self._dense(arg, in_workspace=True) if term.op is Op.PUT else self._in_lines(arg)
                for arg in term.args
            )
            self.products[_END].append(
                Put(left, right, sums)
                if term.op is Op.PUT
                else Outer(left, right, math.prod(shape[:-2]), sums, number == 0 and not sums.is_cleared)
            )
        return sums

    def _fill_loops(self) -> None:
        """The first loop that needs an elementwise node computes it. Later loops load it, or repeat it."""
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
                elif home is loop or (loop.is_sweep and index in loop.computes):
                    continue
                elif loop.is_sweep and index not in kept and self._is_cheap(index, loop, kept):
                    loop.computes.append(index)
                    pending.extend(self.nodes[index].args)
                else:
                    if index not in kept:
                        kept[index] = _new_view(self.nodes[index])
                        home.stores.append(Store(index, kept[index]))
                    loop.loads[index] = kept[index]
            loop.computes.sort()
            for store in loop.stores:
                if store.combine is None and store.target.buffer.space is not Space.TENSOR:
                    kept.setdefault(store.node, store.target)

    def _add_prefetches(self) -> None:
        """A sequence of large matrices is fetched a step ahead, by the sweeps that do the most arithmetic."""
        roles = [port.role for port in self.scan.inputs] + [result.role for result in self.scan.results]
        sweeps = [loop for loop in self.loops.values() if loop.is_sweep]
        streams = {
            view.buffer.start: view
            for loop in sweeps
            for view in loop.views
            if view.buffer.space is Space.TENSOR
            and roles[view.buffer.start] is Role.SEQUENCE
            and view.is_dense
        }
        for view in streams.values():
            loop = max(
                (loop for loop in sweeps if loop.shape == view.shape),
                key=lambda loop: len(loop.computes) / (1 + len(loop.prefetches)),
            )
            loop.prefetches.append(view._replace(buffer=replace(view.buffer, space=Space.AHEAD)))

    def _is_cheap(self, index: int, loop: Loop, kept: dict[int, View]) -> bool:
        def is_at_hand(index: int) -> bool:
            return index in self.memory or index in kept or index in loop.computes

        behind = closure([index], lambda i: () if is_at_hand(i) else self.nodes[i].args)
        ops = [self.nodes[i].op for i in behind if not is_at_hand(i) and self.nodes[i].args]
        return len(ops) <= _MOST_REPEATED_OPS and _SLOW.isdisjoint(ops)

    def _stages(self) -> list[Stage]:
        row_work: list[tuple[Moment, RowWork]] = [(when, loop) for (when, _), loop in self.loops.items()]
        row_work += [(when, op) for when, ops in self.routines.items() for op in ops]
        moments = {when._replace(level=0) for when, _ in row_work} | set(self.products)
        stages = {when: Stage(when.phase, [], self.products[when]) for when in sorted(moments)}
        # A sequence is read just before its first use, and written just after it is computed.
        pending = {transfer.staged.buffer: transfer for transfer in self.transfers[Role.SEQUENCE]}
        for when, work in sorted(row_work, key=lambda item: item[0]):
            due = [pending.pop(view.buffer) for view in work.views if view.buffer in pending]
            reads = [transfer for transfer in due if transfer.tensor < self.operands]
            stages[when._replace(level=0)].row_work += [*reads, work, *(t for t in due if t not in reads)]
        return list(stages.values())


def _new_view(node: Node) -> View:
    return View.dense(Buffer(math.prod(node.shape), node.dtype), node.shape)
