"""Philox4x32-10 (Salmon and others, 2011) on tiles.

Element p takes word `p % 4` of the block whose counter is (p // 4, offset) and whose key is the seed, each 64 bits with
the low word first. So a value depends on no schedule or arch, and the streams of two offsets never overlap.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rockwise import dtypes
from rockwise.ir.number import Number, concatenate, select
from rockwise.ir.types import integer_type
from rockwise.lang import Tile
from rockwise.lang.register_tiles import full
from rockwise.layout.distribution import Distribution

WORDS = 4
_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def block(counter: Sequence[Number], key: Sequence[Number]) -> list[Number]:
    """Four i32 words from a counter of four and a key of two."""
    a, b, c, d = counter
    for _ in range(_ROUNDS):
        (a_low, a_high), (c_low, c_high) = (
            _halves(word.cast(integer_type(64), unsigned=True) * multiplier)
            for word, multiplier in zip((a, c), _MULTIPLIERS, strict=True)
        )
        a, b, c, d = c_high ^ b ^ key[0], c_low, a_high ^ d ^ key[1], a_low
        key = [word + step for word, step in zip(key, _KEY_STEPS, strict=True)]
    return [a, b, c, d]


def random_bits(positions: Tile, seed: Number | Tile, offset: Number | Tile, *, runs_along: int | None = None) -> Tile:
    """32 bits for each position, as i32.

    `runs_along` promises that along that axis, the tile's elements 4i to 4i + 3 have one seed, one offset and the
    positions 4j to 4j + 3. Those of them that a thread holds then share a block.
    """
    layout = positions._distribution
    leaders, blocks, words = _sharing(layout, runs_along)

    def of_leaders(value: Number | Tile) -> Number:
        return full(positions, value, dtypes.i64)._registers().pick(leaders)

    counter = *_halves(of_leaders(positions).shift_right_unsigned(2)), *_halves(of_leaders(offset))
    results = block(counter, _halves(of_leaders(seed)))
    if words is not None:
        picks = [word * len(leaders) + number for number, word in zip(blocks, words, strict=True)]
        return Tile._holding(concatenate(results).pick(picks), layout, dtypes.i32)
    a, b, c, d = (result.pick(blocks) for result in results)
    word = positions._registers().cast(integer_type(32))
    is_even = (word & 1) == 0
    return Tile._holding(select((word & 2) == 0, select(is_even, a, b), select(is_even, c, d)), layout, dtypes.i32)


def uniform(positions: Tile, seed: Number | Tile, offset: Number | Tile, *, runs_along: int | None = None) -> Tile:
    """f32 in [0, 1): the top 24 of `random_bits`, as a fraction."""
    bits = random_bits(positions, seed, offset, runs_along=runs_along)
    return ((bits >> 8) & 2**24 - 1).astype(dtypes.f32) * 2.0**-24


def _halves(value: Number) -> tuple[Number, Number]:
    return value.cast(integer_type(32)), value.shift_right_unsigned(32).cast(integer_type(32))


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
