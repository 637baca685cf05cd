"""Runs one call of a torch function on stand-ins, and notes it as ATen ops that have rules.

PyTorch itself then parses the arguments, promotes the dtypes, applies autocast and raises its own errors.
"""

import contextlib
import functools
import math
import re
import traceback
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._bridge.faults import Fault
from anyorder._lowering import decompositions, rules  # noqa: F401  They fill the tables.
from anyorder._lowering.autocasting import cast_all, dtype_within, under_autocast
from anyorder._lowering.complex.formulas import formula_for
from anyorder._lowering.decompositions.borrowed import reads_memory
from anyorder._lowering.noise import FILLS, is_draw
from anyorder._lowering.refusal import OUTSIDE_THE_STEP, ReadsValues, Unfusable
from anyorder._lowering.rules.creation import require
from anyorder._lowering.table import BORROWED, CHECKED, DECOMPOSITIONS, RULES, entry_for
from anyorder._lowering.tape import (
    ANY_BATCH,
    GENERATOR,
    Autocast,
    Call,
    Decomposed,
    Effect,
    Instruction,
    Ref,
    Spec,
    mapped,
    thawed,
)

aten = torch.ops.aten

# Stand for numbers that are given at launch. Operators pass one on unchanged, so its value tells it.
_STAND_IN_NUMBERS = {torch.int64: 97, torch.float64: 0.7310585786300049}
_EXACT_VIEWS = (aten.view.default, aten.permute.default, aten.slice.Tensor)
# Whether these copy depends on strides, which stand-ins lack, or else they are restated as copies.
_LOOSE_VIEWS = {
    "reshape",
    "reshape_as",
    "flatten",
    "ravel",
    "contiguous",
    "diagonal",
    "unfold",
    "_reshape_alias",
    *("real", "imag", "conj", "_conj", "view_as_real", "view_as_complex"),
}
_CHANGE_ONLY_FLAGS = {"detach_": aten.detach.default, "requires_grad_": aten.alias.default}
_REPLACE_VALUES = {"zero_", "fill_", "copy_"}
# These refuse the mix of dtypes that autocast makes, which a body, computing in float32, does not even see.
_UNPROMOTED = (aten.lerp.Tensor, aten.lerp.Scalar)
_MOST_REAL_ELEMENTS = 1 << 26  # Of a call's tensors, broadcast together.
_BRANCH_ONLY_TO_RAISE = {"gaussian_nll_loss"}
_IN_WORDS = {
    "__getitem__": "indexing",
    "__setitem__": "an assignment",
    "_standard_gamma": "a draw from Gamma, Chi2, StudentT or their kin",
    "_sample_dirichlet": "a draw from Beta or Dirichlet",
}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _NoRule(Exception):
    pass


def name_of(function: Any) -> str:
    """As the user wrote it. The getter of a property is called `__get__`, and belongs to the property."""
    named = function.__self__ if getattr(function, "__name__", "") == "__get__" else function
    name: str = getattr(named, "__name__", None) or type(named).__name__
    return _IN_WORDS.get(name) or re.sub("^(linalg|special|fft)_", r"\1.", name.strip("_") or name)


@functools.lru_cache(maxsize=8192)
def decompose(call: Call) -> Decomposed:
    name = name_of(call.function)
    if isinstance(call.function, _torch.HigherOrderOperator):
        raise Unfusable(f"uses {name}, which is not fused", OUTSIDE_THE_STEP)
    tracer = _Tracer(name, call.autocast)
    with on_stand_ins(call), _torch.below_autograd():  # Composite ops then arrive whole.
        args, values = thawed((call.args, call.values), tracer.stand_in)
        try:
            with tracer:
                result = call.function(*args, **dict(zip(call.keywords, values, strict=True)))
        except Unfusable:
            raise
        except _NoRule:
            raise Unfusable(f"uses {name}, which is not fused", OUTSIDE_THE_STEP) from None
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError, OverflowError) as error:
            if _is_our_fault(call, error):
                raise Fault(f"anyorder failed while it decomposed {name}: {error!r}") from error
            # If the arguments are simply wrong, the plain loop raises this again.
            summary = f"{type(error).__name__}: {error}".splitlines()[0]
            raise Unfusable(f"calls {name} in a way that cannot be traced ({summary})") from error
        return tracer.finish(result, call)


def _is_our_fault(call: Call, error: Exception) -> bool:
    """Whether a decomposition of ours raised where PyTorch's own op does not."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if not frame.f_globals.get("__name__", "").startswith(decompositions.__name__):
        return False
    return _run_by_pytorch(call) is not None


def _run_by_pytorch(call: Call) -> list[Ref | None] | None:
    """For each result, the argument that it is, if any. None if the call raises."""
    tracer = _Tracer("", None)
    args, values = thawed((call.args, call.values), tracer.stand_in)
    try:
        with _WithoutDraws():
            result = call.function(*args, **dict(zip(call.keywords, values, strict=True)))
    except Exception:
        return None
    return list(map(tracer.known_as, result if isinstance(result, (tuple, list)) else [result]))


def possible_view(x: Tensor, base: Tensor) -> Tensor:
    """As a recorded call: `x`, which in PyTorch would share the memory of `base`."""
    return x


class _WithoutDraws(_torch.QuickDispatchMode):
    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if is_draw(op) and _torch.draws(op, args, kwargs or {}):
            raise _NoRule
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def on_stand_ins(call: Call) -> Iterator[None]:
    """Stand-ins are zeros on the CPU, since meta kernels take seconds to import. Only a huge one is fake."""
    shapes = [shape[::-1] for shape in _shapes_in((call.args, call.values))]
    is_huge = math.prod(map(max, zip_longest(*shapes, fillvalue=1))) > _MOST_REAL_ELEMENTS
    with (
        _torch.undisturbed(),
        _torch.fake_tensors() if is_huge else contextlib.nullcontext(),
        torch.set_grad_enabled(not call.is_detached),
    ):
        yield


def _shapes_in(frozen: Any) -> Iterator[tuple[int, ...]]:
    if isinstance(frozen, Spec):
        yield frozen.shape or ()
    elif isinstance(frozen, tuple):
        for item in frozen:
            yield from _shapes_in(item)
    elif type(frozen) is int and frozen % ANY_BATCH == 0:
        yield (frozen,)


class _Tracer(_torch.QuickDispatchMode):
    def __init__(self, name: str, autocast: Autocast | None) -> None:
        super().__init__()
        self._name, self._autocast = name, autocast
        self._is_cast = autocast is not None  # Whether autocast would see the op that comes next.
        self._instructions: list[Instruction] = []
        self._tensors: list[Any] = []  # By their `Ref`. Holding them also keeps their ids apart.
        self._refs: dict[int, Ref] = {}
        self._arguments = 0
        self._numbers: dict[float, Ref] = {}
        self._generator: Ref | None = None
        self._bases: dict[Ref, Ref] = {}
        self._written: set[Ref] = set()
        self._open: list[Any] = []  # The ops that are being decomposed.

    def stand_in(self, spec: Spec) -> Any:
        self._arguments += 1
        if spec.shape is not None:
            return self._tensors[self._note(_unreadable(torch.zeros(spec.shape, dtype=spec.dtype))).number]
        if spec == GENERATOR:
            self._generator = self._note(torch.Generator())
            return self._tensors[-1]
        number = _STAND_IN_NUMBERS[spec.dtype] + len(self._numbers)
        self._numbers[number] = self._note(number)
        return number

    def finish(self, result: Any, call: Call) -> Decomposed:
        is_detached = call.is_detached
        is_tuple = isinstance(result, (tuple, list))
        members = [result] if not is_tuple else list(result)
        if not all(member is None or isinstance(member, Tensor) for member in members):
            if self._name in ("numpy", "array"):
                raise Unfusable("hands a tensor to NumPy", "compute that with torch")
            raise Unfusable(f"uses {self._name}, which is not fused", OUTSIDE_THE_STEP)
        if result is None and getattr(call.function, "__name__", "") == "__get__":  # Such as `grad_fn`.
            raise Unfusable(f"uses {self._name}, which is not fused", OUTSIDE_THE_STEP)
        # A call that changes nothing, such as `float`, gives back its argument, and so keeps its history.
        is_asked = is_detached and not self._written and call.function is not possible_view
        handed_back = dict(enumerate((is_asked and _run_by_pytorch(call)) or []))
        may_copy = self._name == "contiguous" or "memory_format" in call.keywords
        is_identity = self.known_as(result) == Ref(0) and not self._instructions and not may_copy
        is_identity = is_identity and call.function is not possible_view and _run_by_pytorch(call) == [Ref(0)]
        returned = []
        for position, tensor in [pair for pair in enumerate(members) if pair[1] is not None]:
            ref = handed_back.get(position) or self._ref(tensor)
            if ref not in self._written and (ref.number < self._arguments or is_detached):
                # It may be only these stand-ins' strides that made a copy needless.
                base = Ref(1) if call.function is possible_view else ref
                op = aten.contiguous.default if handed_back.get(position) and may_copy else None
                ref = self._emit(op, {"x": ref, "base": base}, [tensor], Effect.LOOSE_VIEW)[0]
                is_cut = is_detached and not handed_back.get(position)
                self._instructions[-1] = self._instructions[-1]._replace(is_detached=is_cut)
            returned.append(ref)
        container, gaps = type(result), [member is None for member in members]

        def build(tensors: list[Any]) -> Any:
            given = iter(tensors)
            return container([None if gap else next(given) for gap in gaps]) if is_tuple else None

        return Decomposed(
            call,
            self._name,
            tuple(self._instructions),
            tuple(returned),
            tuple([_spec(self._tensors[ref.number]) for ref in returned]),
            None if isinstance(result, Tensor) else build,
            frozenset([ref.number for ref in self._written if ref.number < self._arguments]),
            call.autocast and call.autocast.dtype,
            is_identity,
        )

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":  # Fake tensors ask for their device in this way.
            return op(*args, **kwargs)
        for given in (*args, *kwargs.values()):  # The step's own device has been given as the stand-ins'.
            if isinstance(given, torch.device) and given.type != "cpu":
                raise Unfusable(f"moves a tensor to {given}", "move it before or after the loop")
        if self._autocast is None or not self._is_cast:
            return self._trace(op, args, kwargs)
        # Autocast stops at an op that it lists. It passes a composite by, and then meets its parts.
        is_listed = _torch.is_listed_by_autocast(op, self._autocast.kind)
        self._is_cast = not is_listed and _torch.is_composite(op) and not _torch.schema_of(op).is_mutable
        try:
            if is_listed:
                return under_autocast(self._autocast, self._trace, op, args, kwargs)
            if self._is_cast and (dtype := dtype_within(self._autocast, op)):
                self._is_cast = False
                with self:
                    args = cast_all(args, dtype)
            return self._trace(op, args, kwargs)
        finally:
            self._is_cast = True

    def _trace(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op.namespace not in (
            "aten",
            "anyorder",
        ):  # It may share a name with one of these, or have an effect.
            raise _NoRule
        if _torch.schema_of(op).is_mutable:
            return self._in_place(op, args, kwargs)
        if op is aten.is_nonzero.default and self._name in _BRANCH_ONLY_TO_RAISE:
            with self:
                require(args[0].logical_not(), f"{self._name} is given a value that it rejects")
            return False
        own = formula_for(op, args, kwargs, self._name) or entry_for(DECOMPOSITIONS, op)
        if own in CHECKED:
            op(*args, **kwargs)
        if own is not None:
            result = self._through(op, own, args, kwargs)
            if result is not NotImplemented:
                return result
        if entry_for(RULES, op) is not None:
            return self._core(op, args, kwargs)
        if op in FILLS:
            return self._fill(op, args, kwargs)
        start = len(self._instructions), len(self._tensors), dict(self._refs)
        try:
            is_borrowed = op.overloadpacket.__name__ in BORROWED
            if is_borrowed:  # Its decomposition may accept arguments at which it raises.
                op(*args, **kwargs)
            theirs = None if op in self._open else _torch.decomposition_of(op, is_borrowed)
            result = NotImplemented if theirs is None else self._through(op, theirs, args, kwargs)
        except _NoRule:
            result = NotImplemented
        if result is not NotImplemented:
            return result
        if not _READS_VALUES.isdisjoint(op.tags):
            raise ReadsValues
        if not _is_sampler(op) and (self._open or op.is_view or is_draw(op)):
            raise _NoRule
        # It may yet run before the launch. If not, the step's other obstacles can be listed beside it.
        del self._instructions[start[0] :], self._tensors[start[1] :]
        self._refs = start[2]
        return self._core(op, args, kwargs)

    def _through(self, op: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._open.append(op)
        try:
            with self:
                result = function(*args, **kwargs)
        finally:
            self._open.pop()
        if result is not NotImplemented and op.overloadpacket.__name__ in _LOOSE_VIEWS:
            arguments = {"x": self._ref(result), "base": self._ref(args[0])}
            result = aten.alias.default(result)
            self._emit(None, arguments, [result], Effect.LOOSE_VIEW)
        return result

    def _core(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._autocast is not None and op in _UNPROMOTED:
            widest = functools.reduce(torch.promote_types, [x.dtype for x in args if isinstance(x, Tensor)])
            with self:
                args = mapped(args, Tensor, lambda x: x.to(widest))
        arguments = self._by_name(op, args, kwargs)
        result = on_stand_in_values(op, args, kwargs)
        results = [] if result is None else list(result) if isinstance(result, (tuple, list)) else [result]
        if not all(isinstance(member, Tensor) for member in results):
            raise _NoRule
        results = list(map(_unreadable, results))
        if op in _EXACT_VIEWS:
            self._emit(op, arguments, results, Effect.VIEW)
        elif op.is_view:
            (value,) = self._emit(op, arguments, results)
            self._emit(None, {"x": value, "base": arguments["x"]}, results, Effect.LOOSE_VIEW)
        else:
            self._emit(op, arguments, results)
        return result

    def _fill(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """The draw reads no value of the step. The zeros that are added to it tell where the batch lies."""
        x, *parameters = args
        with self:
            blank = torch.zeros(x.shape, dtype=x.dtype)
        noise: Tensor = self._core(op, [blank, *parameters], kwargs)
        with self:
            return torch.zeros_like(x) + noise

    def _in_place(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An in-place op is its ordinary form, and then a write."""
        outs = [parameter.name for parameter in _torch.schema_of(op).arguments if parameter.is_out]
        if outs:
            return self._into(op, args, kwargs, outs)
        name, target = op.overloadpacket.__name__, args[0]
        if op is aten.resize_as_.default and len(args) == 2 and not kwargs and target.shape == args[1].shape:
            return target
        if torch.Tag.inplace_view in op.tags or name in _CHANGE_ONLY_FLAGS:
            if self._ref(target).number < self._arguments or name.startswith(("resize", "set", "as_")):
                raise _NoRule
            with self:
                view = (_CHANGE_ONLY_FLAGS.get(name) or _out_of_place(op))(*args, **kwargs)
            self._refs[id(target)] = self._ref(view)
            return op(*args, **kwargs)
        if name.startswith(("__i", "float_power_")):  # Such as `__iand__`, which only calls another.
            return self._through(op, op.decompose, args, kwargs)
        # The dispatcher leaves out defaults, and the ordinary form may have none, as with `bernoulli_(0.5)`.
        defaults = [p.default_value for p in _torch.schema_of(op).arguments if not p.kwarg_only]
        with self:
            value = _out_of_place(op)(*args, *defaults[len(args) :], **kwargs)
            may_hold = torch.can_cast(value.dtype, target.dtype)
            if value.shape != target.shape or not may_hold or (name == "abs_" and target.is_complex()):
                raise RuntimeError("the result does not fit the tensor that is changed in place")
            value = value.to(target.dtype)
            is_whole = target.numel() == self._tensors[self._root(self._ref(target)).number].numel()
            is_replaced = name in _REPLACE_VALUES or _out_of_place(op) in FILLS
            if is_replaced and is_whole and target.is_floating_point():
                value = value - target.sign().abs() * 0  # Autograd keeps the link, and passes zeros along it.
        return self._write(target, value)

    def _into(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], outs: list[str]) -> Tensor:
        """For `out=`. PyTorch would resize a tensor of another shape, and may compute in another's dtype."""
        target = kwargs[outs[0]]
        if len(outs) > 1 or not isinstance(target, Tensor) or is_draw(op):
            raise _NoRule
        with self:
            value = _without_out(op)(*args, **{name: x for name, x in kwargs.items() if name not in outs})
        if _spec(value) != _spec(target):
            raise Unfusable(
                f"calls {self._name} with an out= of another form", "use the tensor that it returns"
            )
        return self._write(target, value)

    def _write(self, target: Tensor, value: Tensor) -> Tensor:
        ref = self._ref(target)
        self._emit(None, {"x": ref, "value": self._ref(value)}, [], Effect.WRITE)
        self._written |= {ref, self._root(ref)}
        return target

    def _by_name(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        def number(value: float) -> Any:
            return self._numbers.get(value, value)

        arguments = {}
        for position, parameter in enumerate(_torch.schema_of(op).arguments):
            given = (
                args[position]
                if position < len(args)
                else kwargs.get(parameter.name, parameter.default_value)
            )
            given = number(given) if type(given) in (int, float) else mapped(given, Tensor, self._ref)
            given = self._generator if isinstance(given, torch.Generator) else given
            arguments[parameter.name if position else "x"] = given
        return arguments

    def _emit(
        self, op: Any, arguments: dict[str, Any], results: Sequence[Tensor], effect: Effect = Effect.NEW
    ) -> list[Ref]:
        # A view made with gradients off is detached only once it leaves the call.
        is_detached = not torch.is_grad_enabled() and effect in (Effect.NEW, Effect.WRITE)
        self._instructions.append(Instruction(op, arguments, tuple(map(_spec, results)), effect, is_detached))
        refs = [self._note(result) for result in results]
        if effect in (Effect.VIEW, Effect.LOOSE_VIEW):
            self._bases[refs[0]] = self._root(arguments.get("base", arguments["x"]))
        return refs

    def known_as(self, tensor: Any) -> Ref | None:
        return self._refs.get(id(tensor))

    def _root(self, ref: Ref) -> Ref:
        return self._bases.get(ref, ref)

    def _note(self, tensor: Any) -> Ref:
        ref = self._refs[id(tensor)] = Ref(len(self._tensors))
        self._bases.pop(ref, None)
        self._tensors.append(tensor)
        return ref

    def _ref(self, tensor: Tensor) -> Ref:
        if id(tensor) not in self._refs:  # Made from Python numbers, as a list of indices is.
            self._emit(aten.lift_fresh_copy.default, {"x": _torch.constant_of(tensor)}, [tensor])
        return self._refs[id(tensor)]


def _unreadable(stand_in: Tensor) -> Tensor:
    """No mode sees these two methods, which a function such as `tensordot` may call."""
    vars(stand_in).update(tolist=reads_memory, numpy=reads_memory)
    return stand_in


def _spec(tensor: Tensor) -> Spec:
    return Spec(tuple(tensor.shape), tensor.dtype)


def _generator_position(op: Any) -> int | None:
    names = [parameter.name for parameter in _torch.schema_of(op).arguments]
    return names.index("generator") if "generator" in names else None


def _is_sampler(op: Any) -> bool:
    """Such as `poisson`. It can be called for each step before the launch, if its arguments stay the same."""
    return is_draw(op) and _generator_position(op) is not None and len(_torch.schema_of(op).returns) == 1


def on_stand_in_values(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if is_draw(op):  # The user's generators must not advance. Fake tensors draw nothing, and refuse one.
        generator = None if _torch.is_recording() else torch.Generator()
        return torch.zeros_like(op(*args[: _generator_position(op)], **kwargs | {"generator": generator}))
    if op is _torch.ASSERT:
        return None
    try:
        return op(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        # The fault may be that of the values, such as a singular matrix or an index out of range.
        rule = entry_for(RULES, op)
        if rule is not None and not rule.may_fail:
            raise
        try:
            meta = op(*mapped(args, Tensor, lambda x: x.to("meta")), **kwargs)
        except (RuntimeError, IndexError):
            raise error from None
        return mapped(meta, Tensor, lambda x: torch.zeros_like(x, device="cpu"))


@functools.cache
def _without_out(op: Any) -> Any:
    def parameters(op: Any) -> list[tuple[str, str, bool]]:
        return [(each.name, str(each.type), each.is_out) for each in _torch.schema_of(op).arguments]

    wanted = [each for each in parameters(op) if not each[2]]
    for overload in [getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()]:
        if parameters(overload) == wanted:
            return overload
    raise _NoRule


@functools.cache
def _out_of_place(op: Any) -> Any:
    def parameters(op: Any) -> list[str]:
        return [str(parameter.type) for parameter in _torch.schema_of(op).arguments]

    name = op.overloadpacket.__name__
    for plain in (f"{name}functional", name[:-1]) if name.endswith("_") else ():
        packet = getattr(aten, plain, None)
        for overload in [] if packet is None else packet.overloads():
            if parameters(getattr(packet, overload)) == parameters(op):
                return getattr(packet, overload)
    raise _NoRule
