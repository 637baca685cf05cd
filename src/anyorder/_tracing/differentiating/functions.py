"""Records an `autograd.Function`: its forward with gradients off, and then at once its backward."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._ir.limits import MOST_NESTED_BACKWARDS
from anyorder._lowering.operators import CUSTOM, KEEP, OWN
from anyorder._lowering.refusal import HasEffect, Unfusable
from anyorder._lowering.tape import Entry
from anyorder._tracing.differentiating.announcing import announcement
from anyorder._tracing.differentiating.comparing import Mark, Names
from anyorder._tracing.differentiating.rechecking import has_changed, recheck
from anyorder._tracing.log import Log
from anyorder._tracing.purity import OutsideStores, Watcher
from anyorder._tracing.purity.rules import FUNCTIONS, allow
from anyorder._tracing.recording.proxy import Proxy
from anyorder._tracing.recording.recorder import Recorder

if TYPE_CHECKING:
    from anyorder._tracing.host import Host

_BASE = torch.autograd.Function
_MEMBERS = ("forward", "setup_context", "backward", "vjp", "vmap", "generate_vmap_rule", "boxed_grads_call")


class Context:
    """Stands for `ctx`."""

    def __init__(self, needs: Callable[[], tuple[bool, ...]]) -> None:
        self._needs = needs
        self.to_save: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Tensor, ...] = ()
        self.materialize_grads = True

    @property
    def needs_input_grad(self) -> tuple[bool, ...]:
        return self._needs()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save

    def save_for_backward(self, *tensors: Any) -> None:
        if not all(x is None or isinstance(x, Tensor) for x in tensors):
            raise TypeError("only tensors can be saved")
        self.to_save = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """Forward mode is refused, so nothing reads them."""

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value

    def mark_dirty(self, *tensors: Tensor) -> None:
        raise Unfusable("uses an autograd.Function that works in place", "return a new tensor from it")


def apply_function(host: Host, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    for name in _MEMBERS:
        host.watcher.classes[function][name]  # This logs them.
    _check_modes(host, function)
    if _has_setup(function):
        for name in ("__defaults__", "__kwdefaults__") if host.log.knows(function.forward) else ():
            host.log.examine([host.log.field(function.forward, name)])
        bound = inspect.signature(function.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    if kwargs:
        raise Unfusable(f"passes keywords to {function.__name__}.apply", "pass them by position")
    recorder = host.recorder
    recorder.note_grad_mode()
    args = tuple(recorder.current(args))
    needs = tuple(map(_may_need_gradient, args))
    start = Mark.of(recorder)
    context, result = _forward(host, function, args, needs)
    outputs = list(recorder.current(result if isinstance(result, tuple) else (result,)))
    excluded = set(map(id, recorder.current(context.non_differentiable)))
    places = [at for at, y in enumerate(outputs) if _is_continuous(y) and id(y) not in excluded]
    made = [outputs[at] for at in places]
    is_differentiated = torch.is_grad_enabled() and any(needs) and made
    with torch.no_grad():
        outputs = [y.detach() if _is_continuous(y) else y for y in outputs]
    if is_differentiated:
        if len(set(map(id, made))) < len(made) or (len(made) > 1 and not context.materialize_grads):
            raise Unfusable(
                f"uses {function.__name__}, whose backward may tell which results were used",
                "return distinct tensors, and leave set_materialize_grads on",
            )
        host.autograd.before_launch.append(announcement(function, args, needs, recorder.device))
        backward = _Backward(
            recorder, function, context, args, needs, outputs, dict(zip(places, made, strict=True)), start
        )
        for at, y in zip(places, backward.attach(host), strict=True):
            outputs[at] = y
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _has_setup(function: Any) -> bool:
    return function.setup_context is not _BASE.setup_context


def _check_modes(host: Host, function: Any) -> None:
    """Where PyTorch would use the Function's other rules, or would refuse it."""
    name = function.__name__
    if _torch.forward_mode_active():
        raise Unfusable(
            f"uses the autograd.Function {name} under forward mode",
            "write it as y + (value - y).detach(), or use reverse mode",
        )
    if host.recorder.samples is not None:
        raise Unfusable(f"uses the autograd.Function {name} within vmap", "apply it to the whole batch")
    outer = _torch.running_transforms()
    may_map = function.generate_vmap_rule and function.vmap is _BASE.vmap
    if (outer or host.autograd.transforms) and not (
        _has_setup(function) and outer <= ({"Grad", "Vmap"} if may_map else {"Grad"})
    ):
        raise Unfusable(
            f"uses the autograd.Function {name} under a torch.func transform",
            "give it a setup_context, and generate_vmap_rule = True",
        )


def _is_continuous(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.dtype.is_floating_point or value.dtype.is_complex)


def _may_need_gradient(value: Any) -> bool:
    """A value of the step may need one at any step but the first. A transform hides who else does."""
    return _is_continuous(value) and (
        type(value) is Proxy or value.requires_grad or _torch.transforms_active()
    )


def _forward(host: Host, function: Any, args: Sequence[Any], needs: tuple[bool, ...]) -> tuple[Context, Any]:
    """A forward that asks who needs a gradient is run with both answers, and must give the same results."""
    state, recorder, asked = host.autograd, host.recorder, []

    def run(answer: bool) -> tuple[Context, Any, Mark]:
        def answers() -> tuple[bool, ...]:
            asked.append(answer)
            return tuple([need and answer for need in needs])

        context, start, outer = host.watcher.adopt(Context(answers)), Mark.of(recorder), state.answer
        state.answer = lambda x: any(need for arg, need in zip(args, answers(), strict=True) if arg is x)
        try:
            with torch.no_grad():
                result = host.watcher.call(
                    function.forward, args if _has_setup(function) else (context, *args)
                )
                if _has_setup(function):
                    host.watcher.call(function.setup_context, (context, tuple(args), result))
        finally:
            state.answer = outer
        return context, result, start

    def described(result: Any, start: Mark) -> list[Hashable]:
        return names.of(result if isinstance(result, tuple) else [result], start)

    context, result, start = run(True)
    if asked:
        names, end = Names(recorder, host.log), Mark.of(recorder)
        if described(result, start) != described(*run(False)[1:]):
            raise Unfusable(
                f"uses {function.__name__}, whose result depends on which inputs require grad",
                "use one formula in both cases",
            )
        recorder.rewind(*end)
    return context, result


class _NoStores(OutsideStores):
    """A backward runs any number of times, or never. It sees the stores that the step has deferred."""

    def __init__(self, deferred: OutsideStores, log: Log) -> None:
        super().__init__(bool, log)
        self.read_attribute = deferred.read_attribute  # type: ignore[method-assign]

    def write_attribute(self, owner: object, name: str, value: Any) -> None:
        raise self.refusal_to_set(owner, name)


class _Backward:
    """One call's backward, recorded with stand-ins for the cotangents and for the call's own results."""

    def __init__(
        self,
        recorder: Recorder,
        function: Any,
        context: Context,
        args: Sequence[Any],
        needs: tuple[bool, ...],
        outputs: Sequence[Any],
        made: dict[int, Tensor],
        start: Mark,
    ) -> None:
        self._recorder, self._function, self._context = recorder, function, context
        self._args, self._needs, self._count = args, needs, len(outputs)
        self._values = [outputs[at] for at in made]
        self._cotangents, self._selves = [[self._record(OWN, y) for y in self._values] for _ in range(2)]
        given = dict(zip(made, self._cotangents, strict=True))
        self._seeds = [
            given[at] if at in given else torch.zeros_like(y) if self._is_filled(y) else None
            for at, y in enumerate(outputs)
        ]
        # A result that the forward kept is differentiable there too, unless it was simply an input.
        self._kept = [
            (y, itself)
            for y, itself in zip(made.values(), self._selves, strict=True)
            if not any(y is arg for arg in args) and (type(y) is not Proxy or y.slot >= start.slots)
        ]
        held = [*context.to_save, *vars(context).values(), *self._cotangents]
        for tensor in [*held, *[x for each in held if type(each) in (tuple, list) for x in each]]:
            if type(tensor) is Proxy:
                self._record(KEEP, tensor)
        for y in made.values():  # It may be a view of an input.
            if type(y) is Proxy:
                self._record(KEEP, y)

    def _is_filled(self, output: Any) -> bool:
        return isinstance(output, Tensor) and self._context.materialize_grads

    def _record(self, op: Any, *args: Any) -> Any:
        with _torch.without_functions(), torch.enable_grad():
            return self._recorder.record(op, args, {})

    def attach(self, host: Host) -> list[Tensor]:
        """The differentiable results."""
        recorder, start = self._recorder, Mark.of(self._recorder)
        shares = self._run(host) if host.autograd.backward_depth else self._run_with_own_log(host)
        if recorder.draws_since(start.entries):
            raise Unfusable(
                f"uses {self._function.__name__}, whose backward draws random numbers",
                "draw in the step, and pass the noise to apply",
            )
        if not _torch.is_recording():
            names = Names(recorder)
            host.autograd.before_backward.append(self._check(type(host), names, names.of(shares, start)))
        pairs = [(x, share) for x, share in zip(self._args, shares, strict=True) if share is not None]
        sources, shares = (
            [x for x, _ in pairs],
            [share.sum_to_size(x.shape).to(x.dtype) for x, share in pairs],
        )
        if not sources:
            return self._values
        return self._record(CUSTOM, self._values, self._cotangents, self._selves, sources, shares)  # type: ignore[no-any-return]

    def _run_with_own_log(self, host: Host) -> list[Any]:
        """A launch that has no recording replays that log again when its backward begins."""
        recorder, whole, start = self._recorder, host.log, len(self._recorder.tape)
        part = host.log = recorder.log = whole.part()
        make = functools.partial(recheck, self._function.__name__)
        try:
            shares = self._run(host)
        except BaseException:
            whole.include(part, (), make)  # For a refusal to be remembered.
            raise
        finally:
            host.log = recorder.log = whole
        slots = [slot for entry in recorder.tape[start:] if isinstance(entry, Entry) for slot in entry.slots]
        used = [recorder.given[slot] for slot in dict.fromkeys(slots) if slot in recorder.given]
        used += [share for share in shares if share is not None and type(share) is not Proxy]
        host.autograd.rechecks.append(whole.include(part, used, make))
        return shares

    def _run(self, host: Host) -> list[Any]:
        function, state = self._function, host.autograd
        if (function.backward is _BASE.backward) == (function.vjp is _BASE.vjp):
            raise Unfusable(f"uses {function.__name__}, which does not have exactly one backward")
        backward = function.vjp if function.backward is _BASE.backward else function.backward
        seeds = [list(self._seeds)] if getattr(function, "boxed_grads_call", False) else self._seeds
        if state.backward_depth >= MOST_NESTED_BACKWARDS:
            raise Unfusable(
                f"uses {function.__name__}, whose backward calls Functions without end",
                "write its backward with ordinary ops",
            )
        watcher = Watcher(host, _NoStores(host.watcher.stores, host.log))
        outer, host.watcher, state.backward_depth = host.watcher, watcher, state.backward_depth + 1
        try:
            with self._results_standing_in(), _torch.without_autocast(), torch.enable_grad():
                found = watcher.call(backward, (self._context, *seeds))
        except HasEffect as effect:  # A first step would not get it done with, as it might a cache.
            reason = f"uses {function.__name__}, whose backward {effect.reason}"
            raise Unfusable(reason, "move that out of the backward", effect.place) from None
        finally:
            host.watcher, state.backward_depth = outer, state.backward_depth - 1
        shares = list(self._recorder.current(found if isinstance(found, tuple) else (found,)))
        given = [*self._args, *[None] * (len(shares) - len(self._args))]
        if len(shares) < len(given) or not all(
            share is None or (isinstance(x, Tensor) and isinstance(share, Tensor))
            for x, share in zip(given, shares, strict=True)
        ):
            raise Unfusable(f"uses {function.__name__}, whose backward does not return one gradient an input")
        return [share if need else None for share, need in zip(shares, self._needs, strict=False)]

    @contextlib.contextmanager
    def _results_standing_in(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for result, itself in self._kept:
                stack.enter_context(self._recorder.standing_for(result, itself))
            yield

    def _check(self, make_host: type[Host], names: Names, expected: list[Hashable]) -> Callable[[], None]:
        """PyTorch would run the backward only now, so it must still do what it did when it was recorded."""

        def check() -> None:
            recorder = self._recorder
            host, start, recorder.is_open = make_host(recorder), Mark.of(recorder), True
            host.log.spoil("is only checked")
            try:
                with host.recording():
                    shares = self._run(host)
                is_same = names.of(shares, start) == expected
            except Unfusable:
                is_same = False
            finally:
                recorder.rewind(*start)
                host.close()
            if not is_same:
                raise has_changed(self._function.__name__)

        return check


_ASK_GRAD_MODE = FUNCTIONS[id(torch.is_grad_enabled)]


def _ask_grad_mode(watcher: Watcher, function: Any, args: Any, kwargs: Any) -> Any:
    """In a backward that tells whether another derivative will follow, which is not known yet."""
    state = getattr(watcher.host, "autograd", None)
    asker = "" if watcher.frame is None else watcher.frame.program.module
    if state is not None and state.backward_depth and asker != "torch.autograd.grad_mode":
        if asker == "torch.autograd.function":
            raise Unfusable("uses an autograd.Function that is once_differentiable", "remove that decorator")
        raise Unfusable(
            "uses an autograd.Function whose backward asks whether gradients are enabled",
            "use one formula in both cases",
        )
    return _ASK_GRAD_MODE(watcher, function, args, kwargs)


allow(_ask_grad_mode, torch.is_grad_enabled)
