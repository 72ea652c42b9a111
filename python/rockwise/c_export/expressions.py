"""Formulas as C expressions, on the operations of parts/numbers.c."""

from __future__ import annotations

from collections.abc import Mapping

from rockwise.abi.description import Formula
from rockwise.abi.formulas import Term, parse

STATUS = "&call->status"
_LOGIC = {"and": " && ", "or": " || "}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_NEVER_FAIL = {*_COMPARISONS, "min", "max", "reciprocal_shift"}


def value_of(formula: Formula, names: Mapping[str, str]) -> str:
    """`names` has the C expression for each name that the formula reads."""
    return _value(parse(formula), names)


def truth_of(formula: Formula, names: Mapping[str, str]) -> str:
    return _truth(parse(formula), names)


def _value(term: Term, names: Mapping[str, str]) -> str:
    if isinstance(term, int):
        return str(term) if term < 2**31 else f"(rw_int)UINT64_C({term})"
    if isinstance(term, str):
        return names[term]
    operation, operands = term[0], term[1:]
    if operation in _LOGIC:
        return "(" + _LOGIC[operation].join([_truth(operand, names) for operand in operands]) + ")"
    arguments = [STATUS] * (operation not in _NEVER_FAIL) + [_value(operand, names) for operand in operands]
    return f"rw_{operation}({', '.join(arguments)})"


def _truth(term: Term, names: Mapping[str, str]) -> str:
    is_test = isinstance(term, tuple) and (term[0] in _COMPARISONS or term[0] in _LOGIC)
    return _value(term if is_test else ("ne", term, 0), names)
