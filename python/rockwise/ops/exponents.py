"""Floats as a significand and an exponent, in which form no product of them overflows or vanishes.

A tree multiplies factors that a loop never would. In `arange(100)` the later ones overflow, and then meet the zero.
The exponent is a float of the same dtype, so that it cannot wrap around.
"""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np

from rockwise import lang as rl
from rockwise.lang import Tile

Split: TypeAlias = tuple[Any, ...]  # The significand and the exponent: tiles, or scalars inside a reduction's region.
ONE = (1.0, 0.0)


def frexp(x: Tile) -> Split:
    """The size of the significand is from 0.5 up to 1. A zero, an infinity or a NaN stays, with the exponent 0."""
    limits = np.finfo(x.dtype.numpy)
    is_tiny, is_plain = abs(x) < float(limits.tiny), (x != 0) & (abs(x) < math.inf)
    bits = rl.bitcast(rl.where(is_tiny, x * 2.0**limits.nmant, x), f"i{x.dtype.bits}")
    exponent = (bits >> limits.nmant & (1 << limits.nexp) - 1) + limits.minexp
    significand = rl.bitcast(bits - (exponent << limits.nmant), x.dtype)
    exponent = rl.where(is_tiny, exponent - limits.nmant, exponent)
    return rl.where(is_plain, significand, x), rl.where(is_plain, exponent, 0).astype(x.dtype)


def multiplied(left: Split, right: Split) -> Split:
    significand, exponent = left[0] * right[0], left[1] + right[1]
    is_low = rl.abs(significand) < 0.5
    return rl.where(is_low, significand + significand, significand), rl.where(is_low, exponent - 1, exponent)


def joined(significand: Tile, exponent: Tile) -> Tile:
    """It scales in two steps, of which the first is exact unless the result is 0."""
    limits, integers = np.finfo(significand.dtype.numpy), f"i{significand.dtype.bits}"
    whole = rl.minimum(rl.maximum(exponent, 2 * limits.minexp), -2 * limits.minexp).astype(integers)
    for part in (whole >> 1, whole - (whole >> 1)):
        significand = significand * rl.bitcast(part + (1 - limits.minexp) << limits.nmant, significand.dtype)
    return significand
