"""A recorder that learns a loop's operands, and the branches that it takes, as the step comes to them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._bridge.choice import backend
from anyorder._bridge.explain import recorders
from anyorder._bridge.settings import setting
from anyorder._loops import numbers
from anyorder._loops.formulas import NUMBERS, Formulas, Origin, copy_of
from anyorder._loops.lessons import Lessons
from anyorder._loops.numbers import Varying, computed, formula_of, new_number
from anyorder._loops.operands import Call, Held, Numbers, Operand
from anyorder._loops.verdicts import HOLDS_A_LOOP, Learnt, MayRaise, NotOverTime, Why
from anyorder._lowering.layouts import own_copy
from anyorder._lowering.ports import number_on
from anyorder._lowering.program import CheckFailed, Looping, assemble
from anyorder._lowering.refusal import ReadsValues, Unfusable
from anyorder._lowering.tape import Entry, Kind, Leaf, Spec, Trace, mapped
from anyorder._tracing.purity import Position
from anyorder._tracing.recording.outside import Outside
from anyorder._tracing.recording.placing import check_dtypes, samples_as_the_cpu_does
from anyorder._tracing.recording.proxy import Proxy
from anyorder._tracing.recording.recorder import Recorder, check_plain_class

# An inner loop is unrolled, and one that takes more calls or tests than these is better fused by itself.
_MOST_CALLS, _MOST_GUARDS = 4000, 24
_ASK_ONLY_ITS_FORM = ("new_", "size", "dim", "numel", "__len__", "is_", "stride", "__get__")
_GIVE_VALUES = {"new_tensor", "is_nonzero"}


@dataclass(eq=False)
class Argument:
    """A leaf of the tape, at its `entry`. A carry has its next value on each path, once that is known."""

    proxy: Proxy
    entry: int
    operand: Operand
    nexts: Sequence[Tensor] = ()


class Decision(NamedTuple):
    """A branch that was taken: on a formula, or on a tensor, which makes it a guard."""

    condition: Any
    truth: bool
    position: Position


class _Outside(Outside):
    """Notes each call, since one may read memory that the loop turns out to write."""

    def __init__(self, lessons: Lessons) -> None:
        super().__init__()
        self.calls: list[tuple[str, list[Any], Any]] = []
        self._lessons = lessons

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = super().run(function, args, kwargs)
        self.calls.append((getattr(function, "__name__", ""), [*args, *kwargs.values()], result))
        return result

    def is_made(self, tensor: Tensor) -> bool:
        return self._memory_of(tensor) is not None

    def check_write(self, tensor: Tensor) -> None:
        if not self.is_made(tensor):
            is_passing_view = any(result is tensor is not args[0] for _, args, result in self.calls if args)
            whole = _whole_of(tensor) if is_passing_view else tensor
            if is_passing_view and whole is tensor:
                raise Unfusable(
                    "changes a tensor through an untracked view, such as `data`", "keep it in a variable"
                )
            if id(whole) not in self._lessons.changed:
                raise self._lessons.change(whole)
        super().check_write(tensor)


class _FirstStep:
    """Stands for the columns of the one step that is recorded."""

    def __init__(self, firsts: dict[int, Any]) -> None:
        self._firsts = firsts
        self.derived: dict[Any, Any] = {}

    def __getitem__(self, formula: int) -> list[Any]:
        return [self._firsts[formula]]

    def at(self, formula: int, step: int) -> Any:
        return self._firsts[formula]


class LoopRecorder(Recorder):
    """Each path of a step is recorded onto the one tape, from the same carries and inputs.

    `steps` is about how many the loop has.
    """

    def __init__(self, device: torch.device, steps: int, lessons: Lessons) -> None:
        super().__init__(device)
        self._outside: _Outside = _Outside(lessons)
        self.steps, self.has_gradients, self.lessons = steps, torch.is_grad_enabled(), lessons
        self.formulas = Formulas()
        self.firsts: dict[int, Any] = {}
        self.held: list[Any] = []  # All that a plan needs of the call.
        self.arguments: list[Argument] = []
        self.in_place: dict[int, Argument] = {}  # By the address of the tensor.
        self.selected: list[Tensor] = []
        self.indices: dict[int, Callable[[], Any]] = {}  # By slot, what gives an integer input as a number.
        self.lifted: set[int] = set()  # The formulas of outer loops' indices.
        self.reads_arrays = False
        self.unbound: set[int] = set()  # The addresses of the tensors whose pieces the loop runs over.
        self.borrowed: list[int] = []  # The slots of copies that stand for a list's items, or for views.
        self.own_copies: list[int] = []  # The slots of the copies of carries that a path may change.
        self.on_write: Callable[[Argument], Any] = bool  # The step changes in place what it selected.
        self.may_decide: Callable[[], bool] = lambda: True
        self.decisions: list[Decision] = []
        self.draws = 0  # From Python's generator, on this path.
        self._forced: Sequence[bool] = ()
        self._known: dict[Any, Any] = {}

    def close(self) -> None:
        super().close()
        self.arguments, self.in_place, self.selected, self.decisions, self.held = [], {}, [], [], []
        self.indices, self._known, self.may_decide, self.on_write = {}, {}, bool, bool
        self._outside.calls = []
        self.firsts = {at: first for at, first in self.firsts.items() if type(first) in NUMBERS}

    def begin_path(self, forced: Sequence[bool]) -> None:
        """The first branches go as `forced`, and the others as they do at the step that is recorded."""
        self._forced, self.decisions, self.draws = forced, [], 0
        for tensor in list(self.lessons.changed.values()):
            self.carry_in_place(tensor)

    def rewind(self, entries: int, slots: int) -> None:
        guards = [each.condition for each in self.decisions if type(each.condition) is Proxy]
        if any(x.slot >= slots for x in (*guards, *[each.proxy for each in self.arguments])):
            raise Unfusable("first reads its state inside an autograd.Function", "pass it as an argument")
        super().rewind(entries, slots)

    def hold(self, value: Any) -> int:
        if ("held", id(value)) not in self._known:
            self._known["held", id(value)] = len(self.held)
            self.held.append(value)
        return int(self._known["held", id(value)])

    def start_of(self, carry: Argument) -> Any:
        return self.starts[carry.proxy.slot]

    def is_made(self, tensor: Tensor) -> bool:
        return self._outside.is_made(tensor)

    def is_fresh(self, tensor: Tensor) -> bool:
        """Whether each step has another, if only another view of the same memory."""
        calls = self._outside.calls
        return self.is_made(tensor) or any(
            id(tensor) in map(id, result if isinstance(result, (tuple, list)) else [result])
            and id(tensor) not in map(id, args)
            for _, args, result in calls
        )

    def stands_for(self, tensor: Any) -> Any:
        return self._taken_over.get(id(tensor), tensor)

    def spec_of(self, tensor: Tensor) -> Spec:
        check_plain_class(tensor)
        with _torch.without_torch_function():
            if tensor.device != self.device:
                raise Unfusable(f"keeps a tensor on {tensor.device} beside a state on {self.device}")
            return self._freezer.spec_of(tensor)

    def note_selected(self, tensor: Tensor) -> None:
        self._outside.note_read(tensor)
        self.selected.append(tensor)

    def leaf(self, spec: Spec, kind: Kind, operand: Operand) -> Argument:
        self.arguments.append(Argument(self.argument(Leaf(spec, kind)), len(self.tape) - 1, operand))
        return self.arguments[-1]

    def kind_of(self, argument: Argument) -> Kind:
        leaf = self.tape[argument.entry]
        assert isinstance(leaf, Leaf)
        return leaf.kind

    def carry(self, start: Tensor, is_copied: bool = False) -> Argument:
        argument = self.leaf(self.spec_of(start), Kind.CARRY, Held(self.hold(start), is_copied))
        self.starts[argument.proxy.slot] = start
        return argument

    def writable(self, proxy: Proxy) -> Proxy:
        with _torch.without_functions(), torch.set_grad_enabled(self.has_gradients):
            own: Proxy = self.record(own_copy, (proxy,), {})
        own.is_standing_in = True
        self.own_copies.append(own.slot)
        return own

    def borrow(self, copy: Tensor) -> Tensor:
        self.borrowed.append(self.slot_of(copy))
        return copy

    def carry_in_place(self, tensor: Tensor) -> None:
        if id(tensor) not in self.in_place:
            check_writable(tensor)
            with _torch.without_functions():  # The log may not have met it yet.
                self.in_place[id(tensor)] = self.carry(tensor, is_copied=True)
        self._taken_over[id(tensor)] = self.writable(self.in_place[id(tensor)].proxy)
        self.lessons.changed[id(tensor)] = tensor

    def given_number(self, box: list[Any]) -> Varying:
        """The one item of the list, which may be another at the next call."""
        return new_number(self, Origin.GIVEN, (), box[0], self.hold(box))

    def drawn(self, generator: Any) -> Varying:
        """What its `random()` gives."""
        source = self.given_number(self._known.setdefault("generator", self.log.read(boxed, generator)))
        if source.first is not generator:
            raise Unfusable("draws from two of Python's generators", "draw from one")
        ahead, self.draws = copy_of(generator), self.draws + 1
        first = [ahead.random() for _ in range(self.draws)][-1]
        return new_number(self, Origin.DRAWN, (source.formula,), first, self.draws)

    def counter(self, start: Varying) -> Varying:
        return new_number(self, Origin.COUNTER, (start.formula,), start.first)

    def tensor_of(self, number: Any, dtype: torch.dtype) -> Tensor:
        """With no axes, or with one for a tuple of numbers."""
        check_dtypes({dtype}, self.device)
        if type(number) is tuple and any(map(numbers.is_traced, number)):
            return torch.stack([self.tensor_of(each, dtype) for each in number])
        if numbers.is_traced(number):
            return number.tensor.to(dtype)  # type: ignore[no-any-return]
        if type(number) is not tuple and type(number) is not Varying:
            return number_on(self.device, number, dtype)
        each = tuple([formula_of(self, x) for x in number]) if isinstance(number, tuple) else number.formula
        if (each, dtype) not in self._known:
            spec = Spec((len(number),) if type(number) is tuple else (), dtype)
            self._known[each, dtype] = self.leaf(spec, Kind.SEQUENCE, Numbers(each, dtype)).proxy
        return self._known[each, dtype]  # type: ignore[no-any-return]

    def pin(self, number: Varying, why: Why) -> Any:
        first = number.first
        if number.cls is not bool and self.lifted & self.formulas.behind(number.formula):
            self.lessons.lifts = False
            raise Learnt
        is_same = computed(operator.eq, number, first) if first == first else computed(_is_nan, number)
        self.formulas.required.setdefault(formula_of(self, computed(bool, is_same)), why)
        return first

    def decide(self, condition: Any) -> bool:
        """A number's truth, or a tensor's."""
        is_guard = type(condition) is not Varying
        if not is_guard and numbers.is_steady(condition):
            return bool(numbers.pinned(condition))
        for known in self.decisions:
            if (
                type(known.condition) is Varying is type(condition)
                and known.condition.formula == condition.formula
            ):
                return known.truth
        if not self.may_decide() or self.samples is not None:
            return bool(numbers.pinned(condition)) if not is_guard else _refuse_values()
        if is_guard:
            condition = self._guard(condition)
        if len(self.decisions) < len(self._forced):
            truth = self._forced[len(self.decisions)]
        else:
            truth = bool(self._first_value(condition) if is_guard else condition.first)
        self.decisions.append(Decision(condition, truth, self.locate()))
        return truth

    def _guard(self, tensor: Tensor) -> Proxy:
        if tensor.numel() != 1:
            raise MayRaise("tests the truth of more than one value")
        if self.device.type == "meta" or _torch.running_transforms() - {"Grad", "Jvp"}:
            raise ReadsValues
        if sum(type(each.condition) is Proxy for each in self.decisions) >= _MOST_GUARDS:
            raise NotOverTime(HOLDS_A_LOOP)
        with _torch.without_functions():
            flag = self.record(Tensor.to, (tensor, self.device, torch.bool), {"copy": True})
            return self.record(Tensor.reshape, (flag, ()), {})  # type: ignore[no-any-return]

    def _first_value(self, proxy: Proxy) -> Any:
        """The tape so far is run for one step, by PyTorch's own ops."""
        carries = [each.proxy.slot for each in self.arguments if self.kind_of(each) is Kind.CARRY]
        call = Call(self.held, _FirstStep(self.firsts), self.device)  # type: ignore[arg-type]
        with _torch.without_functions(), torch.no_grad(), backend("eager"), setting(recorders, ()):
            program = assemble(Trace(tuple(self.tape), None, tuple(carries), (proxy.slot,)), Looping())
            given = self.given | {x.proxy.slot: x.operand.make(call, range(1)) for x in self.arguments}
            put_back = program.generators(given, self.device)
            try:
                return program.run(given, 1, 1, self.device)[-1].item()
            except CheckFailed as failure:
                raise MayRaise(f"finds that {failure}") from None
            finally:
                put_back()

    def record(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if len(self.tape) > _MOST_CALLS:
            raise Unfusable(f"makes more than {_MOST_CALLS:,} calls of PyTorch")
        result = super().record(function, args, kwargs)
        entry = self.tape[-1]
        assert isinstance(entry, Entry)
        if self.device.type != "cpu" and samples_as_the_cpu_does(entry.call):
            raise Unfusable(f"uses {entry.call.name}, whose samples on {self.device} a kernel would change")
        if entry.call.autocast and entry.call.name == "lerp" and _mixes_dtypes(args):  # `scan` allows it.
            raise MayRaise("gives lerp tensors of two dtypes")
        for slot in sorted({entry.slots[position] for position in entry.call.written}):
            self.indices.pop(slot, None)
            argument = next((each for each in self.arguments if each.proxy.slot == slot), None)
            if argument is not None and isinstance(argument.operand, Held):
                raise self.lessons.change(self.held[argument.operand.at])
            if argument is not None:
                self.on_write(argument)
        return result

    def tensors_read(self) -> list[Tensor]:
        """The outside tensors whose values the step may depend on, other than by selecting their steps."""
        found = [x for x in self.given.values() if isinstance(x, Tensor)]
        starts = [self.held[x.operand.at] for x in self.arguments if isinstance(x.operand, Held)]
        found += [x for x in starts if id(x) not in self.in_place]
        for name, args, result in self._outside.calls:
            is_view = isinstance(result, Tensor) and not self.is_made(result) and name not in _GIVE_VALUES
            asks_form = (
                name.startswith(_ASK_ONLY_ITS_FORM) or name.endswith("_like")
            ) and name not in _GIVE_VALUES
            mapped(args[is_view or asks_form :], Tensor, found.append)  # An index or a fill value is read.
        return [x for x in found if not self.is_made(x)]


def _mixes_dtypes(args: Sequence[Any]) -> bool:
    return len({x.dtype for x in args if isinstance(x, Tensor) and x.ndim}) > 1


def boxed(value: Any) -> list[Any]:
    """A log compares a number that is read, but not one that is in a new list."""
    return [value]


def _is_nan(number: Any) -> bool:
    return bool(number != number)


def _refuse_values() -> Any:
    raise ReadsValues


def _whole_of(tensor: Tensor) -> Tensor:
    base = _torch.base_of(tensor)
    return tensor if base is None else base


def is_writable(tensor: Tensor) -> bool:
    is_shared = any(
        size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    whole = _whole_of(tensor)
    is_frozen = tensor.is_inference() and not torch.is_inference_mode_enabled()
    return not (is_shared or is_frozen or (whole.requires_grad and whole.is_leaf))


def check_writable(tensor: Tensor) -> None:
    with _torch.without_torch_function():
        if not is_writable(tensor):
            raise Unfusable("changes in place a parameter, an input or an expanded tensor", "change a clone")
