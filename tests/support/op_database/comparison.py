"""Runs one trial in a fused step and by itself, and compares the two."""

from typing import NamedTuple
from unittest import mock

import torch
from support.lowered import programs_run

import anyorder
from anyorder._loops import running

PER_ROW, ONE_ROW = "per row", "one row"
RAISED, REFUSED, NO_ORACLE, WRONG = "raised", "refused", "no oracle", "wrong"
_TOLERANCE = {torch.float64: 1e-9, torch.complex128: 1e-9, torch.float32: 2e-5, torch.complex64: 2e-5}


class Verdict(NamedTuple):
    kind: str
    detail: str = ""
    order: int = 0  # The highest that was compared.


class _Refusal(BaseException):
    pass


def judge(trial, backend="eager", tolerance=0.0):
    state = torch.get_rng_state()
    try:
        expected = trial.function(*_fresh(trial))
    except Exception as error:
        return _judge_failure(trial, backend, error)
    if not expected or not torch.equal(state, torch.get_rng_state()):
        return Verdict(NO_ORACLE)
    theirs, ours = _fresh(trial), _fresh(trial)
    try:
        actual, kind = _in_a_step(trial, ours, backend)
    except _Refusal as refusal:
        return Verdict(REFUSED, str(refusal))
    except Exception as error:
        return Verdict(WRONG, f"raises {error!r}")
    return _compare(trial, (actual, ours), (trial.function(*theirs), theirs), kind, tolerance)


def _judge_failure(trial, backend, error):
    try:
        _in_a_step(trial, _fresh(trial), backend)
    except _Refusal:
        pass
    except Exception as ours:
        if type(ours) is not type(error):
            return Verdict(WRONG, f"raises {ours!r}, and PyTorch {error!r}")
    else:
        if not _is_a_gap(error):
            return Verdict(WRONG, f"gives a result, and PyTorch raises {error!r}")
    return Verdict(RAISED)


def _is_a_gap(error):
    """The call has a plain meaning, and fails only for want of a kernel, or for its tensors' strides."""
    causes = (
        "not implemented for",
        "single memory location",
        "is being modified inplace",
        "view size is not",
    )
    return any(cause in str(error) for cause in causes)


def _fresh(trial):
    return [x.detach().clone().requires_grad_(x.requires_grad) for x in trial.tensors]


def _in_a_step(trial, tensors, backend):
    batched = None not in trial.axes.values()
    function, axes = trial.function, trial.axes

    def step(_, xs):
        given = list(tensors)
        for (position, axis), x in zip(axes.items(), xs, strict=True):
            given[position] = x.movedim(0, axis) if axis else x
        return None, function(*given)

    def refuse(reason):
        raise _Refusal(reason)

    xs = [(tensors[at].movedim(axis, 0) if axis else tensors[at])[None] for at, axis in axes.items()]
    with (
        anyorder.backend(backend),
        programs_run() as programs,
        mock.patch.object(running, "report_plain_loop", refuse),
    ):
        _, ys = anyorder.scan(step, None, xs, batched=batched)
    (program,) = programs
    return [y[0] for y in ys], ONE_ROW if program.is_one_row else PER_ROW


def _compare(trial, ours, theirs, kind, tolerance):
    """Where PyTorch's value or derivative is not finite, it has no further derivative to be held to."""
    (actual, our_inputs), (expected, their_inputs) = ours, theirs
    floats = [x.dtype for x in (*expected, *their_inputs) if x.is_floating_point() or x.is_complex()]
    tolerance = max([tolerance, *[_TOLERANCE.get(dtype, 2e-2) for dtype in floats]])
    generator = torch.Generator().manual_seed(0)
    for order in range(trial.order + 1):
        if order:
            mixes = [_mix_for(x, generator) for x in expected]
            if any(x.requires_grad and not y.requires_grad for x, y in zip(actual, expected, strict=True)):
                actual = [x if y.requires_grad else x.detach() for x, y in zip(actual, expected, strict=True)]
            try:
                gradients = _gradients(expected, mixes, their_inputs)
            except RuntimeError:  # PyTorch has no such derivative.
                gradients = None
            if gradients is None:
                return Verdict(kind, order=order - 1)
            gradients = _where_defined(gradients, expected)
            expected, actual = gradients, _gradients(actual, mixes, our_inputs) or [0 * x for x in gradients]
        if [(x.shape, x.dtype) for x in actual] != [(x.shape, x.dtype) for x in expected]:
            return Verdict(WRONG, f"gives {[(x.shape, x.dtype) for x in actual]}")
        for got, wanted in zip(actual, expected, strict=True):
            differs = _differences(got.detach(), wanted.detach(), tolerance, order)
            if differs.any():
                at = [x.detach()[differs][:3].tolist() for x in their_inputs if x.shape == differs.shape]
                values = f"{got[differs][:3].tolist()} for {wanted[differs][:3].tolist()}"
                return Verdict(WRONG, f"order {order}: {values} at {at}")
    return Verdict(kind, order=trial.order)


def _mix_for(x, generator):
    return torch.randn(x.shape, generator=generator, dtype=x.dtype if x.requires_grad else None)


def _gradients(outputs, mixes, inputs):
    pairs = [(x, mix) for x, mix in zip(outputs, mixes, strict=True) if x.requires_grad]
    inputs = [x for x in inputs if x.requires_grad]
    if not pairs or not inputs:
        return None
    roots, seeds = zip(*pairs, strict=True)
    return list(torch.autograd.grad(roots, inputs, seeds, create_graph=True, materialize_grads=True))


def _where_defined(gradients, outputs):
    """NaN marks what is not compared: the same element, if the shapes agree, and otherwise all."""
    for output in outputs:
        is_lost = ~output.isfinite()
        if is_lost.any():
            marks = [is_lost if x.shape == is_lost.shape else is_lost.any() for x in gradients]
            gradients = [
                x + torch.where(m, torch.nan, 0).to(x.dtype) for x, m in zip(gradients, marks, strict=True)
            ]
    return gradients


def _differences(got, wanted, tolerance, order):
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return got != wanted
    sizes = wanted[wanted.isfinite()].abs()
    scale = max(1, sizes.median().item()) if sizes.numel() else 1
    differs = ~torch.isclose(got, wanted, tolerance, tolerance * scale, equal_nan=True)
    return differs & wanted.isfinite() if order else differs
