"""A value and its position as integers whose ascending order is the order that is wanted.

No two keys of a row are equal, so any network sorts them stably.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from rockwise import lang as rl
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.graph.graph import working_dtype
from rockwise.kernels.threads import chosen
from rockwise.lang import Tile

Keys: TypeAlias = tuple[Tile, ...]  # Their words, the most significant first.

SHORT_ROW = 1 << 14  # Its positions, and those of its padding, fit in one word with a value of 16 bits.


@dataclass(frozen=True)
class KeyFormat:
    """The value's rank comes first, and then the position. The lowest bit is a float's sign, since -0 ranks as 0."""

    dtype: DType
    is_descending: bool
    is_short: bool  # Whether the row is no longer than `SHORT_ROW`.
    position_bits: int = 0  # If not 0, the values are indices that fit the bits of an i32 above these.

    @property
    def words(self) -> list[DType]:
        if self.dtype.bits == 64:
            return [dtypes.i64, dtypes.i32]
        if self.position_bits:
            return [dtypes.i32]
        return [dtypes.i32 if self.is_short and self.dtype.bits <= 16 else dtypes.i64]

    @property
    def last(self) -> list[int]:
        """The words of a key that follows all others. It stands for padding."""
        return [(1 << word.bits - 1) - 1 for word in self.words]

    def padded(self, keys: Keys, is_valid: Tile) -> Keys:
        return tuple(rl.where(is_valid, word, last) for word, last in zip(keys, self.last, strict=True))

    def encode(self, values: Tile, positions: Tile) -> Keys:
        """The positions are i32, and below 2^30."""
        if self.position_bits:
            return (values << self.position_bits | positions,)
        low = positions << 1
        if self.dtype.is_float:
            exact = values.astype(self._float)
            bits = rl.bitcast(exact, self._integer).astype(self._rank)
            largest = (1 << self._float.bits - 1) - 1
            size = bits & largest
            rank = rl.where(rl.isnan(values), largest, rl.where(bits < 0, -size, size))
            low = low | (bits < 0).astype(dtypes.i32)
        else:
            rank = values.astype(self._rank)
        rank = ~rank if self.is_descending else rank
        if len(self.words) == 2:
            return rank, low
        (word,) = self.words
        return (rank.astype(word) << word.bits // 2 | low.astype(word),)

    def decode(self, keys: Keys) -> tuple[Tile, Tile]:
        """The values in their working dtype, and the i32 positions."""
        if self.position_bits:
            return keys[0] >> self.position_bits, keys[0] & (1 << self.position_bits) - 1
        if len(keys) == 2:
            rank, low = keys
        else:
            half = keys[0].dtype.bits // 2
            rank, low = (x.astype(dtypes.i32) for x in (keys[0] >> half, keys[0] & (1 << half - 1) - 1))
        rank = ~rank if self.is_descending else rank
        if not self.dtype.is_float:
            return rank.astype(self.dtype), low >> 1
        bits = abs(rank) | (low & 1).astype(self._rank) << self._float.bits - 1
        return rl.bitcast(bits.astype(self._integer), self._float).astype(working_dtype(self.dtype)), low >> 1

    @property
    def _float(self) -> DType:
        """It holds every value, and has one encoding of the sign. bf16 does so for all 8-bit floats."""
        return self.dtype if self.dtype.bits >= 16 else dtypes.bf16

    @property
    def _integer(self) -> DType:
        return {16: dtypes.i16, 32: dtypes.i32, 64: dtypes.i64}[self._float.bits]

    @property
    def _rank(self) -> DType:
        return dtypes.i64 if self.dtype.bits == 64 else dtypes.i32


def precedes(first: Keys, second: Keys) -> Tile:
    if len(first) == 1:
        return first[0] < second[0]
    return (first[0] < second[0]) | ((first[0] == second[0]) & precedes(first[1:], second[1:]))


def least(first: Keys, second: Keys) -> Keys:
    return chosen(precedes(first, second), first, second)
