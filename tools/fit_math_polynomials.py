"""Writes python/rockwise/backend/math/coefficients.py: minimax polynomials, and the digits of pi and ln 2.

Run it with no arguments. `--check` writes nothing, and fails if the file differs from what it would write.
"""

from __future__ import annotations

import argparse
import decimal
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np

OUTPUT = Path(__file__).resolve().parents[1] / "python/rockwise/backend/math/coefficients.py"
DIGITS = 70
GRID_POINTS = 400
TABLE_BITS = 1216  # Of 2/pi: enough for the largest f64, and three words more.
FLOATS = {32: np.float32, 64: np.float64}


@functools.cache
def pi() -> Decimal:
    """By the arithmetic-geometric mean, which doubles the digits at each step."""
    with decimal.localcontext(prec=TABLE_BITS // 3):
        a, b, t = Decimal(1), Decimal("0.5").sqrt(), Decimal("0.25")
        for step in range(10):
            a, b, t = (a + b) / 2, (a * b).sqrt(), t - 2**step * ((a - b) / 2) ** 2
        return (a + b) ** 2 / (4 * t)


def series(z: Decimal, denominator: Callable[[int], int], terms: int = 40) -> Decimal:
    return sum((z**k / denominator(k) for k in range(terms)), Decimal(0))


def erf_over_x(square: Decimal) -> Decimal:
    return 2 / pi().sqrt() * series(-square, lambda k: math.factorial(k) * (2 * k + 1), 90)


def erfc(x: Decimal) -> Decimal:
    if x < 3:
        return 1 - x * erf_over_x(x * x)
    fraction = x
    for k in range(200, 0, -1):
        fraction = x + Decimal(k) / 2 / fraction
    return (-x * x).exp() / pi().sqrt() / fraction


def normal_tail(x: Decimal) -> Decimal:
    return erfc(x / Decimal(2).sqrt()) / 2


def flattened_erfc(q: Decimal) -> Decimal:
    x = 3 * (1 + q) / (1 - q)
    return (1 + 2 * x) * (x * x).exp() * erfc(x) - 1


def tanh_tail(square: Decimal) -> Decimal:
    x = square.sqrt()
    return ((1 - 2 / ((2 * x).exp() + 1)) / x - 1) / square


def atan_tail(square: Decimal) -> Decimal:
    secant = 1 + (1 + square).sqrt()  # x / secant is the tangent of half the angle, whose series is shorter.
    return (2 / secant * series(-square / secant**2, lambda k: 2 * k + 1, 60) - 1) / square


@dataclass(frozen=True)
class Fit:
    name: str
    meaning: str
    function: Callable[[Decimal], Decimal]
    weight: Callable[[Decimal], Decimal]  # How much an error in the polynomial matters to the function that uses it.
    ranges: dict[int, tuple[float, float, int]]  # For each float width: the interval's ends, and the degree.


FITS = [
    Fit(
        "EXPM1",
        "(exp(r) - 1 - r) / r^2",
        lambda r: (r.exp() - 1 - r) / r**2,
        abs,
        {32: (-0.35, 0.35, 5), 64: (-0.35, 0.35, 10)},
    ),
    Fit("LOG1P", "(log(1 + f) - f) / f^2", lambda f: ((1 + f).ln() - f) / f**2, abs, {32: (-0.293, 0.4143, 8)}),
    Fit(
        "ATANH",
        "(2 atanh(s) - 2 s - 2/3 s^3) / s^5, in s^2",
        lambda z: 2 * series(z, lambda k: 2 * k + 5),
        lambda z: z * z,
        {32: (0, 0.0295, 2), 64: (0, 0.0295, 7)},
    ),
    Fit(
        "SIN",
        "(sin(r) - r) / r^3, in r^2",
        lambda z: -series(-z, lambda k: math.factorial(2 * k + 3)),
        abs,
        {32: (0, 0.64, 2), 64: (0, 0.62, 5)},
    ),
    Fit(
        "COS",
        "(cos(r) - 1) / r^2, in r^2",
        lambda z: -series(-z, lambda k: math.factorial(2 * k + 2)),
        abs,
        {32: (0, 0.64, 3), 64: (0, 0.62, 6)},
    ),
    Fit("ATAN", "(atan(x) - x) / x^3, in x^2", atan_tail, abs, {32: (0, 1, 7), 64: (0, 1, 19)}),
    Fit("TANH", "(tanh(x) - x) / x^3, in x^2", tanh_tail, abs, {32: (0, 0.5625**2, 3)}),
    Fit(
        "ERF",
        "erf(x) / x - 1, in x^2",
        lambda z: erf_over_x(z) - 1,
        lambda z: Decimal(1),
        {32: (0, 0.625**2, 4), 64: (0, 0.625**2, 9)},
    ),
    Fit("LOG2_ERFC", "log2(erfc(x))", lambda x: erfc(x).ln() / Decimal(2).ln(), erfc, {32: (0.625, 4, 7)}),
    Fit(
        "ERFC",
        "(1 + 2 x) exp(x^2) erfc(x) - 1, in (x - 3) / (x + 3)",
        flattened_erfc,
        lambda q: Decimal(1),
        {32: (-1, 0.56, 10), 64: (-1, 0.804, 23)},
    ),
    Fit(
        "LOG2_NORMAL_TAIL",
        "log2(erfc(x / sqrt(2)) / 2)",
        lambda x: normal_tail(x).ln() / Decimal(2).ln(),
        normal_tail,
        {32: (0, 5.5, 8)},
    ),
]


def solve(rows: list[list[Decimal]]) -> list[Decimal]:
    """Gauss-Jordan elimination, as NumPy has none at this precision. The last column is the right-hand side."""
    for column in range(len(rows)):
        rows[column:] = sorted(rows[column:], key=lambda row: -abs(row[column]))
        pivot = [entry / rows[column][column] for entry in rows[column]]
        rows = [[entry - row[column] * other for entry, other in zip(row, pivot, strict=True)] for row in rows]
        rows[column] = pivot
    return [row[-1] for row in rows]


def minimax(fit: Fit, low: float, high: float, degree: int) -> tuple[list[Decimal], Decimal]:
    """The Remez exchange on a grid. Gives the coefficients, lowest first, and the largest weighted error."""
    angles = (math.pi * (k + 0.5) / GRID_POINTS for k in range(GRID_POINTS))
    grid = [Decimal(f"{(low + high) / 2 - (high - low) / 2 * math.cos(angle):.9f}") for angle in angles]
    values, weights = list(map(fit.function, grid)), list(map(fit.weight, grid))
    nodes = [(2 * k + 1) * GRID_POINTS // (2 * degree + 4) for k in range(degree + 2)]
    for _ in range(12):
        rows = [
            [*(grid[i] ** power for power in range(degree + 1)), (-1) ** k / weights[i], values[i]]
            for k, i in enumerate(nodes)
        ]
        coefficients = solve(rows)[:-1]
        errors = [w * (horner(coefficients, x) - y) for x, y, w in zip(grid, values, weights, strict=True)]
        nodes = alternating_peaks(errors, degree + 2)
    return coefficients, max(map(abs, errors))


def horner(coefficients: Sequence[Decimal], x: Decimal) -> Decimal:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def alternating_peaks(errors: Sequence[Decimal], count: int) -> list[int]:
    runs = itertools.groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def rounded(value: Decimal, bits: int) -> float:
    return float(FLOATS[bits](float(value)))


def parts(value: Decimal, bits: int, count: int) -> list[float]:
    first = rounded(value, bits)
    return [first, *parts(value - Decimal(first), bits, count - 1)] if count > 1 else [first]


def lines() -> Iterator[str]:
    yield '"""Written by tools/fit_math_polynomials.py. Each table is keyed by the width of the float."""\n'
    yield "# Constants, as sums of floats."
    constants = {"LN2": (Decimal(2).ln(), 2), "TWO_THIRDS": (Decimal(2) / 3, 2), "HALF_PI": (pi() / 2, 3)}
    for name, (value, count) in constants.items():
        yield f"{name} = {{"
        yield from (f"    {bits}: {tuple(parts(value, bits, count))}," for bits in FLOATS)
        yield "}"
    with decimal.localcontext(prec=TABLE_BITS // 3):
        digits = f"{int(2 / pi() * 2**TABLE_BITS):x}"
    yield "\n# The fraction 2/pi, in hexadecimal.\nTWO_OVER_PI = ("
    yield from (f'    "{digits[start : start + 76]}"' for start in range(0, len(digits), 76))
    yield ")"
    for fit in FITS:
        yield f"\n# {fit.meaning}, lowest power first.\n{fit.name} = {{"
        for bits, (low, high, degree) in fit.ranges.items():
            coefficients, error = minimax(fit, low, high, degree)
            yield f"    {bits}: (  # From {low} to {high}, with a weighted error of {error:.1e} before rounding."
            yield from (f"        {rounded(coefficient, bits)!r}," for coefficient in coefficients)
            yield "    ),"
        yield "}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    is_check = parser.parse_args().check
    with decimal.localcontext(prec=DIGITS):
        text = "\n".join(lines()) + "\n"
    if not is_check:
        OUTPUT.write_text(text)
    elif OUTPUT.read_text() != text:
        sys.exit(f"{OUTPUT} is out of date")


if __name__ == "__main__":
    main()
