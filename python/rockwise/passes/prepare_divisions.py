"""Division by sizes that the host knows."""

from __future__ import annotations

from dataclasses import dataclass

from mlir.dialects import arith

from rockwise.ir.description import host_formula
from rockwise.ir.facts import constant_of, facts_of
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number
from rockwise.ir.structure import before, walk
from rockwise.ir.types import index_type, integer_type
from rockwise.passes.base import KernelPass, replace


@dataclass(frozen=True)
class PrepareDivisions(KernelPass):
    """Divides 32-bit indices by run-time sizes with a multiply and a shift, whose constants the host prepares."""

    flag = "rock-prepare-divisions"

    def run(self, kernel: KernelFunction) -> None:
        if kernel.index_bits != 32 or "rock.signature" not in kernel.module.attributes:
            return
        found = []
        for op in walk(kernel.op, "arith.divui", "arith.remui"):
            number, divisor = op.operands
            is_index = divisor.type == index_type() and facts_of(number).low >= 0
            # Formulas come first, because a rewritten division has none.
            if is_index and constant_of(divisor) is None and (formula := host_formula(divisor)):
                found.append((op, formula))
        word = integer_type(32)
        for op, formula in found:
            number, divisor = map(Number, op.operands)
            multiplier, shift = (
                kernel.argument(word, value=f"{x}({formula})") for x in ("reciprocal", "reciprocal_shift")
            )
            with before(op):
                high = Number(arith.MulUIExtendedOp((number.cast(word) << 1).value, multiplier).high)
                quotient = high.shift_right_unsigned(Number(shift)).cast(index_type(), unsigned=True)
                result = quotient if op.name == "arith.divui" else number - quotient * divisor
            replace(op, result)
