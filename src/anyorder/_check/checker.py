"""`check_gradients` and `assert_gradients`: the arguments, and the climb through the orders."""

import operator
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from anyorder._check.outside import outside_tensors
from anyorder._check.probe import Probe, relative_difference
from anyorder._check.reference import Reference, compare_with, pair_with
from anyorder._check.report import Fault, Finding, GradientReport, list_unopened
from anyorder._check.stage import Stage
from anyorder._check.start import first_probe, twin_in_float64
from anyorder._check.subject import Subject


def check_gradients(
    fn: Callable[..., Any], inputs: Any, *, order: int = 2, reference: Reference | None = None
) -> GradientReport:
    """Checks the derivatives of any function or module against finite differences, and says what is wrong.

    The module, its `.grad`s, the inputs and the random state are left as they were.

    Args:
        fn: a function or module that returns tensors, possibly nested. The trainable parameters of a module,
            or of modules that the function refers to, are checked with the inputs.
        inputs: a tensor, a tuple of arguments or a dict of keyword arguments. Tensors that require grad are
            checked, or every floating-point one if none does.
        order: the highest order of derivative to check.
        reference: another function or module to compare with, or a dtype or device to run `fn` in.

    Returns:
        A printable report. `.ok` is true if nothing is wrong. Each of `.findings` has a `fault`, `name`,
        `order`, `detail` and `cause`, and `.notes` says what could not be checked.

    Example:
        >>> report = check_gradients(torch.nn.GRU(3, 5), torch.randn(7, 2, 3))
        >>> report.ok
        True
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or module, not {type(fn).__name__}")
    if not hasattr(order, "__index__") or isinstance(order, bool):
        raise TypeError(f"order must be an int, not {type(order).__name__}")
    order = operator.index(order)
    if order < 1:
        raise ValueError(f"order must be at least 1, not {order}")
    with torch.inference_mode(False), torch.enable_grad():
        subject = Subject(fn, inputs)
        if not subject.variables:
            raise ValueError(
                "inputs must hold a floating-point tensor, or fn a trainable parameter: found neither"
            )
        pair = None if reference is None else pair_with(subject, inputs, reference)
        report = GradientReport(_name_of(fn), list(subject.variables), order)
        _check(subject, report)
        if pair is not None:
            report.findings += compare_with(*pair, order, report.notes)
            if unmatched := [name for name in subject.variables if name not in pair[0].variables]:
                report.notes.append(f"The reference has no match for {', '.join(unmatched)}.")
    return report


def assert_gradients(
    fn: Callable[..., Any], inputs: Any, *, order: int = 2, reference: Reference | None = None
) -> None:
    """Runs `check_gradients`, and raises an `AssertionError` that holds the report if it finds a fault.

    It warns if finite differences could not resolve a gradient either way, if an output could not be opened,
    or if `fn` uses a trainable tensor that is neither an input nor in a module. The warning names each.
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    report = check_gradients(fn, inputs, order=order, reference=reference)
    if not report.ok:
        raise AssertionError(report)
    if report.is_unresolved or report.unopened or report.outside:
        warnings.warn(f"Some gradients could not be checked.\n{report}", stacklevel=2)


def _name_of(fn: Any) -> str:
    owner = getattr(fn, "__self__", None)
    return str(getattr(owner if isinstance(owner, type) else fn, "__name__", type(fn).__name__))


def _check(subject: Subject, report: GradientReport) -> None:
    probe = first_probe(subject)
    if subject.unopened:
        report.unopened = subject.unopened
        report.notes.append(f"Not checked, as they are not tensors: {list_unopened(report.unopened)}.")
    if subject.constants:
        report.notes.append(f"Not checked, as they do not require grad: {', '.join(subject.constants)}.")
    report.outside = outside_tensors(probe, subject)
    if report.outside:
        names = ", ".join(report.outside)
        report.notes.append(f"Not checked, though they require grad: {names}. Pass them as inputs.")
    report.findings += _unusable_outputs(probe)
    if not report.ok:
        return
    twin = twin_in_float64(subject, probe)
    lower: Probe | None = None
    while True:
        stage = Stage(probe, twin, lower, report)
        if not stage.check() or probe.order == report.order:
            break
        lower, probe = probe, probe.next_order()
        twin = stage.next_twin(probe)
    if probe.order < report.order:
        report.notes.append(f"Orders above {probe.order} were not checked, as they build on this backward.")
    if report.is_unresolved:
        report.notes.append(
            "Unresolved: the function is too rough or too coarsely rounded there for finite differences to "
            "tell. Try smaller inputs, float64 or reference=."
        )


def _unusable_outputs(probe: Probe) -> Iterator[Finding]:
    for (name, y), again in zip(probe.outputs.items(), replace(probe).outputs.values(), strict=True):
        if y.isnan().any():
            detail = f"{int(y.isnan().sum())} of its {y.numel()} elements are NaN"
            yield Finding(Fault.NAN, name, 0, detail, "an input is NaN, or is outside the function's domain.")
        elif y.shape != again.shape or (
            relative_difference(y.nan_to_num(0, 0, 0), again.nan_to_num(0, 0, 0)) > probe.tolerance
        ):
            cause = "state that the checker cannot reset, such as a random generator that is private to fn."
            yield Finding(Fault.UNREPEATABLE, name, 0, "two calls with the same inputs differ", cause)
