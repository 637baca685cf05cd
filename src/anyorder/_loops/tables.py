"""The tensors and lists whose items a recorded step selects by the index, and those that it fills."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn, cast

import numpy as np
import torch
from torch import Tensor

from anyorder import _torch
from anyorder._loops import numbers
from anyorder._loops.formulas import NUMBERS, within
from anyorder._loops.numbers import Varying, computed, first_of, formula_of, pinned
from anyorder._loops.operands import Earlier, Members, Slices, Stacked, Steps, form_of, items_at, member_of
from anyorder._loops.recording import Argument, LoopRecorder, boxed, check_writable
from anyorder._loops.values import MOST_MEMBERS, container, is_plain_tuple
from anyorder._loops.verdicts import READS_WHAT_IT_WRITES, Learnt, MayRaise, NotOverTime, Unsteady, Why
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.sources import links
from anyorder._lowering.tape import Kind, Spec
from anyorder._tracing.purity import place_of

NOT_STEPS = "runs over things that are not steps of one sequence"
AT_ITS_END = "read only its last items, as in outputs[-1]"
READS_ALL = "reads the whole of a list that grows at each step"


def position_in(recorder: LoopRecorder, index: Any, size: Any, width: int = 1) -> Any:
    """Counted from the front."""
    why = Why("selects beyond the end", None, recorder.locate(), MayRaise)
    position = computed(within, index, size, width, failure=why)
    return Varying(recorder, int, formula_of(recorder, position))


class Table:
    """`reads` and `items` are by the formula of a position. `items` are those of the path being recorded."""

    def __init__(self, recorder: LoopRecorder, owner: Any) -> None:
        self.recorder, self.owner = recorder, owner
        self.reads: dict[int, list[tuple[tuple[int, ...], Argument]]] = {}  # Each tensor, with its path.
        self.items: dict[int, Any] = {}
        self._positions: list[Varying] = []

    def begin_path(self) -> None:
        self.items = {}

    def _one_for(self, position: Varying) -> int:
        """Positions that are equal at the recorded step must stay so, and those that differ too."""
        for known in self._positions:
            if known.formula == position.formula or pinned(known == position, READS_WHAT_IT_WRITES.reason):
                return int(known.formula)
        self._positions.append(position)
        return int(position.formula)

    def _leaf(self, source: Slices | Members, position: int, spec: Spec, is_copied: bool = False) -> Argument:
        if self.recorder.formulas.formulas[position].is_steady:
            return self.recorder.leaf(spec, Kind.CONSTANT, Earlier(source, position, 0))
        return self.recorder.leaf(spec, Kind.SEQUENCE, Steps(source, position, is_copied))


class TensorTable(Table):
    """One view of a tensor. If that `is_filled`, the step gets slices that it may change in place."""

    def __init__(self, recorder: LoopRecorder, tensor: Tensor, source: Slices, axis: int) -> None:
        super().__init__(recorder, tensor)
        self.source, self.axis, self.is_filled = source, axis, id(tensor) in recorder.lessons.filled
        self.overwritten: set[int] = set()
        self.assigned: set[int] = set()  # The slots of the items that were put in whole.
        self.replaced: list[int] = []  # The slots of those, and of the items that a value was spread over.
        self.windowed: set[int] = set()  # The positions of which the step has a copy, and not a view.
        shape, dtype = recorder.spec_of(tensor)
        sizes = [source.width if at == axis else size for at, size in enumerate(shape or ())]
        gone = {at for at, _ in source.fixed}
        self.spec = Spec(tuple([n for at, n in enumerate(sizes) if at not in gone and n is not None]), dtype)
        if self.is_filled:
            check_writable(tensor)
        else:
            recorder.note_selected(tensor)

    def old(self, position: int) -> Tensor:
        if position not in self.reads:
            self.reads[position] = [((), self._leaf(self.source, position, self.spec, self.is_filled))]
        return self.reads[position][0][1].proxy

    def get(self, position: Varying, is_copied: bool = False) -> Tensor:
        if not self.is_filled:
            return self.old(position.formula)
        at = self._one_for(position)
        self.windowed |= {at} if is_copied else set()
        if at not in self.items:
            self.items[at] = self.recorder.writable(self.old(at))  # type: ignore[arg-type]
        return self.items[at]  # type: ignore[no-any-return]

    def set(self, position: Varying, rest: tuple[Any, ...], value: Any) -> None:
        recorder, at = self.recorder, self._one_for(position)
        if torch.is_grad_enabled() != recorder.has_gradients:
            raise Unfusable("writes an output with gradients switched off or on", "use detach")
        if rest or at in self.items:
            if not rest and value is not self.items[at] and at in self.overwritten and recorder.has_gradients:
                _check_is_made_from(recorder, value, self.items[at])
            if rest or value is not self.items[at]:  # As after `out[t] += y`.
                self.get(position)[rest or ...] = value
            return
        self.overwritten.add(at)
        if recorder.is_traced(value) and (value.shape, value.dtype) == self.spec:
            self.items[at] = recorder.writable(recorder.stands_for(value))
            self.assigned.add(self.items[at].slot)
        else:
            own = torch.zeros(self.spec.shape or (), dtype=self.spec.dtype, device=recorder.device)
            self.items[at] = own = recorder.writable(own)  # type: ignore[arg-type]
            own[...] = value
        self.replaced.append(self.items[at].slot)


def _check_is_made_from(recorder: LoopRecorder, new: Any, old: Tensor) -> None:
    """Autograd gives what is overwritten a gradient of zero, and a kernel would give it none."""
    slots = (recorder.slot_of(new),) if recorder.is_traced(new) else ()
    if not slots or links(tuple(recorder.tape), slots, recorder.slot_of(old)).first_use is None:
        raise Unfusable("overwrites what it has just written to a tensor", "leave out the first write")


def _item_at(items: Any, position: int, is_backwards: bool, *path: int) -> Any:
    return member_of(items[~position if is_backwards else position], *path)


class ListTable(Table):
    """A list, tuple or array. One that grows at its front is counted from its back, where the oldest item is.

    Its `key` is its address, or that of the variable in which each step puts a longer one.
    """

    def __init__(self, recorder: LoopRecorder, items: Any, key: Hashable) -> None:
        super().__init__(recorder, items)
        self.key, self.is_backwards, read = key, key in recorder.lessons.at_front, recorder.log.read
        self.is_filled = key != id(items) or key in recorder.lessons.tables
        self.forms: dict[int, Any] = {}  # Of the items that are read, by position.
        self.lines: set[int] = set()  # At which the step selects items.
        self.added = 0
        self.ring: Argument | None = None
        self.stack: Any = None  # What the ring holds now.
        self.stored: list[tuple[Tensor, int]] = []  # What is put in the ring, and the tape's length then.
        self.stored_at: list[int | None] = []  # The formula of each place, unless the data decide it.
        self._size: Any
        self._size = self._first_size = recorder.given_number(read(_boxed_length, items))
        self.stand_ins: dict[int, Any] = {}
        if self.is_filled and key not in recorder.lessons.rings:
            self._size = recorder.counter(self._size)

    def begin_path(self) -> None:
        self.items, self.added, self.stack = {}, 0, self.ring and self.ring.proxy

    def settle(self, added: int) -> None:
        if self._size is not self._first_size:
            following = self._size + added if added else self._size
            self.recorder.formulas.nexts[self._size.formula] = following.formula

    def length(self, added: int | None = None) -> Any:
        added = self.added if added is None else added
        return self._size + added if added else self._size

    def _position(self, index: Any, length: Any) -> Varying:
        """Written so that the usual ones stay evenly spaced ranges."""
        self.lines.add(place_of(self.recorder.locate()).line)
        if self.is_backwards:
            index = -1 - index
        if self._size is self._first_size:
            return cast(Varying, position_in(self.recorder, index, length))
        position = length + index if pinned(index < 0) else index
        if not (pinned(position >= 0) and pinned(position < length, "selects beyond the end of a list")):
            raise Unsteady("reads an item that its list does not have yet", "start the list with more items")
        return Varying(self.recorder, int, formula_of(self.recorder, position))

    def get(self, index: Any, length: Any = None) -> Any:
        if self.key in self.recorder.lessons.rings or numbers.is_traced(index):
            with torch.set_grad_enabled(self.recorder.has_gradients):
                return self.recorder.borrow(self._ring().index_select(0, self._ring_position(index)[None])[0])
        position = self._position(index, self.length() if length is None else length)
        at = self._one_for(position) if self.is_filled else position.formula
        if at in self.items:
            return self.items[at]
        if at not in self.stand_ins:
            (item,) = items_at(self.owner, [position.first], self.is_backwards)
            with _torch.without_functions():
                self.reads[at], self.forms[at] = [], form_of(item)
            self.stand_ins[at] = self._stand_in(item, at, ())
            if type(item) in NUMBERS:  # Its formula checks it.
                del self.forms[at]
        return self.stand_ins[at]

    def _stand_in(self, item: Any, position: int, path: tuple[int, ...]) -> Any:
        recorder, cls = self.recorder, type(item)
        if type(self.forms[position]) is object and not path and not issubclass(cls, Tensor):
            raise NotOverTime(NOT_STEPS)
        if cls in NUMBERS:
            if self.is_filled:
                raise Unfusable(
                    "reads a Python number back from a list that it fills", "keep it in a variable"
                )
            whole = recorder.given_number(recorder.log.read(boxed, self.owner))
            return computed(_item_at, whole, Varying(recorder, int, position), self.is_backwards, *path)
        if is_plain_tuple(item):
            return container(cls, (), [self._stand_in(x, position, (*path, at)) for at, x in enumerate(item)])
        if item is None or cls is str:
            return item
        if not issubclass(cls, Tensor):
            raise NotOverTime(NOT_STEPS)
        source = Members(recorder.hold(self.owner), path, self.is_backwards)
        self.reads[position].append((path, argument := self._leaf(source, position, recorder.spec_of(item))))
        recorder.starts[argument.proxy.slot] = item
        return argument.proxy

    def set(self, index: Any, item: Any) -> None:
        if self.key in self.recorder.lessons.rings or numbers.is_traced(index):
            stack, position = self._ring(), self._ring_position(index)
            if not isinstance(item, Tensor) or (item.shape, item.dtype) != (stack.shape[1:], stack.dtype):
                raise Unsteady("keeps tensors of different shapes in one list", "give them one shape")
            places = torch.arange(len(stack), device=stack.device).view(-1, *[1] * item.ndim)
            self.stored.append((self.recorder.stands_for(item), len(self.recorder.tape)))
            self.stored_at.append(
                None if numbers.is_traced(index) else position_in(self.recorder, index, len(stack)).formula
            )
            with torch.set_grad_enabled(self.recorder.has_gradients):
                self.stack = torch.where(places == position, item, stack)
        else:
            self.items[self._one_for(self._position(index, self.length()))] = item

    def append(self, item: Any, at_front: bool) -> None:
        lessons = self.recorder.lessons
        if at_front and not self.is_backwards and not self.added:
            lessons.at_front.add(self.key)
            raise Learnt
        if at_front != self.is_backwards or self.key in lessons.rings:
            raise self.as_state()
        self.items[self._one_for(self.length())] = item
        self.added += 1

    def as_state(self) -> Unfusable:
        """It may not grow after all, or lose as many items as it gains."""
        if self.key != id(self.owner):
            self.recorder.lessons.plain.add(self.key)
            return Learnt()
        if len(self.owner) > MOST_MEMBERS or type(self.owner) is not list:
            return Unfusable(READS_ALL, AT_ITS_END)
        self.recorder.lessons.read_whole_at = self.recorder.locate()
        return self.recorder.lessons.copy(self.owner)

    def _ring(self) -> Tensor:
        """The whole list as one carry, for positions that no lag describes."""
        recorder, items, lessons = self.recorder, self.owner, self.recorder.lessons
        if self.key not in lessons.rings:
            lessons.rings.add(self.key)
            raise Learnt
        if self.ring is None:
            with _torch.without_functions():
                is_uniform = recorder.log.read(_one_form, items)
            if not is_uniform or not issubclass(type(items[0]), Tensor) or len(items) > 4 * MOST_MEMBERS:
                raise READS_WHAT_IT_WRITES.refusal()
            shape, dtype = recorder.spec_of(items[0])
            spec = Spec((len(items), *(shape or ())), dtype)
            self.ring = recorder.leaf(spec, Kind.CARRY, Stacked(recorder.hold(items)))
            with _torch.without_functions():
                recorder.starts[self.ring.proxy.slot] = max(items, key=_gradient_rank)
            self.stack = self.ring.proxy
        return self.stack  # type: ignore[no-any-return]

    def _ring_position(self, index: Any) -> Tensor:
        self.lines.add(place_of(self.recorder.locate()).line)
        size = len(self.owner)
        if not numbers.is_traced(index):
            return self.recorder.tensor_of(position_in(self.recorder, index, size), torch.int64)
        numbers.check((index.tensor >= -size) & (index.tensor < size))
        return torch.where(index.tensor < 0, index.tensor + size, index.tensor)


def _boxed_length(items: Any) -> list[int]:
    return [len(items)]


def _one_form(items: Sequence[Any]) -> str:
    """In words, which a log compares. Empty if the items differ."""
    forms = set(map(form_of, items))
    return f"{len(items)} of {forms}, {max(map(_gradient_rank, items))}" if len(forms) == 1 else ""


def _gradient_rank(item: Any) -> int:
    """0 if it needs no gradient, and 2 if it is a leaf that does."""
    return 1 + item.is_leaf if isinstance(item, Tensor) and item.requires_grad else 0


class ListView:
    """What a recorded step sees of a list that it fills.

    One that is joined with `+`, and not changed in place, has the items that were `added` until it was made.
    """

    def __init__(self, table: ListTable, added: int | None = None) -> None:
        self.table, self.added = table, added

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.table.owner.__class__  # type: ignore[no-any-return]

    def length(self) -> Any:
        return self.table.length(self.added)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not slice:
            if not numbers.is_number(index):
                self.__iter__()
            return self.table.get(index, self.length())
        start, stop = [None if at is None else first_of(at) for at in (index.start, index.stop)]
        if start is None or index.step is not None or (stop is None and start >= 0):
            self.__iter__()
        count = pinned((0 if stop is None else index.stop) - index.start)
        if count > MOST_MEMBERS or not all(
            pinned((at < 0) == (start < 0)) for at in (index.start, index.stop or index.start)
        ):
            self.__iter__()
        return self.__class__([self[index.start + at] for at in range(count)])

    def __bool__(self) -> bool:
        return bool(self.length())

    def __iter__(self, *args: Any) -> NoReturn:
        raise self.table.as_state()

    __len__ = __eq__ = __ne__ = __contains__ = __repr__ = __mul__ = __rmul__ = __iter__

    def _joined(self, items: Any, at_front: bool) -> ListView:
        is_alike = type(items) is self.__class__
        if self.added != self.table.added or not is_alike:
            self.__iter__()
        for item in items[:: -1 if at_front else 1]:
            self.table.append(item, at_front)
        return ListView(self.table, self.table.added)

    def __add__(self, items: Any) -> ListView:
        return self._joined(items, at_front=False)

    def __radd__(self, items: Any) -> ListView:
        return self._joined(items, at_front=True)

    def __iadd__(self, items: Any) -> ListView:
        return self.__add__(items) if self.__class__ is tuple else self.__iter__()


class Tables:
    """All those of one recording."""

    def __init__(self, recorder: LoopRecorder) -> None:
        self._recorder = recorder
        self.tensors: list[TensorTable] = []
        self.lists: dict[Hashable, ListTable] = {}

    def all(self) -> list[Table]:
        return [*self.tensors, *self.lists.values()]

    def listed(self, vector: Tensor) -> list[Any]:
        with _torch.without_functions():
            return self._recorder.log.read(Tensor.tolist, vector)  # type: ignore[no-any-return]

    def of_list(self, items: Any, key: Hashable = None) -> ListTable:
        key = key or id(items)
        if key not in self.lists:
            self._recorder.reads_arrays |= type(items) is np.ndarray
            self.lists[key] = ListTable(self._recorder, items, key)
        return self.lists[key]

    def of_tensor(
        self, tensor: Tensor, fixed: dict[int, Varying], axis: int, width: int | None
    ) -> TensorTable:
        """`fixed` has the position on each axis that is the same at every step."""
        recorder = self._recorder
        formulas = tuple([(at, fixed[at].formula) for at in sorted(fixed, reverse=True)])
        source = Slices(recorder.hold(tensor), formulas, axis - sum(at < axis for at in fixed), width)
        for table in self.tensors:
            if table.source == source:
                return table
        for table in self.tensors if id(tensor) in recorder.lessons.filled else ():
            if table.owner is tensor:
                others = {at: Varying(recorder, int, formula) for at, formula in table.source.fixed}
                if all(pinned(operator.eq(fixed[at], others[at])) for at in fixed.keys() & others.keys()):
                    if fixed.keys() != others.keys() or (axis, width) != (table.axis, table.source.width):
                        raise self.as_one_carry(tensor, axis)
                    return table
        self.tensors.append(TensorTable(recorder, tensor, source, axis))
        return self.tensors[-1]

    def as_one_carry(self, tensor: Tensor, axis: int) -> Unfusable:
        """Each step then moves all of it, which only a ring or a short table is worth."""
        if tensor.shape[axis] > MOST_MEMBERS:
            return READS_WHAT_IT_WRITES.refusal()
        return self._recorder.lessons.change(tensor)

    def on_write(self, argument: Argument) -> None:
        """The step changes in place what it selected, as in `out[t] += y`."""
        for table in self.tensors:
            if any(each is argument for reads in table.reads.values() for _, each in reads):
                self._recorder.lessons.filled[id(table.owner)] = table.axis, table.source.width
                raise Learnt
