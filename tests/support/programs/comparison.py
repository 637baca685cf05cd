"""Holds `anyorder.scan` to the plain loop on one program."""

import functools
import warnings
from unittest import mock

import torch
from support.programs.observing import observe
from support.programs.oracle import plain_loop

import anyorder
from anyorder._backends.warning import forget_warnings
from anyorder._bridge import execute, warm
from anyorder._bridge.choice import choose
from anyorder._tracing.cache import checking_hits

FUSED, FELL_BACK, RAISED = "fused", "fell back", "raised"
# Only the oracle is told the batch axis of a square y that no row enters. The scan must say that it guesses.
AMBIGUOUS = "warned of an ambiguous axis"
ILL_CONDITIONED = "ill-conditioned"


class Disagreement(AssertionError):
    pass


def compare(program, backend="eager"):
    """Returns how the scan ran. `anyorder.backend` makes a fallback an error, so the choice is patched."""

    def calling(scan):
        def run(names):
            results, carry = [], names["init"]
            for call in range(program.calls):
                for change in names["changes"] if call >= program.first_change else ():
                    change(call)
                carry, ys = scan(names["step"], carry, names["xs"], **names["options"])
                results.append(ys)
            return carry, results

        return run

    code = compile(program.source, f"<program {program.seed}>", "exec")
    loop = functools.partial(plain_loop, carry_axes=program.carry_axes, output_axes=program.output_axes)
    chooser = mock.patch.object(execute, "choose", lambda scan, device, _: choose(scan, device, backend))
    forget_warnings()
    unprepared = mock.patch.object(warm, "known", {})
    with warnings.catch_warnings(record=True) as caught, chooser, unprepared, checking_hits():
        warnings.simplefilter("always")
        actual = observe(code, program.mode, calling(anyorder.scan))
        expected = observe(code, program.mode, calling(loop), actual.get("without a graph", ()))
    said = [str(warning.message) for warning in caught if warning.category is anyorder.FallbackWarning]
    fell_back = bool(said)
    if program.calls > 1:  # A call that no gradient reaches gives zeros.
        expected.pop("unreached", None)
    tolerance = 1e-3 if "float32" in program.source or ".float()" in program.source else 1e-8
    try:
        check(actual, expected, tolerance)
    except Disagreement as error:
        if str(error).startswith("results[2]") and any("first of the batch" in text for text in said):
            return AMBIGUOUS
        nudged = observe(code, program.mode, calling(loop), actual.get("without a graph", ()), noise=1e-15)
        if _strays_there(nudged, expected, tolerance, error):
            return ILL_CONDITIONED
        raise Disagreement(f"{error}\nin {program._replace(source='...')}:\n{program.source}") from None
    return RAISED if "error" in expected else FELL_BACK if fell_back else FUSED


def _strays_there(nudged, expected, tolerance, error):
    """Whether the plain loop differs from itself in that place, once its inputs move by a few roundings."""
    try:
        check(nudged, expected, tolerance)
    except Disagreement as by_rounding:
        return str(by_rounding).partition(":")[0] == str(error).partition(":")[0]
    return False


def check(actual, expected, tolerance):
    """Where the loop has no derivative, since autograd raises or gives no finite number, any will do."""
    _same(actual.get("error"), expected.get("error"), "error", tolerance)
    for key, wanted in expected.items():
        if isinstance(wanted, RuntimeError):
            break
        is_derivative = key.startswith(("order", "tangents"))
        # The scan may also leave out a gradient of zeros, such as that of a value which is overwritten.
        got = actual[key] & wanted if key == "unreached" else actual[key]
        _same(got, wanted, key, tolerance, is_derivative)
        if is_derivative and not all(_is_finite(x).all() for x in wanted):
            break


def _same(got, wanted, path, tolerance, only_finite=False):
    if isinstance(wanted, dict) and isinstance(got, dict) and got.keys() == wanted.keys():
        for key in wanted:
            _same(got[key], wanted[key], f"{path}[{key!r}]", tolerance, only_finite)
    elif isinstance(wanted, list) and isinstance(got, list) and len(got) == len(wanted):
        for position, pair in enumerate(zip(got, wanted, strict=True)):
            _same(*pair, f"{path}[{position}]", tolerance, only_finite)
    elif type(got) is not type(wanted) or not (
        _close(got, wanted, tolerance, only_finite) if isinstance(got, torch.Tensor) else got == wanted
    ):
        raise Disagreement(f"{path}: the scan gives {got!r}, and the plain loop {wanted!r}")


def _close(got, wanted, tolerance, only_finite):
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    if torch.equal(got, wanted) or not wanted.is_floating_point():
        return torch.equal(got, wanted)
    is_finite = _is_finite(wanted) if only_finite else wanted.isfinite()
    scale = 1 + wanted.where(is_finite, 0).abs().max().item()
    is_close = torch.isclose(got, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)
    return bool((is_close | ~is_finite if only_finite else is_close).all())


def _is_finite(derivative):
    """Its parts may be summed in float32, in another order than the loop's."""
    return derivative.float().isfinite()
