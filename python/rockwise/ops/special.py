"""Pointwise ops that only the back end of `torch.compile` uses. PyTorch derives their gradients."""

from __future__ import annotations

import math

from rockwise import lang as rl
from rockwise.lang import Tile
from rockwise.ops.base import as_float
from rockwise.ops.gamma import digamma, lgamma, trigamma
from rockwise.ops.pointwise_op import Pointwise

_WINITZKI = 0.147
_ASYMPTOTIC_ERFC = {32: (8, 5), 64: (24, 8)}  # By the bits: where the series starts, and its terms.


def _hypot(a: Tile, b: Tile) -> Tile:
    """The squares themselves could overflow or vanish. An infinity wins over a NaN, as in C."""
    larger, smaller = rl.maximum(rl.abs(a), rl.abs(b)), rl.minimum(rl.abs(a), rl.abs(b))
    ratio = smaller / larger
    length = rl.where(smaller == 0, larger, larger * rl.sqrt(rl.fma(ratio, ratio, 1)))
    return rl.where(rl.isinf(a) | rl.isinf(b), math.inf, length)


def _erfinv(x: Tile) -> Tile:
    """Winitzki's estimate, which has three digits, and steps of Halley's method, each of which triples them."""
    size = rl.abs(x)
    log = rl.where(size < 0.5, rl.log1p(-size * size), rl.log((1 - size) * (1 + size)))
    middle, product = 2 / (math.pi * _WINITZKI) + log / 2, -log / _WINITZKI
    larger = rl.sqrt(middle * middle + product) + rl.abs(middle)
    y = rl.sqrt(rl.where(middle > 0, product / larger, larger))
    for _ in range(3 if x.dtype.bits == 64 else 1):
        step = rl.where(size < 0.5, rl.erf(y) - size, (1 - size) - rl.erfc(y)) * rl.exp(y * y) * (math.pi**0.5 / 2)
        y = y - step / (1 + y * step)
    return rl.copysign(rl.where(size == 1, math.inf, y), x)


def _erfcx(x: Tile) -> Tile:
    """`exp(x^2) erfc(x)`. An asymptotic series takes over before the second factor vanishes."""
    square, (limit, terms) = x * x, _ASYMPTOTIC_ERFC[x.dtype.bits]
    near = rl.exp(square) * rl.erfc(x)
    near = rl.where(near < math.inf, rl.fma(near, rl.fma(x, x, -square), near), near)  # For the square's rounding.
    step, series = -0.5 / square, rl.full(x, 1)
    for k in reversed(range(terms)):
        series = rl.fma(series, step * (2 * k + 1), 1)
    return rl.where(x < limit, near, series / math.sqrt(math.pi) / x)


def _log_ndtr(x: Tile) -> Tile:
    scaled = x * math.sqrt(0.5)
    return rl.where(x < -1, rl.log(_erfcx(-scaled) / 2) - x * (x / 2), rl.log1p(rl.erfc(scaled) / -2))


_INSTRUCTIONS = {"copysign": 1, "fmax": 1, "fmin": 1, "log10": 14, "atan2": 30, "tan": 30}
_INSTRUCTIONS |= dict.fromkeys(["acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "erfc", "sinh"], 24)
SPECIAL = {x: Pointwise(x, getattr(rl, x), dtype=as_float, instructions=count) for x, count in _INSTRUCTIONS.items()}
SPECIAL["hypot"] = Pointwise("hypot", _hypot, dtype=as_float, instructions=18)
_COSTLY = {"erfinv": _erfinv, "lgamma": lgamma, "digamma": digamma}
_COSTLY |= {"special_erfcx": _erfcx, "special_log_ndtr": _log_ndtr}
SPECIAL |= {name: Pointwise(name, function, dtype=as_float, instructions=150) for name, function in _COSTLY.items()}
TRIGAMMA = Pointwise("trigamma", trigamma, dtype=as_float, instructions=150)
FMA = Pointwise("fma", rl.fma)
