"""The logarithm of the gamma function and its first two derivatives, on tiles of f32 or f64.

A small argument is moved next to 2, where a Taylor series converges fast. A large one takes Stirling's series, and a
negative one is reflected.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rockwise import lang as rl
from rockwise.lang import Tile

_TINY, _LARGE = 1e-20, 8
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)  # The even ones.
_TAYLOR_TERMS, _STIRLING_TERMS = {32: 13, 64: 28}, {32: 3, 64: 9}


def lgamma(x: Tile) -> Tile:
    size = rl.abs(x)
    nearest, rest = _split(size)
    factors = (rl.where(nearest > k, rest + k, 1) for k in range(2, _LARGE))
    below_2 = rl.log1p(rest) + rl.where(nearest == 0, log := rl.log(size), 0)
    small = rest * _polynomial(rest, [c / k for k, c in enumerate(_taylor(x.dtype.bits), 1)])
    small += rl.where(nearest < 2, -below_2, rl.log(math.prod(factors)))
    series = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI[: _STIRLING_TERMS[x.dtype.bits]], 1)]
    large = (size - 0.5) * (log - 1) + (math.log(2 * math.pi) - 1) / 2 + _polynomial(1 / (size * size), series) / size
    of_size = rl.where(size < _LARGE, small, large)
    reflected = -rl.log(rl.abs(rl.sin(math.pi * rest)) / math.pi) - log - of_size
    return rl.where(rl.isinf(x) | ((x <= 0) & (rest == 0)), math.inf, rl.where(x < 0, reflected, of_size))


def digamma(x: Tile) -> Tile:
    size = rl.abs(x)
    nearest, rest = _split(size)
    small = _polynomial(rest, _taylor(x.dtype.bits))
    small += sum(rl.where(nearest > k, 1 / (rest + k), 0) for k in range(2, _LARGE))
    small -= rl.where(nearest < 2, 1 / (rest + 1), 0) + rl.where(nearest == 0, 1 / size, 0)
    series = [b / (2 * k) for k, b in enumerate(_BERNOULLI[: _STIRLING_TERMS[x.dtype.bits]], 1)]
    large = rl.log(size) - 0.5 / size - (square := 1 / (size * size)) * _polynomial(square, series)
    of_size = rl.where(size < _LARGE, small, large)
    reflected = rl.where(rest == 0, math.nan, of_size + 1 / size + math.pi / rl.tan(math.pi * rest))
    return rl.where(size < _TINY, -1 / x, rl.where(x < 0, reflected, of_size))


def trigamma(x: Tile) -> Tile:
    """All the terms of its recurrence are positive, so a small argument just moves up to Stirling's series."""
    size = rl.abs(x)
    first, *others = (inverse * inverse for inverse in (1 / (size + k) for k in range(_LARGE)))
    inverse = 1 / (size + _LARGE)
    series = _polynomial(square := inverse * inverse, _BERNOULLI[: _STIRLING_TERMS[x.dtype.bits]])
    of_next = sum(others[::-1], inverse + square * (0.5 + inverse * series))  # The function of `size + 1`.
    pole = math.pi / rl.sin(math.pi * _split(size)[1])
    return rl.where(x < 0, pole * pole - of_next, first + of_next)


def _split(x: Tile) -> tuple[Tile, Tile]:
    nearest = rl.round(x)
    return nearest, x - nearest


def _polynomial(x: Tile, coefficients: Sequence[float]) -> Any:
    return functools.reduce(lambda total, each: rl.fma(total, x, each), coefficients[::-1])


@functools.cache
def _taylor(bits: int) -> list[float]:
    """The coefficients of `digamma(2 + x)`. All but the first are values of the zeta function, less 1."""

    def zeta_less_1(power: int, end: int = 1000) -> float:
        tail = end ** (1.0 - power) / (power - 1) + end**-power / 2 + power * end ** (-1.0 - power) / 12
        return math.fsum([*(k**-power for k in range(2, end)), tail])

    return [1 - np.euler_gamma, *((-1) ** k * zeta_less_1(k) for k in range(2, _TAYLOR_TERMS[bits] + 1))]
