"""Tiles with a row for each thread, on which scans, sorts and small convolutions work register by register."""

from __future__ import annotations

from collections.abc import Sequence

from rockwise import lang as rl
from rockwise.base import dtypes
from rockwise.lang import Tile
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.distribution import Distribution


def log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


def by_thread(threads: int, registers: int) -> Distribution:
    return Distribution(TopDownBuilder(thread=threads, register=registers).build())


def has_bit(tile: Tile, axis: int, place: int) -> Tile:
    """Whether a bit is set in the number of each element's thread, or for axis 1 in that of its register."""
    return rl.coordinates(tile, axis, dtypes.i32) >> place & 1 == 1


def from_partner(tiles: Sequence[Tile], place: int) -> tuple[Tile, ...]:
    """What the thread holds whose number differs in one bit. Within a wave, that takes a shuffle."""
    layout, (threads, registers) = tiles[0].layout, tiles[0].shape
    pairs = layout.reshaped((threads >> place + 1, 2, registers << place))
    return tuple(x.to_layout(pairs.flipped(1).reshaped(layout.shape)).reinterpret(layout) for x in tiles)


def chosen(condition: Tile, if_true: Sequence[Tile], if_false: Sequence[Tile]) -> tuple[Tile, ...]:
    return tuple(rl.where(condition, *pair) for pair in zip(if_true, if_false, strict=True))
