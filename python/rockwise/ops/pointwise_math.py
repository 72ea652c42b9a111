"""The pointwise ops that the kernel language lacks, on tiles of one dtype."""

from __future__ import annotations

import functools
import math
from typing import Any

from rockwise import lang as rl
from rockwise.backend.math.coefficients import LOG2_NORMAL_TAIL
from rockwise.base import dtypes
from rockwise.lang import Tile

GELU_SCALE = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_SCALE


def floor_divide(a: Tile, b: Tile) -> Tile:
    if not a.dtype.is_float:
        return a // b
    # `floor(a / b)` would round up whenever the quotient itself does.
    rest = rl.fmod(a, b)
    nearly_whole = (a - rest) / b - _has_wrong_sign(rest, b)
    quotient = rl.floor(nearly_whole) + (nearly_whole - rl.floor(nearly_whole) > 0.5)
    return rl.where(b == 0, a / b, rl.where(quotient == 0, rl.copysign(quotient, a / b), quotient))


def remainder(a: Tile, b: Tile) -> Tile:
    if not a.dtype.is_float:
        return a % b
    rest = rl.fmod(a, b)
    return rl.where(_has_wrong_sign(rest, b), rest + b, rl.where(rest == 0, rl.copysign(rest, b), rest))


def _has_wrong_sign(rest: Tile, divisor: Tile) -> Tile:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def gelu(x: Tile) -> Tile:
    """Near 0 the normal distribution is 1/2, so it needs only the tail of `erf`, and half the instructions."""
    if x.dtype is dtypes.f64:
        return 0.5 * x * (1 + rl.erf(x * math.sqrt(0.5)))
    distance, (highest, *lower) = rl.abs(x), LOG2_NORMAL_TAIL[32][::-1]
    # Past its range the polynomial keeps falling, so it needs no clamp.
    tail = rl.fast_exp2(functools.reduce(lambda total, term: rl.fma(distance, total, term), lower, highest))
    return x * rl.where(x < 0, tail, 1 - tail)


def gelu_by_tanh(x: Tile) -> Tile:
    """`1 + tanh(u)` is `2 * sigmoid(2u)`, which does not cancel."""
    return x * rl.sigmoid(x * rl.fma(x * x, GELU_CUBIC, GELU_SCALE))


def softmax_weight(x: Any) -> Any:
    """`exp(x)` for x <= 0, in two instructions. Its error grows with -x, but only as the weight ceases to count."""
    return rl.exp(x) if x.dtype is dtypes.f64 else rl.fast_exp2(x * math.log2(math.e))


def relu(x: Tile) -> Tile:
    return rl.maximum(x, 0)
