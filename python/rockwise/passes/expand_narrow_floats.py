"""Floats of 8 bits and fewer, which LLVM knows only as integers."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from rockwise.backend.math.floats import to_bits, width
from rockwise.backend.math.narrow_floats import E2M1, FP8_FORMATS, decode, decode_e8m0, encode
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, build
from rockwise.ir.structure import before, fail, walk
from rockwise.ir.types import element_type, with_element
from rockwise.passes.base import KernelPass, replace

_CASTS = ("arith.extf", "arith.truncf")
_ARITHMETIC = (
    "addf",
    "subf",
    "mulf",
    "divf",
    "negf",
    "maximumf",
    "minimumf",
    "cmpf",
    "fptosi",
    "fptoui",
    "sitofp",
    "uitofp",
)


@dataclass(frozen=True)
class ExpandNarrowFloats(KernelPass):
    """Expands conversions from and to fp8, e8m0 and e2m1 into integer arithmetic, and computes on those types in f32.

    Afterwards such values are only moved, selected, bitcast and given to matrix instructions.
    """

    flag = "rock-expand-narrow-floats"

    def run(self, kernel: KernelFunction) -> None:
        for op in walk(kernel.op, *_CASTS, *(f"arith.{name}" for name in _ARITHMETIC)):
            if _is_narrow(op.operands[0].type) or _is_narrow(op.results[0].type):
                with before(op):
                    replace(op, _expand(op))


def _is_narrow(type_: ir.Type) -> bool:
    return isinstance(element := element_type(type_), ir.FloatType) and element.width <= 8


def _expand(op: ir.Operation) -> Number:
    operands = [_widen(op, Number(x)) if _is_narrow(x.type) else Number(x) for x in op.operands]
    type_ = op.results[0].type
    if op.name in _CASTS:
        (result,) = operands
    else:
        working = with_element(type_, ir.F32Type.get()) if _is_narrow(type_) else type_
        result = build(op.name, working, *operands, **{name: op.attributes[name] for name in op.attributes})
    return _narrow(op, result, element_type(type_)) if _is_narrow(type_) else result.cast(element_type(type_))


def _widen(op: ir.Operation, x: Number) -> Number:
    name = str(element_type(x.type))
    if name == "f8E8M0FNU":
        return decode_e8m0(to_bits(x))
    if (narrow := E2M1 if name == "f4E2M1FN" else FP8_FORMATS.get(name)) is None:
        fail(op, f"cannot convert from {name}, only from {', '.join(FP8_FORMATS)}, f8E8M0FNU and f4E2M1FN")
    return decode(to_bits(x), narrow)


def _narrow(op: ir.Operation, x: Number, element: ir.Type) -> Number:
    if (narrow := FP8_FORMATS.get(str(element))) is None:
        fail(op, f"cannot round to {element}, only to {', '.join(FP8_FORMATS)}")
    if "roundingmode" in op.attributes and op.attributes["roundingmode"].value != 0:
        fail(op, f"can round to {element} only to the nearest even")
    return encode(x.cast(ir.F32Type.get()) if width(x) < 32 else x, narrow).bitcast(element)
