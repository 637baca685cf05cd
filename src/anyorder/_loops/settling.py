"""Holds what a step leaves against what it began with, and so finds its carries and its outputs."""

from __future__ import annotations

import operator
import re
from collections import deque
from collections.abc import Hashable, Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from anyorder._loops import numbers
from anyorder._loops.grown import Grown
from anyorder._loops.lags import Dependence, Distinct, Lag, first_lags
from anyorder._loops.lessons import Name
from anyorder._loops.numbers import EXACT, Varying, class_of, formula_of, is_number
from anyorder._loops.operands import Blank, Earlier, Steps
from anyorder._loops.paths import Paths, unlike
from anyorder._loops.places import CONTENTS, Place
from anyorder._loops.recording import Argument, LoopRecorder
from anyorder._loops.results import Kept, Lengthened, Number
from anyorder._loops.state import State, carry_in
from anyorder._loops.tables import AT_ITS_END, READS_ALL, ListTable, ListView, Table, Tables, TensorTable
from anyorder._loops.values import Branch, leaves_of
from anyorder._loops.verdicts import READS_WHAT_IT_WRITES, WITHOUT_CHANGE, Learnt, Unsteady, Why
from anyorder._lowering.refusal import Unfusable
from anyorder._lowering.tape import Kind, Leaf, Spec
from anyorder._tracing.purity import Position
from anyorder._tracing.purity.classes import MISSING
from anyorder._tracing.purity.errors import with_article
from anyorder._tracing.purity.inert import ATOMS
from anyorder._tracing.recording.proxy import Proxy
from anyorder._tracing.trees import describe

_MOST_LAG = 64  # Beyond that, a launch ends before it would read what it wrote.
_LOOKED_AT = 256  # The steps from which lags are learnt.
_OVERWRITES = Why("overwrites items of a list that no step has read", "write them to a tensor")
_JOINS = re.compile("cat|[vh]stack")
_HOLD_NO_TENSOR = (
    torch.nn.Module,
    type,
    ModuleType,
    FunctionType,
    torch.Generator,
    type(torch.relu),
    torch.Size,
)


class Final:
    """A leaf that is the last value of a carry."""

    def __init__(self, carry: Argument, is_number: bool = False) -> None:
        self.carry, self.is_number = carry, is_number


class Output:
    """A leaf that each step gives. `sides` are the paths' own tensors, of which `tensor` is the one taken."""

    def __init__(self, tensor: Tensor, sides: Sequence[Tensor], is_number: bool = False) -> None:
        self.tensor, self.sides, self.is_number = tensor, sides, is_number


class Settling:
    """It runs while the recorder is still on. Its templates have leaves of `results`, and the two above."""

    def __init__(self, recorder: LoopRecorder, state: State, tables: Tables, paths: Paths, owns: Any) -> None:
        self._recorder, self._state, self._tables, self._paths, self._owns = (
            recorder,
            state,
            tables,
            paths,
            owns,
        )
        self._lessons, self._endings = recorder.lessons, paths.endings
        self.stores: list[tuple[Place, Any]] = []
        self.in_state: dict[Argument, Name] = {}  # The carries that places hold.
        self.rebound: dict[Table, Place] = {}
        self.written: dict[Table, dict[int, Any]] = {}  # By position, the template of each item.
        self.lags: dict[tuple[Table, int], int] = {}  # By position.
        # The carry that holds an output so many steps old.
        self.delayed: list[tuple[Output, int, Argument]] = []
        self.used_up: list[Argument] = []
        self.spent: list[Sequence[Any]] = []  # The containers that the next step will change, on each path.
        self._outputs: dict[tuple[int, ...], Any] = {}

    def settle_state(self) -> None:
        for address, (place, old) in self._state.entered.items():
            news = [ending.stores.get(address, (place, old))[1] for ending in self._endings]
            if type(old) is ListView:
                self._lengthened(place, old, news)
            else:
                template = self._matched((address,), place, old, news)
                if type(template) is not Kept or place.kind is CONTENTS:
                    self.stores.append((place, template))
        for address, argument in self._recorder.in_place.items():
            argument.nexts = [ending.in_place.get(address, argument.proxy) for ending in self._endings]

    def _learn(self, lesson: set[Any], item: Any) -> None:
        lesson.add(item)
        self._state.has_learnt = True

    def _lengthened(self, place: Place, old: ListView, news: Sequence[Any]) -> None:
        table = old.table
        for new, ending in zip(news, self._endings, strict=True):
            if type(new) is not ListView or new.table is not table or new.added != ending.added.get(table, 0):
                raise table.as_state()
        self.rebound[table] = place

    def _matched(self, name: Name, place: Place, old: Any, news: Sequence[Any]) -> Any:
        lessons, is_stand_in = self._lessons, type(old) in (Proxy, Varying, Branch)
        if all(new is old for new in news) and (name != (place.address,) or place.kind is not CONTENTS):
            if type(old) is Varying and numbers.is_steady(old):
                return Number(old.formula)
            if is_stand_in:
                self._learn(lessons.fixed, name)
            return self.leaf(old) if not is_stand_in else None
        if type(old) is Branch:
            for new in news:
                if type(new) is not Branch or (new.cls, new.keys) != (old.cls, old.keys):
                    raise _grows(old, new, lessons.read_whole_at) or changes_form(place.name, old, new)
            if name in lessons.used_up:
                if any(map(self._state.is_changed_copy, news)):
                    raise Unsteady(f"changes {place.name} in place and may replace it", "change a copy")
                self.spent.append(news)
            columns = zip(
                old.keys, old.members, zip(*[new.members for new in news], strict=True), strict=True
            )
            return Branch(
                old.cls, old.keys, [self._matched((*name, key), place, *pair) for key, *pair in columns]
            )
        if type(old) is Grown:
            return self._grown(place, old, news)
        if type(carry_in(old)) is Proxy:
            return self._carried(name, place, carry_in(old), news)
        if is_number(old) and all(is_number(new) and class_of(new) is class_of(old) for new in news):
            return self._counted(name, old, news)
        if all(new is old or (type(new) is type(old) and type(old) in ATOMS and new == old) for new in news):
            return self.leaf(old)
        is_changed = id(old) in lessons.changed or (id(old) in lessons.copied and type(news[0]) is Branch)
        if not is_changed:
            raise changes_form(place.name, old, next(new for new in news if new is not old))
        if name in lessons.used_up:
            raise Unsteady(f"changes {place.name} in place and also replaces it", WITHOUT_CHANGE)
        self._state.unlearnt.append(id(old))
        return self._learn(lessons.used_up, name)

    def _carried(self, name: Name, place: Place, old: Proxy, news: Sequence[Any]) -> Any:
        for new in map(carry_in, news):
            if not issubclass(type(new), Tensor) or id(new) in self._lessons.changed:
                raise changes_form(place.name, old, new)
            if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
                longer = [at for at, (a, b) in enumerate(zip(old.shape, new.shape, strict=False)) if a != b]
                if len(longer) == 1 and old.ndim == new.ndim and self._is_joined_to(new, old):
                    self._lessons.grown[name] = longer[0]
                    raise Learnt
                raise changes_form(place.name, old, new)
        argument = self._state.carries[id(old)]
        argument.nexts = list(map(carry_in, news))
        self.in_state[argument] = name
        self.used_up += [argument] * (name in self._lessons.used_up)
        return Final(argument)

    def _is_joined_to(self, new: Tensor, old: Proxy) -> bool:
        joins = [
            each
            for each in self._recorder.tape
            if not isinstance(each, Leaf) and _JOINS.search(each.call.name)
        ]
        return type(new) is Proxy and any(old.slot in (each.slots[0], each.slots[-1]) for each in joins)

    def _counted(self, name: Name, old: Any, news: Sequence[Any]) -> Any:
        new, recorder = self._paths.number(news), self._recorder
        if type(old) is not Varying:  # It seemed to be fixed.
            if type(new) is not Varying and repr(new) == repr(old):
                return self.leaf(old)
            self._lessons.fixed.discard(name)
            raise Unsteady("changes a number on some paths only")
        if numbers.is_traced(old):
            argument = self._state.carries[id(old)]
            argument.nexts = [recorder.tensor_of(new, EXACT[old.cls])] * len(news)
            return Final(argument, is_number=True)
        if numbers.is_traced(new):
            return self._learn(self._lessons.traced, name)
        recorder.formulas.nexts[old.formula] = formula_of(recorder, new)
        return Number(formula_of(recorder, new))

    def _grown(self, place: Place, old: Grown, news: Sequence[Any]) -> Lengthened:
        growth, recorder = old.growth, self._recorder
        if not all(type(new) is Grown and new.growth is growth and new.pieces for new in news):
            raise changes_form(place.name, growth.start, news[0])
        if len({new.at_front for new in news}) > 1:
            raise unlike(f"adds to the front of {place.name}")
        pieces = self.output([torch.cat(list(new.pieces), growth.axis) for new in news])
        longer = growth.length + pieces.tensor.shape[growth.axis]
        recorder.formulas.nexts[growth.length.formula] = longer.formula
        while waiting := [count for count, carry in growth.ends.items() if not carry.nexts]:
            growth.ends[waiting[0]].nexts = [new.last(waiting[0]) for new in news]
        return Lengthened(recorder.hold(growth.start), pieces, growth.axis, news[0].at_front)

    def leaf(self, value: Any) -> Any:
        """For one that is the same object at every step."""
        cls = type(value)
        if cls in ATOMS or cls is torch.Size or value is MISSING:
            return Kept(None, value)
        is_ours = cls.__module__.startswith("anyorder._loops") and cls.__name__ != "Deferred"
        if (
            is_ours
            or self._owns(value)
            or not (
                issubclass(cls, (Tensor, *_HOLD_NO_TENSOR))
                or self._recorder.log.spoilt
                or self._recorder.log.knows(value)
            )
        ):
            raise Unfusable(f"keeps {with_article(value)} beyond its end", "keep only tensors and numbers")
        return Kept(self._recorder.hold(value))

    def is_new(self, value: Any) -> bool:
        return type(value) is Proxy or (issubclass(type(value), Tensor) and self._recorder.is_fresh(value))

    def output(self, sides: Sequence[Any]) -> Any:
        """The template of what each step adds to a list or writes to a tensor, from that of each path."""
        key, first = tuple(map(id, sides)), sides[0]
        if key in self._outputs:
            return self._outputs[key][1]
        if type(first) is Branch:
            if not all(type(x) is Branch and (x.cls, x.keys) == (first.cls, first.keys) for x in sides):
                raise unlike("keeps another kind of output")
            members = [self.output(each) for each in zip(*[side.members for side in sides], strict=True)]
            found: Any = Branch(first.cls, first.keys, members)
        elif all(issubclass(type(x), Tensor) for x in sides) and (
            any(map(self.is_new, sides)) or len(set(key)) > 1
        ):
            if len({(x.shape, x.dtype) for x in sides}) > 1 or any(
                id(x) in self._lessons.changed for x in sides
            ):
                raise unlike("keeps an output of another shape")
            found = Output(self._paths.tensor(sides), sides)
        elif all(is_number(x) and class_of(x) is class_of(first) for x in sides):
            number = self._paths.number(sides)
            if numbers.is_traced(number):
                found = Output(number.tensor, (), is_number=True)
            else:
                found = Number(formula_of(self._recorder, number))
        elif all(x is first or (type(x) is str is type(first) and x == first) for x in sides):
            found = self.leaf(first)
        else:
            raise unlike("keeps another kind of output")
        self._outputs[key] = sides, found
        return found

    def kept(self) -> list[tuple[ListTable, Output]]:
        """The tensors that go into lists."""
        return [
            (table, leaf)
            for table, items in self.written.items()
            if isinstance(table, ListTable)
            for item in items.values()
            for leaf in leaves_of(item)
            if type(leaf) is Output and not leaf.is_number
        ]

    def outputs(self) -> list[Output]:
        return [found for _, found in self._outputs.values() if type(found) is Output]

    def spare(self, path: int, template: Any) -> Any:
        """For a value that no step reads, and that only the kernel's last step on this path is to leave."""
        if type(template) is Branch:
            return Branch(template.cls, template.keys, [self.spare(path, each) for each in template.members])
        if type(template) is Varying and not numbers.is_traced(template):
            return Number(template.formula)
        tensor = template.tensor if type(template) is Varying else template
        if type(tensor) is not Proxy:
            return self.leaf(tensor)
        carry = next(
            (x for x in self._recorder.arguments if len(x.nexts) == 1 and x.nexts[0] is tensor), None
        )
        if carry is None:
            if 0 in tensor.shape:
                raise Unfusable("keeps an empty tensor")
            carry = self._recorder.leaf(tensor.spec, Kind.CARRY, Blank(tensor.spec))
            carry.nexts = [tensor if at == path else carry.proxy for at in range(len(self._endings))]
        return Final(carry, is_number=tensor is not template)

    def settle_tables(self, is_written: Any) -> None:
        """`is_written` tells whether the step changed a tensor in place."""
        for table in self._tables.all():
            sides = [ending.items.get(table, {}) for ending in self._endings]
            if isinstance(table, ListTable):
                self._settle_list(table, sides)
                continue
            assert isinstance(table, TensorTable)
            changed = {
                at for side in sides for at, x in side.items() if at in table.overwritten or is_written(x)
            }
            if changed & table.windowed:
                raise Unfusable(
                    "writes to a step of which it also takes a window", "leave that step out of it"
                )
            if changed:
                self.written[table] = {
                    at: self.output([side[at] if at in side else table.old(at) for side in sides])
                    for at in sorted(changed)
                }

    def _settle_list(self, table: ListTable, sides: Sequence[dict[int, Any]]) -> None:
        added = {ending.added.get(table, 0) for ending in self._endings}
        if len(added) > 1 or any(side.keys() != sides[0].keys() for side in sides):
            raise unlike("adds to a list, or sets its items,")
        table.added = added.pop()
        table.settle(table.added)
        if table.ring is not None:
            table.ring.nexts = [ending.rings.get(table, table.ring.proxy) for ending in self._endings]
        if sides[0]:
            self.written[table] = {at: self.output([side[at] for side in sides]) for at in sides[0]}

    def find_lags(self, positions: range) -> None:
        """Turns the reads of what earlier steps wrote into carries."""
        recorder = self._recorder
        if all(
            isinstance(table, ListTable) and table.added == len(items) == 1 and not table.reads
            for table, items in self.written.items()
        ):
            return
        columns = recorder.formulas.columns(recorder.held, positions[:_LOOKED_AT], is_kept=False)
        if not columns.steps:
            raise (columns.why or READS_WHAT_IT_WRITES).refusal()
        for table, items in self.written.items():
            reads, writes = list(table.reads), list(items)
            lags = first_lags([columns[at] for at in reads], [columns[at] for at in writes])
            lags = [lag if lag and lag[0] <= _MOST_LAG else None for lag in lags]
            width = (table.source.width or 1) if isinstance(table, TensorTable) else 1
            dependence = Dependence(tuple(zip(reads, lags, strict=True)), tuple(writes), width)
            if dependence.steps_of(columns) < min(columns.steps, _MOST_LAG // 4):
                raise self._as_one_carry(table)
            recorder.formulas.limits.append((dependence.steps_of, READS_WHAT_IT_WRITES))
            if isinstance(table, ListTable) and not table.added and recorder.has_gradients:
                read = {lag[1] for lag in lags if lag}
                unread = [at for n, at in enumerate(writes) if n not in read and self._may_be_lost(items[at])]
                recorder.formulas.limits += [(Distinct(tuple(unread)).steps_of, _OVERWRITES)] * bool(unread)
            chains: dict[Hashable, Any] = {}
            for at, lag in sorted(
                [pair for pair in zip(reads, lags, strict=True) if pair[1]], key=operator.itemgetter(1)
            ):
                assert lag is not None
                self._carry_back(table, at, lag, items[writes[lag[1]]], chains)

    def _may_be_lost(self, item: Any) -> bool:
        """An item that is overwritten unread has no derivative, and within a launch it would have zero."""
        carried = {id(x) for carry in self.in_state for x in carry.nexts}
        return any(id(x) not in carried for leaf in leaves_of(item) for x in getattr(leaf, "sides", ()))

    def _as_one_carry(self, table: Table) -> Unfusable:
        if isinstance(table, TensorTable):
            return self._tables.as_one_carry(table.owner, table.axis)
        assert isinstance(table, ListTable)
        if table.added:
            return Unfusable("reads back in a list by a distance that changes", AT_ITS_END)
        self._lessons.rings.add(table.key)
        return Learnt()

    def _carry_back(self, table: Table, at: int, lag: Lag, item: Any, chains: dict[Hashable, Any]) -> None:
        recorder, (steps, write), count = self._recorder, lag, len(self._endings)
        self.lags[table, at] = steps
        if isinstance(table, ListTable) and not _fits(self._state.template_of(table.stand_ins[at], {}), item):
            raise Unsteady(
                "reads from a list an item of another form than it adds",
                "start the list with one of that form",
            )
        for path, argument in table.reads[at]:
            assert isinstance(argument.operand, (Steps, Earlier))
            output, source, spec = item, argument.operand.source, argument.proxy.spec
            for key in path:
                output = output.members[key]
            nexts = output.sides
            for age in range(1, steps):
                if (write, path, age) not in chains:
                    chains[write, path, age] = recorder.leaf(
                        spec, Kind.CARRY, Earlier(source, at, steps - age)
                    )
                    chains[write, path, age].nexts = nexts
                    self.delayed.append((output, age, chains[write, path, age]))
                nexts = [chains[write, path, age].proxy] * count
            recorder.tape[argument.entry] = Leaf(spec, Kind.CARRY)
            argument.operand, argument.nexts = Earlier(source, at, 0), nexts
            chains[write, path, steps] = argument
            self.delayed.append((output, steps, argument))


def _fits(read: Any, written: Any) -> bool:
    if type(read) is Branch:
        is_alike = type(written) is Branch and (read.cls, read.keys) == (written.cls, written.keys)
        return is_alike and all(map(_fits, read.members, written.members))
    if type(read) is Proxy:
        is_tensor = type(written) is Output and not written.is_number
        return is_tensor and Spec(tuple(written.tensor.shape), written.tensor.dtype) == read.spec
    return type(written) is Kept and written.at is None and written.constant == read


def _in_words(template: Any) -> str:
    if type(template) is Branch:
        return f"a {template.cls.__name__} of {len(template.members)}"
    if type(template) is Varying or type(template) in EXACT:
        return with_article(class_of(template)())
    return "nothing" if template is MISSING else "a tensor" if type(template) is Grown else describe(template)


def _grows(old: Branch, new: Any, position: Position) -> Unfusable | None:
    is_longer = type(new) is Branch and old.cls is new.cls is list and len(new.members) > len(old.members)
    if is_longer and position and all(map(operator.is_, leaves_of(old), leaves_of(new))):
        return Why(READS_ALL, AT_ITS_END, position).refusal()
    return None


def changes_form(name: str, old: Any, new: Any) -> Unsteady:
    before, after = _in_words(old), _in_words(new)
    change = f"from {before} to {after}" if before != after else f"to {after} that is not the same"
    remedy = "keep the state in tensors of fixed shapes, and append outputs to a list"
    if before == after and type(old) not in ATOMS and not isinstance(old, Tensor):
        remedy = "keep the state in a tuple, a dict or a dataclass"
    if before != after and type(old) is Branch and old.cls is deque:
        remedy = "give it a maxlen, and fill it before the loop"
    return Unsteady(f"changes {name} {change}", remedy)
