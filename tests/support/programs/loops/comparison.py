"""Runs a program with `fuse` and without, and compares all that it sees."""

import contextlib
import itertools
import linecache
import random
import re
import sys
import tempfile
import types
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from support.programs.loops.callers import write
from support.programs.loops.tools import parts

import anyorder

# Autograd raises these in place of a gradient that it can no longer compute. A kernel may still have it.
_LOST_GRADIENT = re.compile(
    "modified by an inplace|modified inplace|backward through the graph a second time"
)
_CHANGED = "modified by an inplace"
_STALE_VIEW = "is a view and its base"
_file_numbers = itertools.count()


class Precision(NamedTuple):
    dtype: torch.dtype
    tolerance: float  # Of a tensor's largest entry.
    noise: float  # A program that this much in its inputs moves past the tolerance is ill-conditioned.


DOUBLE = Precision(torch.float64, 1e-7, 1e-15)


class Disagreement(AssertionError):
    def __init__(self, position, topic, detail):
        super().__init__(f"{topic}: {detail}")
        self.position, self.topic = position, topic


class _Refused(BaseException):
    pass


class _Run:
    """What a program is given, beside `fuse`. The backend is forced for its first `forced_rounds` rounds."""

    def __init__(self, dtype, backend=None, forced_rounds=0, noise=0.0):
        self.dtype, self.seen, self.rounds = dtype, [], 0
        self._backend, self._forced_rounds, self._noise = backend, forced_rounds, noise

    def data(self, *shape, needs_grad=True):
        x = torch.randn(shape)
        return (x + self._noise * (1000 * x).sin()).requires_grad_(needs_grad)

    def see(self, topic, value):
        self.seen += [(topic, f"round {self.rounds}, {path or 'it'}", _frozen(x)) for path, x in parts(value)]

    @contextlib.contextmanager
    def round(self):
        """An error ends only its round, so that the next shows what it left behind."""
        is_forced = self.rounds < self._forced_rounds
        self.rounds += 1
        try:
            with anyorder.backend(self._backend) if is_forced else contextlib.nullcontext():
                yield
        except Exception as error:
            if is_forced and "is forced, but" in str(error):
                raise _Refused from None
            self.seen.append(("error", f"round {self.rounds}", error))
        else:
            self.see("generators", [torch.rand(()), random.random()])


def _frozen(value):
    if isinstance(value, torch.Tensor):
        return f"{type(value).__name__} on {value.device}", value.detach().to("cpu", copy=True)
    return type(value).__name__, value if isinstance(value, int | float | str) else None


def _execute(code, fuse, run):
    """Each run gets its own module, since programs change their globals and classes."""
    module = sys.modules["random_loop"] = types.ModuleType("random_loop")
    module.__file__, dtype = code.co_filename, torch.get_default_dtype()
    torch.set_default_dtype(run.dtype)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            exec(code, vars(module))
            torch.default_generator.manual_seed(module.SEED)
            random.seed(module.SEED)
            module.program(fuse, run)
    finally:
        torch.set_default_dtype(dtype)
        del sys.modules["random_loop"]
    return run


def _execute_fused(code, dtype, backend):
    """A forced backend fuses the smallest loop, but raises at a refusal. From there on, it is not forced."""
    run = _Run(dtype, backend, forced_rounds=sys.maxsize)
    with mock.patch.multiple("anyorder._loops.course", _LAUNCH_CALLS=0, _PROBE_CALLS=0):
        while True:
            try:
                return anyorder.explain(_execute, code, anyorder.fuse, run)
            except _Refused:  # What a loop has learnt from one run may make the next refuse it sooner.
                run = _Run(dtype, backend, run.rounds - 1)


def _difference(found, expected, tolerance):
    (kind, x), (expected_kind, y) = found, expected
    if kind != expected_kind:
        return f"{kind} for {expected_kind}"
    if isinstance(y, float):
        x, y = torch.tensor([x, y], dtype=torch.float64, device="cpu")
    if not isinstance(y, torch.Tensor):
        return None if x == y else f"{x} for {y}"
    if (x.dtype, x.shape) != (y.dtype, y.shape):
        return f"{x.dtype}{list(x.shape)} for {y.dtype}{list(y.shape)}"
    if torch.equal(x, y):
        return None
    if not torch.equal(x.isfinite(), y.isfinite()):
        return f"{int(x.isfinite().sum())} finite entries for {int(y.isfinite().sum())}"
    x, y = x.double().nan_to_num(0, 0, 0), y.double().nan_to_num(0, 0, 0)
    error, scale = float((x - y).abs().max()), max(float(y.abs().max()), 1e-3)
    return None if error <= tolerance * scale else f"off by {error:.2g} in {scale:.2g}"


def _compare(found, expected, tolerance):
    """Returns whether the comparison reached the end."""
    pairs = itertools.zip_longest(found.seen, expected.seen, fillvalue=("the end", "", None))
    for position, ((topic, place, x), (expected_topic, expected_place, y)) in enumerate(pairs):
        if "error" in (topic, expected_topic):
            if topic == expected_topic and type(x) is type(y):
                if _STALE_VIEW in str(y):  # Where autograd notices that is its own affair.
                    return False
                continue
            if topic != "error" and _LOST_GRADIENT.search(str(y)):
                return False
            ours, theirs = [repr(each)[:200] if isinstance(each, Exception) else "none" for each in (x, y)]
            cause = x if topic == "error" else None
            raise Disagreement(position, "error", f"{place}: {ours} for {theirs}") from cause
        if (topic, place) != (expected_topic, expected_place):
            raise Disagreement(position, expected_topic, f"{topic}, {place} for {expected_place}")
        if difference := _difference(x, y, tolerance):
            raise Disagreement(position, topic, f"{place}: {difference}")
    return True


def _finds_a_change(code, dtype):
    seen = _execute(code, lambda target: target, _Run(dtype)).seen
    return any(topic == "error" and _CHANGED in str(x) for topic, _, x in seen)


def _after_a_full_backward(grad):
    def checked(loss, *args, **options):
        loss.backward(retain_graph=True)
        return grad(loss, *args, **options)

    return checked


def verdict_on(path, backend="eager", precision=DOUBLE):
    """Returns what became of the program in a file, or raises a `Disagreement`."""
    code = compile(Path(path).read_text(), str(path), "exec")
    dtype, tolerance, noise = precision
    expected = _execute(code, lambda target: target, _Run(dtype))
    account = _execute_fused(code, dtype, backend)
    try:
        is_whole = _compare(account.result, expected, tolerance)
    except Disagreement as disagreement:
        try:
            _compare(_execute(code, lambda target: target, _Run(dtype, noise=noise)), expected, tolerance)
        except Disagreement as by_rounding:
            if by_rounding.position <= disagreement.position:
                return "ill-conditioned"
        # A checkpoint does not notice that a saved tensor was changed, and gives a wrong gradient.
        with mock.patch("torch.utils.checkpoint.checkpoint", lambda call, *args, **_: call(*args)):
            if "checkpoint(" in Path(path).read_text() and _finds_a_change(code, dtype):
                return "only autograd gave up"
        with mock.patch("torch.autograd.grad", _after_a_full_backward(torch.autograd.grad)):
            if _CHANGED in str(disagreement.__cause__) and _finds_a_change(code, dtype):
                return "only autograd went round"
        raise
    if not is_whole:
        return "only autograd gave up"
    return "fused" if any(launch.backend != "loop" for launch in account.launches) else "as written"


def verdict_on_source(source, backend="eager", precision=DOUBLE):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"program_{next(_file_numbers)}.py")
        path.write_text(source)
        try:
            return verdict_on(path, backend, precision)
        finally:
            linecache.cache.pop(str(path), None)


def check(seed, backend="eager", is_simple=False, precision=DOUBLE):
    """For a test, whose failure then shows the program."""
    source = write(seed, backend, is_simple)
    try:
        return verdict_on_source(source, backend, precision)
    except Disagreement as error:
        raise AssertionError(f"Seed {seed}: {error}\n{source}") from error
