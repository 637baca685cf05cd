"""Regenerates the coefficients of the CPU backend's elementary functions.

    python tools/fit_coefficients.py > src/anyorder/_backends/cpu/elementary/coefficients.py

Each polynomial is a weighted minimax fit by the Remez exchange, of the lowest degree that keeps its share of
the function's relative error under a quarter of a rounding.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from mpmath import mp, mpf

mp.dps = 60
PRECISION = {32: 24, 64: 53}
GRID_POINTS = 400
SLACK = 1.001  # An argument may be reduced to the second nearest multiple, where two are all but tied.


class Fit(NamedTuple):
    """`weight` turns an error in the polynomial into a relative error in the function that uses it."""

    comment: str
    function: Callable[[mpf], mpf]
    weight: Callable[[mpf], mpf]
    low: mpf
    high: mpf


def scaled_erfc(x: mpf) -> mpf:
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)


def fits(bits: int) -> dict[str, Fit]:
    half_ln2, quarter_pi = SLACK * mp.ln2 / 2, SLACK * mp.pi / 4
    return {
        "EXP": Fit(
            "exp(r) = 1 + r + r² P(r), for |r| ≤ ln(2) / 2",
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: abs(r**2 / mp.expm1(r)),
            -half_ln2,
            half_ln2,
        ),
        "COTH": Fit(
            "h coth(h) = 1 + h² P(h²), for |h| ≤ ln(2) / 4",
            lambda z: (mp.sqrt(z) * mp.coth(mp.sqrt(z)) - 1) / z,
            lambda z: z,
            mpf(0),
            (half_ln2 / 2) ** 2,
        ),
        "ATANH": Fit(
            "2 atanh(s) = 2 s + s³ P(s²), for |s| ≤ 3 − 2√2",
            lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z,
            lambda z: z / 2,
            mpf(0),
            (SLACK * (3 - 2 * mp.sqrt(2))) ** 2,
        ),
        "SIN": Fit(
            "sin(r) = r + r³ P(r²), for |r| ≤ π / 4",
            lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z,
            lambda z: z / mp.sinc(mp.sqrt(z)),
            mpf(0),
            quarter_pi**2,
        ),
        "COS": Fit(
            "cos(r) = 1 + r² P(r²), for |r| ≤ π / 4",
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
            lambda z: z / mp.cos(mp.sqrt(z)),
            mpf(0),
            quarter_pi**2,
        ),
        "ERF": Fit(
            "erf(x) = x + x P(x²), for |x| ≤ 1",
            lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
            lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
            mpf(0),
            mpf(1),
        ),
        "LOG_ERFC": Fit(
            "log(erfc(1 + t)) = P(t), from t = 0 until erf rounds to 1",
            lambda t: mp.log(mp.erfc(1 + t)),
            lambda t: mp.erfc(1 + t) / mp.erf(1 + t),
            mpf(0),
            mpf({32: 3, 64: 5}[bits]),
        ),
        "ERFC": Fit(
            "(1 + 2x) exp(x²) erfc(x) = 1 + P((x − 3) / (x + 3)), from x = 0 until erfc rounds to 0",
            lambda q: scaled_erfc(3 * (1 + q) / (1 - q)) - 1,
            lambda q: 1 / scaled_erfc(3 * (1 + q) / (1 - q)),
            mpf(-1),
            1 - 6 / mpf({32: 13.1, 64: 30.3}[bits]),
        ),
        "ATAN": Fit(
            "atan(x) = x + x³ P(x²), for |x| ≤ 1",
            lambda z: (mp.atan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
            lambda z: z * mp.sqrt(z) / mp.atan(mp.sqrt(z)),
            mpf(0),
            mpf(1),
        ),
    }


def fits_for_powers() -> dict[str, tuple[Fit, int]]:
    """Each with the bits to which it must be right. A power magnifies the error of its logarithm."""
    log2 = Fit(
        "2 atanh(s) / ln(2) = 2 s / ln(2) + s³ P(s²), for |s| ≤ 3 − 2√2",
        lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z / mp.ln2,
        lambda z: z * mp.ln2 / 2,
        mpf(0),
        (SLACK * (3 - 2 * mp.sqrt(2))) ** 2,
    )
    exp2 = Fit(
        "2^r = 1 + r ln(2) + r² P(r), for |r| ≤ 1 / 2",
        lambda r: (2**r - 1 - r * mp.ln2) / r**2,
        lambda r: r**2 / 2**r,
        -SLACK * mpf(0.5),
        SLACK * mpf(0.5),
    )
    return {"LOG2": (log2, 32), "EXP2": (exp2, 27)}


def minimax(fit: Fit, terms: int) -> tuple[list[mpf], mpf]:
    """The coefficients, lowest power first, and the largest weighted error."""
    angles = [mp.pi * (i + 0.5) / GRID_POINTS for i in range(GRID_POINTS)]
    grid = [fit.low + (fit.high - fit.low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    values, weights = [fit.function(x) for x in grid], [fit.weight(x) for x in grid]
    reference = [GRID_POINTS * (2 * i + 1) // (2 * terms + 3) for i in range(terms + 1)]
    while True:
        rows = [
            [*(grid[i] ** k for k in range(terms)), (-1) ** j / weights[i]] for j, i in enumerate(reference)
        ]
        *coefficients, level = mp.lu_solve(rows, [values[i] for i in reference])
        errors = [
            weight * (value - mp.polyval(coefficients[::-1], x))
            for x, value, weight in zip(grid, values, weights, strict=True)
        ]
        worst = max(map(abs, errors))
        if worst < 1.001 * abs(level):
            return coefficients, worst
        runs = itertools.groupby(range(GRID_POINTS), key=lambda i: errors[i] > 0)
        reference = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
        while len(reference) > terms + 1:
            reference.pop(0 if abs(errors[reference[0]]) < abs(errors[reference[-1]]) else -1)


def shortest(fit: Fit, right_bits: int) -> list[mpf]:
    candidates = (minimax(fit, terms) for terms in itertools.count(2))
    return next(coefficients for coefficients, error in candidates if error < 2.0**-right_bits)


def pieces(number: mpf, *widths: int) -> list[mpf]:
    """Numbers that add up to this one: one for each count of significant bits, and then the rest."""
    if not widths:
        return [number]
    with mp.workprec(widths[0]):
        head = +number
    return [head, *pieces(number - head, *widths[1:])]


def print_table(name: str, comment: str, rows: dict[int, list[mpf]]) -> None:
    print(f"\n# {comment}\n{name} = {{")
    for bits, numbers in rows.items():
        texts = [str(np.dtype(f"float{bits}").type(number)) for number in numbers]
        print(f"    {bits}: (", *(f"        {text}," for text in texts), "    ),", sep="\n")
    print("}")


def main() -> None:
    print('"""Written by tools/fit_coefficients.py. Keyed by the bits of a float; lowest power first."""')
    for name, fit in fits(32).items():
        rows = {bits: shortest(fits(bits)[name], precision + 2) for bits, precision in PRECISION.items()}
        print_table(name, fit.comment, rows)
    for name, (fit, right_bits) in fits_for_powers().items():
        print_table(name, fit.comment, {32: shortest(fit, right_bits)})
    print_table("LOG2_E_PIECES", "They add up to 1 / ln(2).", {32: pieces(1 / mp.ln2, 24)})
    print_table(
        "LN2_PIECES",
        "They add up to ln(2). The first times any exponent is exact.",
        {32: pieces(+mp.ln2, 16), 64: pieces(+mp.ln2, 42)},
    )
    print_table(
        "HALF_PI_PIECES",
        "They add up to π / 2. Of the doubles, all but the last, times a whole number under 2²⁶, are exact.",
        {32: pieces(mp.pi / 2, 24, 24), 64: pieces(mp.pi / 2, 27, 27, 27)},
    )


if __name__ == "__main__":
    main()
