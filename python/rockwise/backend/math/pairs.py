"""Twice a float's precision, as the sum of two floats."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rockwise.backend.math.floats import fma, width
from rockwise.ir.number import Number


@dataclass(frozen=True)
class Pair:
    """`high` is what plain arithmetic would give, and `low` gathers its rounding errors."""

    high: Number
    low: Number

    @staticmethod
    def constant(table: Mapping[int, Sequence[float]], like: Number) -> Pair:
        high, low, *_ = table[width(like)]
        return Pair(like.like(high), like.like(low))

    @staticmethod
    def sum(a: Number, b: Number) -> Pair:
        """Exact."""
        high = a + b
        share_of_b = high - a
        return Pair(high, (a - (high - share_of_b)) + (b - share_of_b))

    def __add__(self, other: Pair | Number) -> Pair:
        total = Pair.sum(self.high, other.high if isinstance(other, Pair) else other)
        return Pair(total.high, total.low + (self.low + other.low if isinstance(other, Pair) else self.low))

    def __mul__(self, other: Pair | Number) -> Pair:
        factor = other.high if isinstance(other, Pair) else other
        high = self.high * factor
        low = fma(self.low, factor, fma(self.high, factor, -high))
        return Pair(high, fma(self.high, other.low, low) if isinstance(other, Pair) else low)

    def rounded(self) -> Number:
        return self.high + self.low
