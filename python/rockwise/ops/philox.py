"""Philox4x32-10 (Salmon and others, 2011) on tiles.

Element p takes word `p % 4` of the block whose counter is (p // 4, offset) and whose key is the seed, each 64 bits with
the low word first. So a value depends on no schedule or arch, and the streams of two offsets never overlap.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rockwise import lang as rl
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.lang import Tile
from rockwise.layout.distribution import Distribution

WORDS = 4
_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def block(counter: Sequence[Tile], key: Sequence[Tile]) -> list[Tile]:
    """Four i32 words from a counter of four and a key of two."""
    a, b, c, d = counter
    for _ in range(_ROUNDS):
        (a_low, a_high), (c_low, c_high) = (
            _halves(word.astype(dtypes.u32).astype(dtypes.i64) * multiplier)
            for word, multiplier in zip((a, c), _MULTIPLIERS, strict=True)
        )
        a, b, c, d = c_high ^ b ^ key[0], c_low, a_high ^ d ^ key[1], a_low
        key = [word + step for word, step in zip(key, _KEY_STEPS, strict=True)]
    return [a, b, c, d]


def random_bits(positions: Tile, seed: Any, offset: Any, *, runs_along: int | None = None) -> Tile:
    """32 bits for each position, as i32.

    `runs_along` promises that along that axis, the tile's elements 4i to 4i + 3 have one seed, one offset and the
    positions 4j to 4j + 3. Those of them that a thread holds then share a block.
    """
    return _Blocks(positions, seed, offset, runs_along).word(lambda own: own)


def uniform(positions: Tile, seed: Any, offset: Any, *, runs_along: int | None = None) -> Tile:
    """f32 in [0, 1): the top 24 of `random_bits`, as a fraction."""
    return _top_bits(random_bits(positions, seed, offset, runs_along=runs_along)).astype(dtypes.f32) * 2.0**-24


def is_at_least(positions: Tile, seed: Any, offset: Any, bound: Any, *, runs_along: int | None = None) -> Tile:
    """`uniform >= bound`, for a scalar from 0 to 1, without converting each element to a float."""
    least = rl.ceil(rl.full(positions, bound, dtypes.f32) * 2.0**24).astype(dtypes.i32)
    return _top_bits(random_bits(positions, seed, offset, runs_along=runs_along)) >= least


def _top_bits(bits: Tile) -> Tile:
    return (bits >> 8) & 2**24 - 1


def normal(positions: Tile, seed: Any, offset: Any, dtype: DType, *, runs_along: int | None = None) -> Tile:
    """By Box and Muller. Each pair of words gives a radius and an angle; its first element takes the cosine."""
    blocks = _Blocks(positions, seed, offset, runs_along)
    radial, angular = blocks.word(lambda own: own & 2), blocks.word(lambda own: own | 1)
    fraction = (((radial >> 1) & 2**31 - 1).astype(dtype) + 0.5) * 2.0**-31  # Never 0.
    quarter_turns = (positions & 1).astype(dtypes.i32) << 30
    return rl.sqrt(-2 * rl.log(fraction)) * rl.cos((angular - quarter_turns).astype(dtype) * (math.pi * 2.0**-31))


class _Blocks:
    """The block of each element of a tile."""

    def __init__(self, positions: Tile, seed: Any, offset: Any, runs_along: int | None) -> None:
        self._positions, self._layout = positions, positions.layout
        leaders, self._block_of, self._word_of = _sharing(self._layout, runs_along)
        first, key, stream = (rl.full(positions, x, dtypes.i64).registers(leaders) for x in (positions, seed, offset))
        self._words = block([*_halves(first.astype(dtypes.u64) >> 2), *_halves(stream)], _halves(key))

    def word(self, choose: Callable[[Any], Any]) -> Tile:
        """`choose` goes from the number of an element's own word to that of the one to take."""
        if self._word_of is not None:
            pairs = zip(self._block_of, self._word_of, strict=True)
            picked = rl.concat(self._words, 1).registers(
                [choose(own) * self._words[0].shape[1] + x for x, own in pairs]
            )
            return picked.reinterpret(self._layout)
        a, b, c, d = (words.registers(self._block_of).reinterpret(self._layout) for words in self._words)
        chosen = choose(self._positions.astype(dtypes.i32))
        is_even = (chosen & 1) == 0
        return rl.where((chosen & 2) == 0, rl.where(is_even, a, b), rl.where(is_even, c, d))


def _halves(value: Tile) -> tuple[Tile, Tile]:
    return value.astype(dtypes.i32), (value >> 32).astype(dtypes.i32)


def _sharing(layout: Distribution, axis: int | None) -> tuple[list[int], list[int], list[int] | None]:
    """A register for each block to compute; each register's block; and its word, if all threads agree on that."""
    if axis is None:
        return list(range(layout.registers)), list(range(layout.registers)), None
    coordinates, valid = list(layout.table.coordinates), layout.table.valid
    coordinates[axis], words = np.divmod(coordinates[axis], WORDS)
    runs = np.where(valid, np.ravel_multi_index(coordinates, layout.shape, mode="clip"), -1)
    first: dict[bytes, int] = {}
    leader_of = [first.setdefault(column.tobytes(), register) for register, column in enumerate(runs.T)]
    leaders = list(first.values())
    return leaders, list(map(leaders.index, leader_of)), words[0].tolist() if (words == words[0]).all() else None
