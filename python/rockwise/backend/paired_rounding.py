"""Rounds f32 to 16 bits two values at a time, where a kernel goes on computing with the results.

LLVM pairs only the conversions that end in memory. NVIDIA's instruction for a single value is four times slower.
"""

from __future__ import annotations

from mlir import ir
from mlir.dialects import llvm

from rockwise.ir.number import Number, from_elements
from rockwise.ir.structure import before, walk
from rockwise.ir.types import element_type, integer_type, is_16_bit_float, is_in_pairs


def round_in_pairs(function: ir.Operation) -> None:
    for op in walk(function, "arith.truncf"):
        source, result = op.operands[0], op.results[0]
        if not is_in_pairs(result.type) or not is_16_bit_float(result.type):
            continue
        name, is_widened = str(element_type(result.type)), any(x.owner.name == "arith.extf" for x in result.uses)
        if is_widened and str(element_type(source.type)) == "f32" and not op.attributes:
            with before(op):
                values, text = [x.value for x in Number(source).elements()], f"cvt.rn.{name}x2.f32 $0, $2, $1;"
                pairs = [values[start : start + 2] for start in range(0, len(values), 2)]
                words = [Number(llvm.inline_asm(integer_type(32), pair, text, "=r,f,f")) for pair in pairs]
                result.replace_all_uses_with(from_elements(words).bitcast(element_type(result.type)).value)
            op.erase()
