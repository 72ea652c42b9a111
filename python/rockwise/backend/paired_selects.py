"""Selects 16-bit floats two at a time, with a mask. By predicates, each pair would be taken apart and put together."""

from __future__ import annotations

import functools
import operator

from mlir import ir
from mlir.dialects import llvm

from rockwise.ir.number import Number, constant, from_elements, select
from rockwise.ir.structure import before, defining_op, walk
from rockwise.ir.types import element_type, integer_type, is_16_bit_float, is_in_pairs

# PTX's names, by the numbers of the predicates of arith.cmpf.
_COMPARISONS = dict(
    enumerate(["eq", "gt", "ge", "lt", "le", "ne", "num", "equ", "gtu", "geu", "ltu", "leu", "neu", "nan"], 1)
)
_LOGIC = {"arith.andi": operator.and_, "arith.ori": operator.or_, "arith.xori": operator.xor}
_SELECT_BITS = "lop3.b32 $0, $1, $2, $3, 0xCA;"


def select_in_pairs(function: ir.Operation) -> None:
    for op in walk(function, "arith.select"):
        (condition, *choices), result = op.operands, op.results[0]
        if is_in_pairs(condition.type) and is_16_bit_float(result.type):
            with before(op):
                words = _on_words(_SELECT_BITS, _masks(condition, {}), *map(_words, choices))
                result.replace_all_uses_with(from_elements(words).bitcast(element_type(result.type)).value)
            op.erase()


def _masks(condition: ir.Value, known: dict[ir.Value, list[Number]]) -> list[Number]:
    """A word for each pair, with ones in the halves where the condition holds."""
    if condition in known:
        return known[condition]
    op = defining_op(condition)
    if op is not None and op.name in _LOGIC:
        masks = list(map(_LOGIC[op.name], *(_masks(operand, known) for operand in op.operands)))
    elif op is not None and (text := _paired_comparison(op)):
        masks = _on_words(text, *map(_words, op.operands))
    else:
        flags, word = Number(condition).elements(), functools.partial(constant, type_=integer_type(32))
        pairs = zip(flags[::2], flags[1::2], strict=True)
        masks = [select(low, word(0xFFFF), 0) | select(high, word(~0xFFFF), 0) for low, high in pairs]
    return known.setdefault(condition, masks)


def _paired_comparison(op: ir.Operation) -> str | None:
    if op.name != "arith.cmpf" or not is_16_bit_float(type_ := op.operands[0].type):
        return None
    name = _COMPARISONS.get(op.attributes["predicate"].value)
    return name and f"set.{name}.u32.{element_type(type_)}x2 $0, $1, $2;"


def _words(value: ir.Value) -> list[Number]:
    return Number(value).bitcast(integer_type(32)).elements()


def _on_words(text: str, *operands: list[Number]) -> list[Number]:
    constraints = "=r" + ",r" * len(operands)
    return [
        Number(llvm.inline_asm(integer_type(32), [x.value for x in words], text, constraints))
        for words in zip(*operands, strict=True)
    ]
