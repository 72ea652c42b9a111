"""What MLIR's `arith` and `math` have, and no tensor function does. The linalg importer uses these."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rockwise import lang as rl
from rockwise.base.dtypes import DType
from rockwise.graph.op import Kind, Op
from rockwise.graph.primitives import Reduction
from rockwise.lang import Tile
from rockwise.ops.pointwise_op import Pointwise
from rockwise.ops.reducers import Line, Partial, Reducer


def _unsigned(x: Tile) -> Tile:
    return rl.bitcast(x, f"u{x.dtype.bits}")


def _with_no_sign(function: Callable[..., Tile]) -> Callable[..., Tile]:
    return lambda *tiles: rl.bitcast(function(*map(_unsigned, tiles)), tiles[0].dtype)


def _truncated_quotient(a: Tile, b: Tile) -> Tile:
    quotient = _with_no_sign(operator.floordiv)(abs(a), abs(b))
    return rl.where((a ^ b) < 0, -quotient, quotient)


def _round_half_away(x: Tile) -> Tile:
    whole = rl.trunc(x)
    return rl.where(abs(x - whole) >= 0.5, whole + rl.copysign(rl.full(x, 1), x), whole)


def _count_ones(x: Tile) -> Tile:
    """It adds neighbouring fields, which double in width at each step."""
    bits = x.dtype.bits
    for width in (2**step for step in range(bits.bit_length() - 1)):
        mask = (2**bits - 1) // (2**width + 1)
        x = (x & mask) + (x >> width & mask)
    return x


def _count_leading_zeros(x: Tile) -> Tile:
    for step in range(x.dtype.bits.bit_length() - 1):
        x = x | x >> 2**step
    return _count_ones(~x)


_SAME_NAMES = "acos acosh asin asinh atan atan2 atanh cbrt cosh erfc log10 sinh tan"
_EMITTERS: dict[str, tuple[Callable[..., Tile], int]] = {
    **{f"math.{name}": (getattr(rl, name), 25) for name in _SAME_NAMES.split()},
    "math.copysign": (rl.copysign, 1),
    "math.fma": (rl.fma, 1),
    "math.powf": (rl.pow, 40),
    "math.ipowi": (rl.pow, 40),
    "math.round": (_round_half_away, 5),
    "math.ctpop": (_count_ones, 20),
    "math.ctlz": (_count_leading_zeros, 30),
    "math.cttz": (lambda x: _count_ones(~x & x - 1), 22),
    "arith.maxnumf": (rl.fmax, 1),
    "arith.minnumf": (rl.fmin, 1),
    "arith.remf": (rl.fmod, 20),
    "arith.divsi": (_truncated_quotient, 20),
    "arith.remsi": (lambda a, b: a - _truncated_quotient(a, b) * b, 20),
    "arith.divui": (_with_no_sign(operator.floordiv), 20),
    "arith.remui": (_with_no_sign(operator.mod), 20),
    "arith.shrui": (_with_no_sign(operator.rshift), 2),
    "arith.maxui": (_with_no_sign(rl.maximum), 1),
    "arith.minui": (_with_no_sign(rl.minimum), 1),
}
MLIR_OPS = {
    name: Pointwise(name.partition(".")[2], emit, instructions=instructions)
    for name, (emit, instructions) in _EMITTERS.items()
}


class _UnsignedCast(Op):
    """Between a float of 32 bits or more and an integer, whose top bit then counts as any other."""

    kind = Kind.POINTWISE

    def emit(self, tiles: Sequence[Any], dtype: DType, attrs: Any) -> Tile:
        if dtype.is_float:
            return _unsigned(tiles[0]).astype(dtype)
        return rl.bitcast(tiles[0].astype(f"u{dtype.bits}"), dtype)


UNSIGNED_CAST = _UnsignedCast("unsigned_cast")


@dataclass(frozen=True)
class _Bitwise(Reducer):
    function: Callable[[Any, Any], Any]
    identity: int

    def identities(self, dtypes: Sequence[DType]) -> list[tuple[float, DType]]:
        return [(self.identity, dtypes[0])]

    def reduce(self, inputs: Sequence[Tile], line: Line) -> Partial:
        return rl.reduce([line.masked(inputs[0], self.identity)], -1, self.combine, [self.identity])

    def combine(self, left: Partial, right: Partial) -> Partial:
        return (self.function(left[0], right[0]),)


BITWISE_REDUCTIONS = {
    name: Reduction(f"{name}_of_all", _Bitwise(function, identity))
    for name, function, identity in (("and", operator.and_, -1), ("or", operator.or_, 0), ("xor", operator.xor, 0))
}
