"""Pointwise ops that only the back end of `torch.compile` uses. PyTorch derives their gradients."""

from __future__ import annotations

import math

from rockwise import lang as rl
from rockwise.lang import Tile
from rockwise.ops.base import as_float
from rockwise.ops.pointwise_op import Pointwise


def _hypot(a: Tile, b: Tile) -> Tile:
    """The squares themselves could overflow or vanish. An infinity wins over a NaN, as in C."""
    larger, smaller = rl.maximum(rl.abs(a), rl.abs(b)), rl.minimum(rl.abs(a), rl.abs(b))
    ratio = smaller / larger
    length = rl.where(smaller == 0, larger, larger * rl.sqrt(rl.fma(ratio, ratio, 1)))
    return rl.where(rl.isinf(a) | rl.isinf(b), math.inf, length)


_INSTRUCTIONS = {"copysign": 1, "fmax": 1, "fmin": 1, "log10": 14, "atan2": 30, "tan": 30}
_INSTRUCTIONS |= dict.fromkeys(["acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "erfc", "sinh"], 24)
SPECIAL = {x: Pointwise(x, getattr(rl, x), dtype=as_float, instructions=count) for x, count in _INSTRUCTIONS.items()}
SPECIAL["hypot"] = Pointwise("hypot", _hypot, dtype=as_float, instructions=18)
FMA = Pointwise("fma", rl.fma)
