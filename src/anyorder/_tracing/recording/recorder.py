"""Sees every torch call of one run of a step, and writes the tape."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from anyorder import _torch
from anyorder._bridge.faults import Fault
from anyorder._ir.limits import MOST_RECORDED_OPS
from anyorder._ir.ops import Shape
from anyorder._lowering.decomposing import decompose, name_of
from anyorder._lowering.layouts import own_copy
from anyorder._lowering.noise import is_draw
from anyorder._lowering.refusal import HasEffect, Unfusable
from anyorder._lowering.rows import TOO_MANY_OPS
from anyorder._lowering.tape import ANY_BATCH, GENERATOR, Decomposed, Entry, Kind, Leaf, Spec, mapped
from anyorder._tracing.log import NO_LOG
from anyorder._tracing.recording.freezing import Freezer
from anyorder._tracing.recording.outside import Draws, Outside, is_query
from anyorder._tracing.recording.placing import check_call, runs_on_host
from anyorder._tracing.recording.proxy import Proxy, holds_proxy
from anyorder._tracing.recording.respelling import ANSWERS, RESPELLINGS

_NO_DATA = torch.empty((), device="meta")


class Recorder(TorchFunctionMode):
    """With `static_numbers`, all the step's Python numbers are compiled into the body."""

    def __init__(
        self, device: torch.device, *, static_numbers: bool = False, free_batch: torch.SymInt | None = None
    ) -> None:
        super().__init__()
        self.device, self.is_open = device, True
        self._is_on_cpu = device.type == "cpu"
        self.on_host: set[int] = set()  # On an accelerator: the slots that the plain loop has on the CPU.
        self.tape: list[Leaf | Entry] = []
        self.given: dict[int, Any] = {}  # The tensor or number in each slot that the step closes over.
        self.starts: dict[int, Tensor] = {}  # By slot, what an argument of the step is first taken from.
        self.positions: dict[int, Any] = {}  # For each call on the tape, what `locate` then gave.
        self.locate: Callable[[], Any] = type(None)
        self._free_batch, self._freezer = free_batch, Freezer(device, free_batch, static_numbers)
        self._outside = Outside()
        self.log = NO_LOG
        self.allowance = MOST_RECORDED_OPS
        self._decomposed: set[Decomposed] = set()
        self.is_watched, self._had_tangents = True, _torch.is_forward_grad_enabled()
        # The length of the tape when gradients were first on. Until then, nothing need be detached.
        self.gradients_since = 0 if torch.is_grad_enabled() else None
        self.slots = 0
        self.samples: Any = None  # Within `vmap`, what records a call on samples.
        self._captured: dict[int, int] = {}
        # Real tensors of the step's making that a recorded call has changed, and what stands for each now.
        self._taken_over: dict[int, Proxy] = {}

    def argument(self, leaf: Leaf) -> Proxy:
        """A proxy to pass to the step."""
        proxy = self.proxy(self._add_leaf(leaf), leaf.spec)
        proxy.is_standing_in = True
        return proxy

    def close(self) -> None:
        self.is_open, self.locate, self.log = False, type(None), NO_LOG
        self._taken_over.clear()

    def rewind(self, entries: int, slots: int) -> None:
        """Forgets all that was recorded since the tape had this many entries and slots."""
        del self.tape[entries:]
        self.slots, self.on_host = slots, {slot for slot in self.on_host if slot < slots}
        self.given = {slot: value for slot, value in self.given.items() if slot < slots}
        self._captured = {address: slot for address, slot in self._captured.items() if slot < slots}

    @contextlib.contextmanager
    def standing_for(self, tensor: Tensor, proxy: Proxy) -> Iterator[None]:
        self._taken_over[id(tensor)] = proxy
        try:
            yield
        finally:
            del self._taken_over[id(tensor)]

    def draws_since(self, entries: int) -> bool:
        calls = [entry.call for entry in self.tape[entries:] if isinstance(entry, Entry)]
        return any(is_draw(instruction.op) for call in calls for instruction in call.instructions)

    def note_grad_mode(self) -> None:
        if self.gradients_since is None and torch.is_grad_enabled():
            self.gradients_since = len(self.tape)

    def is_traced(self, value: Any) -> bool:
        return type(value) is Proxy or id(value) in self._taken_over

    def check_kept(self, values: Sequence[Any]) -> None:
        """A real tensor that outlives the step would lack the changes that were only recorded."""
        if self._taken_over:
            kept: list[Tensor] = []
            mapped(values, Tensor, kept.append)
            if any(map(self._outside.is_given_up, kept)):
                raise Unfusable("changes in place a tensor that it keeps in an attribute", "return it in y")

    def check_on_device(self, slots: Iterable[int]) -> None:
        """For the results of a launch."""
        if not self.on_host.isdisjoint(slots):
            raise Unfusable(
                f"leaves a tensor on cpu beside a state on {self.device}", "move it after the loop"
            )

    def slot_of(self, operand: Any) -> int:
        """The slot of a proxy, or of a tensor or number from outside."""
        operand = self._taken_over.get(id(operand), operand)
        if type(operand) is Proxy:
            if operand.recorder is not self:
                raise Unfusable("uses a tensor that it kept from another step", "pass it on in the carry")
            return operand.slot
        if isinstance(operand, torch.Generator):
            spec = GENERATOR
        elif not isinstance(operand, Tensor):
            spec = Spec(None, torch.int64 if isinstance(operand, torch.SymInt) else torch.float64)
        elif id(operand) in self._captured:
            return self._captured[id(operand)]
        else:
            check_plain_class(type(operand))
            self._outside.note_read(operand)
            spec, self._captured[id(operand)] = self._freezer.spec_of(operand), self.slots
            if not self._is_on_cpu and operand.is_cpu:
                self.on_host.add(self.slots)
        self.given[self.slots] = operand
        return self._add_leaf(tuple.__new__(Leaf, (spec, Kind.CONSTANT, None)))

    def shape_shown(self, shape: Shape) -> torch.Size:
        if self._free_batch is None:
            return torch.Size(shape)
        sizes: list[Any] = [
            n if n % ANY_BATCH or not n else self._free_batch * (n // ANY_BATCH) for n in shape
        ]
        return torch.Size(sizes)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        self.log.torch_calls += 1
        if not self.is_watched and self._had_tangents and not _torch.is_forward_grad_enabled():
            # A Function's forward runs so. A watcher would have seen the call, and its backward.
            raise Unfusable(
                "uses an autograd.Function in compiled code", "call the scan under torch.compiler.disable"
            )
        if self._taken_over:
            args, kwargs = (
                self.current(args),
                dict(zip(kwargs, self.current(list(kwargs.values())), strict=True)),
            )
        if (
            Proxy not in types
            and not holds_proxy(args)
            and not (kwargs and holds_proxy(list(kwargs.values())))
        ):
            for kind in types:
                check_plain_class(kind)
            try:
                return self._run_outside(function, args, kwargs)
            except Draws as draws:
                kwargs = self._with_generator(kwargs, draws.device)
        elif function in ANSWERS:
            return ANSWERS[function](*args, **kwargs)
        elif function in RESPELLINGS:
            with self:
                result = RESPELLINGS[function](*args, **kwargs)
            if result is not NotImplemented:
                return result
        try:
            return self.record(function, args, kwargs)
        except (Unfusable, Fault, RecursionError):
            raise
        except Exception as error:  # The step would take it for its own.
            raise Fault(f"anyorder failed while it recorded {name_of(function)}: {error!r}") from error

    def _run_outside(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            result = self._outside.run(function, args, kwargs)
        except (Draws, Unfusable):
            raise
        except Exception:  # The step may catch it.
            self.log.spoil("makes a call of PyTorch that raises")
            raise
        if not is_query(function):
            self._spend(1)
            self.log.work(function, args, kwargs, result)
        elif args:
            self.log.follows(args[0])
        return result

    def _with_generator(self, kwargs: dict[str, Any], device: torch.device | None) -> dict[str, Any]:
        """The tape has no devices, so `torch.randn(n).to(h.device)` names the host's generator instead."""
        is_apart = device is not None and device.type == "cpu" and self.device.type not in ("cpu", "meta")
        if is_apart and kwargs.get("generator") is None and not _torch.is_recording():
            return kwargs | {"generator": torch.default_generator}
        return kwargs

    def _spend(self, ops: int) -> None:
        self.allowance -= ops
        if self.allowance < 0:
            raise Unfusable(*TOO_MANY_OPS)

    def record(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Notes one call, and returns proxies for its results."""
        return (self.note if self.samples is None else self.samples.record)(function, args, kwargs)

    def note(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.gradients_since is None:
            self.note_grad_mode()
        is_detached = self.gradients_since is not None and not torch.is_grad_enabled()
        if is_detached and _torch.forward_mode_active():  # Tangents still flow there.
            raise Unfusable("switches gradients off under forward mode", "use detach")
        if kwargs.get("out") is not None and torch.is_grad_enabled():  # Whether it raises is not known yet.
            raise Unfusable(f"calls {name_of(function)} with out=", "use the tensor that it returns")
        is_on_host = not self._is_on_cpu and runs_on_host(function, args, kwargs, self.device)
        call, operands = self._freezer.call(function, args, kwargs, is_detached, is_on_host)
        for arg in args:  # One that is not given at launch is now a part of the tape.
            if type(arg) is float and not any(arg is operand for operand in operands):
                self.log.fix(arg)
        decomposed = decompose(call)
        if not self._is_on_cpu:
            check_call(decomposed, operands, is_on_host, self.device)
        self._spend(max(len(decomposed.instructions), 1) + 2 * (decomposed not in self._decomposed))
        self._decomposed.add(decomposed)
        for position in decomposed.written:
            if type(operands[position]) is not Proxy:
                operands[position] = self.take_over(operands[position])
        slots = tuple(
            [x.slot if type(x) is Proxy and x.recorder is self else self.slot_of(x) for x in operands]
        )
        self.positions[len(self.tape)] = self.locate()
        self.tape.append(tuple.__new__(Entry, (decomposed, slots)))  # Thrice as quick as `Entry(...)`.
        first = self.slots
        self.slots += len(decomposed.specs)
        if is_on_host:
            self.on_host.update(range(first, self.slots))
        if decomposed.is_identity and (self._is_on_cpu or is_on_host == operands[0].is_cpu):
            return operands[0]
        if decomposed.build is None and not decomposed.written:
            return self.proxy(first, decomposed.specs[0])
        results = [
            operands[ref.number] if ref.number < len(operands) else self.proxy(slot, spec)
            for slot, (ref, spec) in enumerate(zip(decomposed.returned, decomposed.specs, strict=True), first)
        ]
        return results[0] if decomposed.build is None else decomposed.build(results)

    def take_over(self, tensor: Tensor) -> Proxy:
        self._outside.check_write(tensor)
        proxy: Proxy = self.record(own_copy, (tensor,), {})
        self._taken_over[id(tensor)], proxy.is_standing_in = proxy, True
        self._outside.give_up(tensor)
        return proxy

    def current(self, items: Sequence[Any]) -> Any:
        current = [
            self.current(item) if type(item) in (tuple, list) else self._taken_over.get(id(item), item)
            for item in items
        ]
        return current if isinstance(items, list) else tuple(current)

    def _add_leaf(self, leaf: Leaf) -> int:
        self.tape.append(leaf)
        self.slots += 1
        return self.slots - 1

    def proxy(self, slot: int, spec: Spec) -> Proxy:
        proxy: Proxy = _torch.make_tensor_subclass(Proxy, _NO_DATA)
        proxy.recorder, proxy.slot, proxy.spec = self, slot, spec
        return proxy


def as_one_call(function: Callable[..., Any], *args: Any) -> Any:
    """Within a step: hands a function of ours to the recorder, as PyTorch's own functions hand themselves."""
    return handle_torch_function(function, [x for x in args if isinstance(x, Tensor)], *args)


_PASSES_CLASS_ON = Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
_BOOKKEEPING = {"__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__new__", "__init__"}
_METHODS = set(dir(Tensor)) - _BOOKKEEPING - {"__firstlineno__", "__static_attributes__", "__repr__"}


def check_plain_class(tensor: Tensor | type[Tensor]) -> None:
    """A subclass may give any op another meaning, or count its calls."""
    kind = tensor if isinstance(tensor, type) else type(tensor)
    if kind is Tensor or kind.__torch_function__ is torch.nn.Parameter.__torch_function__:
        return
    if issubclass(kind, (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)):
        raise HasEffect("initialises a lazy module", "call that module once before the loop")
    if getattr(kind.__torch_function__, "__func__", None) is not _PASSES_CLASS_ON:
        raise Unfusable(
            f"uses a {kind.__name__}, which has a __torch_function__ of its own",
            "use plain tensors and PyTorch's own ops",
        )
    # In the loop, all that is computed from it would be of its class, and have its methods.
    for base in set(kind.__mro__) - set(Tensor.__mro__):
        if overridden := _METHODS.intersection(vars(base)):
            raise Unfusable(
                f"uses a {kind.__name__}, which overrides {min(overridden)}",
                "use plain tensors and PyTorch's own ops",
            )


def check_no_foreign_mode() -> None:
    """It would see none of the step's ops, and may be there to change them."""
    for kind in map(type, _torch.function_modes()):
        if _torch.is_third_party(kind):
            raise Unfusable(
                f"runs under {kind.__name__}, a TorchFunctionMode that may change any op",
                "run the loop outside that mode",
            )
