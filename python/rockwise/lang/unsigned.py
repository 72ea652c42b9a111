"""The unsigned forms of the operators that depend on the sign. They serve where no wider signed type does."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from mlir.dialects import arith

from rockwise.ir.number import Number, build, select
from rockwise.lang.scalars import absolute, floor_divide, modulo, shift_right


def _comparison(predicate: str) -> Callable[[Number, Number], Number]:
    return lambda left, right: Number(arith.cmpi(arith.CmpIPredicate[predicate], left.value, right.value))


def _divisor(number: Number) -> Number:
    return select(number == 0, 1, number)


def _shift_right(value: Number, amount: Number) -> Number:
    return select((amount < 0) | (amount > 63), 0, value.shift_right_unsigned(amount & 63))


UNSIGNED_FORMS: dict[Any, Callable[..., Number]] = {
    **{getattr(operator, name): _comparison(f"u{name}") for name in ("lt", "le", "gt", "ge")},
    Number.minimum: lambda left, right: build("arith.minui", left.type, left, right),
    Number.maximum: lambda left, right: build("arith.maxui", left.type, left, right),
    floor_divide: lambda left, right: select(right == 0, 0, left.divide_unsigned(_divisor(right))),
    modulo: lambda left, right: left.remainder_unsigned(_divisor(right)),
    shift_right: _shift_right,
    absolute: operator.pos,
}
