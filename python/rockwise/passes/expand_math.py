"""Math ops, as arithmetic and hardware instructions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from mlir import ir

from rockwise.backend.math import (
    error_function,
    exponentials,
    floats,
    hardware,
    hyperbolics,
    inverse_trigonometry,
    logarithms,
    powers,
    trigonometry,
)
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, build, select
from rockwise.ir.structure import before, fail, walk
from rockwise.ir.types import element_type, integer_type, vector_type
from rockwise.passes.base import KernelPass, replace

_ACCURATE: dict[str, Callable[..., Number]] = {
    "math.exp": exponentials.exp,
    "math.exp2": exponentials.exp2,
    "math.expm1": exponentials.expm1,
    "math.tanh": exponentials.tanh,
    "math.log": logarithms.log,
    "math.log2": logarithms.log2,
    "math.log10": logarithms.log10,
    "math.log1p": logarithms.log1p,
    "math.sin": trigonometry.sin,
    "math.cos": trigonometry.cos,
    "math.tan": trigonometry.tan,
    "math.asin": inverse_trigonometry.asin,
    "math.acos": inverse_trigonometry.acos,
    "math.atan": inverse_trigonometry.atan,
    "math.atan2": inverse_trigonometry.atan2,
    "math.sinh": hyperbolics.sinh,
    "math.cosh": hyperbolics.cosh,
    "math.asinh": hyperbolics.asinh,
    "math.acosh": hyperbolics.acosh,
    "math.atanh": hyperbolics.atanh,
    "math.erf": error_function.erf,
    "math.erfc": error_function.erfc,
    "math.sqrt": floats.sqrt,
    "math.rsqrt": powers.rsqrt,
    "math.cbrt": powers.cbrt,
    "math.powf": powers.power,
    "math.fpowi": powers.float_to_integer_power,
    "math.ipowi": powers.integer_power,
    "math.absf": floats.absolute,
    "math.absi": lambda x: x.maximum(-x),
    "math.copysign": floats.copysign,
    "math.floor": floats.floor,
    "math.ceil": floats.ceil,
    "math.trunc": floats.trunc,
    "math.round": floats.round_half_away,
    "math.roundeven": floats.round_to_even,
    "math.fma": floats.fma,
    "math.clampf": lambda x, low, high: x.minimum(high).maximum(low),
    "math.isnan": lambda x: x != x,
    "math.isinf": lambda x: floats.absolute(x) == math.inf,
    "math.isfinite": floats.is_finite,
    "math.ctpop": functools.partial(floats.intrinsic, "ctpop"),
    "math.cttz": lambda x: floats.intrinsic("ctpop", ~x & (x - 1)),
    "math.ctlz": lambda x: build("llvm.intr.ctlz", x.type, x, is_zero_poison=ir.BoolAttr.get(False)),
    "arith.remf": powers.remainder,
    "arith.maxnumf": floats.larger_number,
    "arith.minnumf": floats.smaller_number,
}
# What `fastmath<afn>` allows, up to f32.
_APPROXIMATE: dict[str, Callable[..., Number]] = {
    "math.exp2": hardware.exp2,
    "math.exp": lambda x: hardware.exp2(x * exponentials.LOG2_E),
    "math.log2": hardware.log2,
    "math.log": lambda x: hardware.log2(x) * math.log(2),
    "math.rsqrt": hardware.rsqrt,
    "arith.divf": lambda x, y: x * hardware.reciprocal(y),
}


@dataclass(frozen=True)
class ExpandMath(KernelPass):
    """Expands the math dialect, and the arith ops that would call a vendor's library, into arithmetic and intrinsics.

    Vectors stay whole. Floats narrower than f32 are computed in f32. A cast from a float to an integer saturates,
    and gives 0 for NaN.
    """

    flag = "rock-expand-math"

    def run(self, kernel: KernelFunction) -> None:
        for op in walk(kernel.op, "math.sincos"):
            with before(op):
                for name, both in zip(("math.sin", "math.cos"), op.results, strict=True):
                    both.replace_all_uses_with(build(name, both.type, Number(op.operands[0])).value)
            op.erase()
        for op in walk(kernel.op, "arith.fptosi", "arith.fptoui"):
            if element_type(op.results[0].type).width >= 8:
                with before(op):
                    replace(op, _saturating_cast(op))
        for op in walk(kernel.op):
            if (expansion := _expansion_of(op)) is not None:
                with before(op):
                    operands = [Number(operand) for operand in op.operands]
                    if op.name == "math.copysign" and floats.width(operands[0]) == 16:
                        result = _copy_sign_bit(*operands)
                    else:
                        result = expansion(*map(_flat_and_wide, operands))
                    type_ = op.results[0].type
                    replace(op, _reshaped(result.cast(element_type(type_)), type_))


def _saturating_cast(op: ir.Operation) -> Number:
    """Out of range, LLVM's cast is undefined, and what the hardware gives depends on the vendor and the width."""
    x, integer, is_unsigned = Number(op.operands[0]), element_type(op.results[0].type), op.name == "arith.fptoui"
    x = x.cast(ir.F32Type.get()) if floats.width(x) < 32 else x
    low = 0 if is_unsigned else -(1 << integer.width - 1)
    end = low + (1 << integer.width)  # Both are exact as floats.
    cast = select(x == x, x.maximum_number(float(low)), 0.0).cast(integer, unsigned=is_unsigned)
    return select(x >= float(end), end - 1, cast)


def _copy_sign_bit(magnitude: Number, sign: Number) -> Number:
    """Hardware may drop a NaN's sign when it widens a 16-bit float."""
    word = integer_type(16)
    return (magnitude.bitcast(word) & 0x7FFF | sign.bitcast(word) & 0x8000).bitcast(element_type(magnitude.type))


def _expansion_of(op: ir.Operation) -> Callable[..., Number] | None:
    name = op.name
    if name in _APPROXIMATE and _may_approximate(op):
        return _APPROXIMATE[name]
    if name not in _ACCURATE and name.startswith("math."):
        known = " ".join(sorted(x.removeprefix("math.") for x in _ACCURATE if x.startswith("math.")))
        fail(op, f"is not in the math library, which has {known}")
    if name in _ACCURATE and not all(_is_supported(element_type(x.type)) for x in op.operands):
        fail(op, "takes only integers, and floats of up to 64 bits")
    return _ACCURATE.get(name)


def _is_supported(element: ir.Type) -> bool:
    return isinstance(element, ir.IntegerType | ir.IndexType | ir.FloatType)  # The bindings know no wider float.


def _may_approximate(op: ir.Operation) -> bool:
    flags = str(op.attributes["fastmath"]) if "fastmath" in op.attributes else ""
    element = element_type(op.results[0].type)
    return ("afn" in flags or "<fast>" in flags) and isinstance(element, ir.FloatType) and element.width <= 32


def _flat_and_wide(x: Number) -> Number:
    if x.is_vector:
        x = _reshaped(x, vector_type(math.prod(x.type.shape), element_type(x.type)))
    return x.cast(ir.F32Type.get()) if x.is_float and floats.width(x) < 32 else x


def _reshaped(x: Number, type_: ir.Type) -> Number:
    return x if x.type == type_ else build("vector.shape_cast", type_, x)
