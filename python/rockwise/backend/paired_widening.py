"""Widens bf16 to f32 by words. The upper half needs only a mask, where ptxas would move it down and up again."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import vector

from rockwise.ir.number import Number
from rockwise.ir.structure import before, walk
from rockwise.ir.types import element_type, integer_type, is_in_pairs


def widen_in_pairs(function: ir.Operation) -> None:
    for op in walk(function, "arith.extf"):
        source, result = op.operands[0], op.results[0]
        if is_in_pairs(result.type) and [str(element_type(x.type)) for x in (source, result)] == ["bf16", "f32"]:
            with before(op):
                words = Number(source).bitcast(integer_type(32))
                order = [half * words.length + word for word in range(words.length) for half in range(2)]
                bits = Number(vector.shuffle((words << 16).value, (words & -(1 << 16)).value, order))
                result.replace_all_uses_with(bits.bitcast(element_type(result.type)).value)
            op.erase()
