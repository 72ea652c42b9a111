"""The ops of `arith` and `math`, on scalars, on tensors, and in the bodies of `linalg` ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir
from mlir.dialects import arith

from rockwise.base import dtypes
from rockwise.base.errors import UnsupportedError
from rockwise.graph.primitives import CAST
from rockwise.graph.tensor import Tensor
from rockwise.ir.attributes import get_attribute
from rockwise.linalg.casts import CASTS, converted, sign_extended, truncated, with_unsigned_order, zero_extended
from rockwise.linalg.types import dtype_of
from rockwise.ops import pointwise
from rockwise.ops.mlir_arithmetic import MLIR_OPS

COMPARISONS: dict[str, Callable[[Any, Any], Tensor]] = {
    "eq": pointwise.equal,
    "ne": pointwise.not_equal,
    "lt": pointwise.less,
    "le": pointwise.less_equal,
    "gt": pointwise.greater,
    "ge": pointwise.greater_equal,
}
_OPPOSITES = {"eq": "ne", "lt": "ge", "le": "gt"}
OPPOSITES = _OPPOSITES | {other: name for name, other in _OPPOSITES.items()}


def _signed_ceiling(a: Tensor, b: Tensor) -> Tensor:
    rest = MLIR_OPS["arith.remsi"](a, b)
    return MLIR_OPS["arith.divsi"](a, b) + ((rest != 0) & ((rest ^ b) >= 0))


def _unsigned_ceiling(a: Tensor, b: Tensor) -> Tensor:
    return MLIR_OPS["arith.divui"](a, b) + (MLIR_OPS["arith.remui"](a, b) != 0)


def _integer_power(x: Tensor, exponent: Tensor) -> Tensor:
    """An f32 may not hold the exponent, and would then lose the sign of the result."""
    exponent = sign_extended(exponent, dtypes.i64)
    magnitude = MLIR_OPS["math.powf"](pointwise.abs(x), converted(exponent, x.dtype))
    return pointwise.where((exponent & 1) != 0, MLIR_OPS["math.copysign"](magnitude, x), magnitude)


_SAME_NAMES = "ceil cos erf exp exp2 expm1 floor isinf isnan log log1p log2 rsqrt sin sqrt tanh trunc"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **MLIR_OPS,
    **{f"math.{name}": getattr(pointwise, name) for name in _SAME_NAMES.split()},
    **dict.fromkeys(("arith.addf", "arith.addi"), pointwise.add),
    **dict.fromkeys(("arith.subf", "arith.subi"), pointwise.subtract),
    **dict.fromkeys(("arith.mulf", "arith.muli"), pointwise.multiply),
    **dict.fromkeys(("arith.maximumf", "arith.maxsi"), pointwise.maximum),
    **dict.fromkeys(("arith.minimumf", "arith.minsi"), pointwise.minimum),
    **dict.fromkeys(("math.absf", "math.absi"), pointwise.abs),
    "arith.divf": pointwise.divide,
    "arith.negf": pointwise.negative,
    "arith.floordivsi": pointwise.floor_divide,
    "arith.ceildivsi": _signed_ceiling,
    "arith.ceildivui": _unsigned_ceiling,
    "arith.andi": pointwise.bitwise_and,
    "arith.ori": pointwise.bitwise_or,
    "arith.xori": pointwise.bitwise_xor,
    "arith.shli": pointwise.bitwise_left_shift,
    "arith.shrsi": pointwise.bitwise_right_shift,
    "arith.select": pointwise.where,
    "math.roundeven": pointwise.round,
    "math.fpowi": _integer_power,
    "math.clampf": lambda x, low, high: pointwise.maximum(pointwise.minimum(x, high), low),
    "math.isfinite": lambda x: pointwise.abs(x) < math.inf,
    "math.sincos": lambda x: (pointwise.sin(x), pointwise.cos(x)),
}
_TAKING_BOOLS = ("arith.andi", "arith.ori", "arith.xori", "arith.select")
# Rounding keeps the order, so for these one rounding of the result stands for those of the operands.
_CHOOSING = ("arith.maximumf", "arith.minimumf", "arith.maxnumf", "arith.minnumf")
ARITHMETIC = frozenset([*_FUNCTIONS, *CASTS, "arith.cmpi", "arith.cmpf"])


def evaluate(op: ir.Operation, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """The operands broadcast against each other."""
    if op.name in CASTS:
        if get_attribute(op, "roundingmode") not in (None, arith.RoundingMode.to_nearest_even):
            raise UnsupportedError("the only rounding mode is to_nearest_even")
        return [CASTS[op.name](operands[0], dtype_of(op.result.type))]
    if op.name in ("arith.cmpi", "arith.cmpf"):
        return [compare(predicate_of(op), *operands)]
    found = apply(op.name, *operands)
    return found if isinstance(found, tuple) else [found]


def apply(name: str, *operands: Tensor) -> Any:
    """A result in a narrow float is rounded, as MLIR's is."""
    if operands[0].dtype is dtypes.bool_ and name not in _TAKING_BOOLS:
        return _on_one_bit(name, operands)
    if name in _CHOOSING and operands[0].dtype.bits == 16:
        operands = tuple(map(_before_rounding, operands))
    found = _FUNCTIONS[name](*operands)
    return tuple(map(rounded, found)) if isinstance(found, tuple) else rounded(found)


def rounded(x: Tensor) -> Tensor:
    return pointwise.astype(x, x.dtype)


def _before_rounding(x: Tensor) -> Tensor:
    node = x.node
    return Tensor(node.inputs[0]) if node.op is CAST and node.inputs[0].dtype is node.dtype else x


def _on_one_bit(name: str, operands: Sequence[Tensor]) -> Tensor:
    if name in ("math.ctlz", "math.cttz"):
        return ~operands[0]
    extended = zero_extended if name.endswith(("ui", "ctpop")) else sign_extended
    return truncated(_FUNCTIONS[name](*[extended(x, dtypes.i8) for x in operands]), dtypes.bool_)


def predicate_of(op: ir.Operation) -> str:
    names = arith.CmpFPredicate if op.name == "arith.cmpf" else arith.CmpIPredicate
    return str(names(op.attributes["predicate"].value))


def compare(predicate: str, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.is_float:
        return _compare_floats(predicate, a, b)
    if predicate in COMPARISONS:
        return COMPARISONS[predicate](a, b)
    return COMPARISONS[predicate[1:]](*(ordered(x, is_signed=predicate[0] == "s") for x in (a, b)))


def ordered(x: Tensor, *, is_signed: bool) -> Tensor:
    """Signed integers that are in the order of these."""
    if x.dtype is dtypes.bool_:
        return (sign_extended if is_signed else zero_extended)(x, dtypes.i8)
    return x if is_signed else with_unsigned_order(x)


def _compare_floats(predicate: str, a: Tensor, b: Tensor) -> Tensor:
    compared = functools.partial(_compare_floats, a=a, b=b)
    match predicate:
        case "false":
            return (a < b) & (a > b)
        case "true":
            return ~compared("false")
        case "uno":
            return pointwise.isnan(a) | pointwise.isnan(b)
        case "ord":
            return ~compared("uno")
        case "one":
            return (a < b) | (a > b)
        case "une":
            return a != b
    return COMPARISONS[predicate[1:]](a, b) if predicate[0] == "o" else ~compared("o" + OPPOSITES[predicate[1:]])
