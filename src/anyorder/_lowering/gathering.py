"""Writes the Python functions that make a launch's operands from what a step was given.

Work that is the same at every step runs in them, as ordinary PyTorch. Their text holds only integers, and
names of our own making: all else reaches them through their globals.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyorder import _torch
from anyorder._backends.kernel import TORCH_DTYPES
from anyorder._ir.scan import Input, Role
from anyorder._lowering.complex.parts import split
from anyorder._lowering.devices import on_device
from anyorder._lowering.noise import FILLS, Draw, is_draw
from anyorder._lowering.ports import Port, number_operand
from anyorder._lowering.tape import ANY_BATCH
from anyorder._lowering.terms import Application, Term

aten = torch.ops.aten

Given = Mapping[int, Any]

# A method is called in half the time of an operator. A view of a stand-in may need a copy of the real tensor.
_METHODS = {aten.view.default: "reshape", aten.permute.default: "permute", aten.detach.default: "detach"}


class Gathering(NamedTuple):
    """Each takes what was given, the number of steps, and the batch size."""

    operands: Callable[[Given, int, int], list[Any]]  # With None in place of noise.
    draws: Callable[[Given, int, int], list[Draw]]
    # Takes each draw's numbers in place of what was given, and gives operands by their position.
    noise: Callable[[Sequence[Tensor], int, int], dict[int, Tensor]]


def write_gathering(
    ports: Sequence[Port],
    inputs: Sequence[Input],
    draws: Sequence[Application],
    rows: int,
    device: torch.device,
) -> Gathering:
    """The terms' shapes are those of a batch of `rows`. One written for a tracer serves only tracers."""
    main, calls, noise = [_Writer(rows, device) for _ in range(3)]
    noise.names.update({draw: f"given[{number}]" for number, draw in enumerate(draws)})
    operands, drawn = [], []
    for position, (port, wanted) in enumerate(zip(ports, inputs, strict=True)):
        if port.term.application in draws:
            drawn.append(f"{position}: {noise.operand(port, wanted)}")
            operands.append("None")
        elif wanted.role is Role.INVARIANT and not _torch.is_recording() and _is_constant(port.term):
            own = _Writer(rows, device)
            with _torch.undisturbed():
                operands.append(main.constant(own.function(own.operand(port, wanted))({}, 0, rows)))
        else:
            operands.append(main.operand(port, wanted))
    return Gathering(
        main.function(f"[{', '.join(operands)}]"),
        calls.function(f"[{', '.join(map(calls.draw, draws))}]"),
        noise.function(f"{{{', '.join(drawn)}}}"),
    )


def _is_constant(term: Term) -> bool:
    return term.application is not None and not term.application.operands


class _Writer:
    """Each method adds the statements that it needs, and returns an expression."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self._rows, self._device = rows, device
        self.names: dict[Application | int, str] = {}  # Of results, and by slot of a complex leaf's parts.
        self._lines: list[str] = []
        self._globals: dict[str, Any] = {"device": device, "without_autocast": _torch.without_autocast}
        self._computes = False

    def function(self, returned: str) -> Any:
        body = "".join([f"  {line}\n" for line in [*self._lines, f"return {returned}"]])
        block = " with without_autocast():\n" if self._computes else ""  # Its casts are among the terms.
        exec(_compiled(f"def gather(given, steps, batch):\n{block}{body}"), self._globals)
        return self._globals.pop("gather")

    def constant(self, value: Any) -> str:
        name = f"c{len(self._globals)}"
        self._globals[name] = value
        return name

    def operand(self, port: Port, wanted: Input) -> str:
        term, dtype = port.term, TORCH_DTYPES[wanted.dtype]
        if term.is_number:
            make = number_operand if _torch.is_recording() or self._device.type != "cpu" else _scalar
            return f"{self.constant(make)}(given[{term.position}], {self.constant(dtype)}, device)"
        order = port.permutation
        while term.application is not None and term.application.op is aten.permute.default:
            inner = [dim % len(term.shape) for dim in term.application.arguments["dims"]]
            term, order = (
                term.application.operands[0],
                tuple([inner[at] for at in order or range(len(inner))]),
            )
        source = x = self._value(term)
        if not (term.dtype.is_floating_point or term.dtype.is_complex or term.dtype is dtype):
            x += f".to({self.constant(dtype)})"
        if self._device.type != "cpu" and not (term.leaf and wanted.shape):  # It may still be on the host.
            x = f"{self.constant(on_device)}({x}, device)"
        if order is not None and list(order) != sorted(order):
            x += f".permute({order})"
        shape = term.shape if order is None else tuple([term.shape[axis] for axis in order])
        features = wanted.shape[: len(wanted.shape) - term.dtype.is_complex]
        x += self._rows_first(shape, port, wanted._replace(shape=features))
        if term.dtype.is_complex:
            x = f"{self.constant(torch.view_as_real)}({x}.resolve_conj())"
        return f"None if {source} is None else {x}" if wanted.role is Role.CARRY and x != source else x

    def _rows_first(self, shape: tuple[int, ...], port: Port, wanted: Input) -> str:
        """The calls that turn a tensor of one step's `shape`, or a sequence of those, into the input."""
        time = ["steps"] * (wanted.role is Role.SEQUENCE)
        features = self._sizes(wanted.shape)
        if wanted.role is Role.INVARIANT:
            return "" if shape == wanted.shape else f".reshape([{', '.join(features)}])"
        sizes, calls, lead = ", ".join([*time, "batch", *features]), "", len(time)
        if port.placement is None:  # Every row gets the same.
            calls = f".reshape([{', '.join([*time, '1', *features])}])"
            return calls if self._rows == 1 else f"{calls}.expand([{sizes}])"
        axis, inner = port.placement
        if shape[axis] != self._rows:
            calls, axis = f".unflatten({lead + axis}, (-1, batch, {inner}))", axis + 1
        elif shape[:axis] + shape[axis + 1 :] == wanted.shape:
            return f".movedim({lead + axis}, {lead})" if axis else ""
        return f"{calls}.movedim({lead + axis}, {lead}).reshape([{sizes}])"

    def draw(self, application: Application) -> str:
        (term,) = application.results
        args, options = self._arguments(application, skipped=application.op in FILLS)
        generator = options.pop("generator")
        parts = [self.constant(application.op), _tuple(self._sizes(term.shape)), self.constant(term.dtype)]
        return f"{self.constant(Draw)}({', '.join([*parts, _tuple(args), self._dict(options), generator])})"

    def _value(self, term: Term) -> str:
        application = term.application
        if application is None:
            given = f"given[{term.position}]"
            if term.part is None:
                return given
            if term.position not in self.names:
                self._assign(
                    term.position, f"(None, None) if {given} is None else {self.constant(split)}({given})"
                )
            return f"{self.names[term.position]}[{term.part}]"
        if application not in self.names:
            args, options = self._arguments(application)
            if application.op in _METHODS:
                call = f"{args[0]}.{_METHODS[application.op]}({', '.join(args[1:])})"
            else:
                keywords = [f"**{self._dict(options)}"] if options else []
                call, self._computes = f"{self.constant(application.op)}({', '.join(args + keywords)})", True
            self._assign(application, call)
        is_one = is_draw(application.op) or _torch.returns_one_tensor(application.op)
        return self.names[application] + ("" if is_one else f"[{term.position}]")

    def _assign(self, key: Application | int, expression: str) -> None:
        self.names[key] = f"v{len(self._lines)}"
        self._lines.append(f"{self.names[key]} = {expression}")

    def _arguments(self, application: Application, skipped: int = 0) -> tuple[list[str], dict[str, str]]:
        parameters = _torch.schema_of(application.op).arguments
        args, options = [], {}
        for parameter, value in list(zip(parameters, application.arguments.values(), strict=True))[skipped:]:
            if parameter.kwarg_only or parameter.name == "generator":
                options[parameter.name] = "device" if parameter.name == "device" else self._argument(value)
            else:
                args.append(self._argument(value))
        return args, options

    def _argument(self, value: Any) -> str:
        if isinstance(value, Term):
            return self._value(value)
        if isinstance(value, Tensor):
            return f"{self.constant(_made_afresh)}({self.constant(value)}, device)"
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(self._argument, value))}]"
        return self._sizes([value])[0] if type(value) is int else self.constant(value)

    def _sizes(self, sizes: Sequence[int]) -> list[str]:
        return [f"batch * {n // ANY_BATCH}" if n and n % ANY_BATCH == 0 else str(n) for n in sizes]

    def _dict(self, options: Mapping[str, str]) -> str:
        return f"{{{', '.join([f'{self.constant(name)}: {value}' for name, value in options.items()])}}}"


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    return compile(source, "<anyorder gathering>", "exec")


def _tuple(members: Sequence[str]) -> str:
    return f"({''.join([f'{member}, ' for member in members])})"


def _made_afresh(constant: Tensor, device: torch.device) -> Tensor:
    """A compiler's modes must see a constant being made."""
    return on_device(torch.tensor(constant.tolist(), dtype=constant.dtype, device="cpu"), device)


def _scalar(number: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Most numbers are the last call's. Zero is not kept, since it equals its negative."""
    is_plain = type(number) is float and not (torch.is_inference_mode_enabled() or _torch.transforms_active())
    if is_plain and number and not _torch.count_dispatch_modes():
        return _kept_scalar(number, dtype, device)
    return number_operand(number, dtype, device)


_kept_scalar = functools.lru_cache(maxsize=256)(number_operand)
