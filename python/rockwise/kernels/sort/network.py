"""Bitonic networks on the rows of a tile of keys.

Each bit of a column's number is a bit of a register's number or of a thread's. A step on a register's bit stays in the
thread, and compares each pair once. So the low bits, on which most steps work, are given to the registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rockwise import lang as rl
from rockwise.kernels.sort.keys import Keys, least, precedes
from rockwise.kernels.threads import by_thread, chosen, from_partner, has_bit, log2
from rockwise.lang import Tile
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.distribution import Distribution


class _Bit(NamedTuple):
    axis: int  # 0 for a thread's number, and 1 for a register's.
    place: int


def runs_layout(shape: Sequence[int], threads: int) -> Distribution:
    """Each thread holds one run of neighbours along a row."""
    return by_thread(threads, shape[0] * shape[1] // threads).reshaped(shape)


def moved(tile: Tile, layout: Distribution) -> Tile:
    """As `to_layout`. In LDS, short lines are swizzled against each other, which one long row would not be."""
    registers = max(tile.shape[0] * tile.shape[1] // layout.threads, 1)
    lines = tile.shape[0] * tile.shape[1] // registers, registers
    return tile.reshape(*lines).to_layout(layout.reshaped(lines)).reinterpret(layout)


class Network:
    """It takes each row from the threads that `runs_layout` gives it to, in the order of their registers."""

    def __init__(self, keys: Keys) -> None:
        layout, (self._height, width) = keys[0].layout, keys[0].shape
        self._threads, in_thread = layout.threads, log2(layout.registers)
        self.words = tuple(x.reinterpret(by_thread(layout.threads, layout.registers)) for x in keys)
        self._bits = [_Bit(1, x) if x < in_thread else _Bit(0, x - in_thread) for x in range(log2(width))]

    def sort(self, kept: int) -> None:
        """Leaves the least `kept` keys of each row, in order."""
        top = log2(kept)
        for count in range(1, top + 1):
            self._merge_in_turns(count)
        while len(self._bits) > top:
            self._halve(top)
            self._merge_in_turns(top)

    def merge(self, count: int | None = None) -> None:
        """Sorts each bitonic run of 2^count keys, or else each row."""
        for bit in reversed(self._bits[:count]):
            if bit.axis == 1:
                low, high = self._halves(bit)
                is_ordered = precedes(low, high)
                self._join(chosen(is_ordered, low, high), chosen(is_ordered, high, low), bit)
            else:
                theirs = from_partner(self.words, bit.place)
                self.words = chosen(precedes(self.words, theirs) != has_bit(self.words[0], *bit), self.words, theirs)

    def keep_least(self, reversed_best: Keys) -> None:
        """Merges the sorted rows with the words of others. Afterwards `reversed_best` has the least of both.

        Those are kept in descending order, so that they and the next rows make a bitonic run.
        """
        self.words = tuple(~x for x in least(self.words, reversed_best))
        self.merge()
        for best, word in zip(reversed_best, self.words, strict=True):
            best.assign(~word)

    def layout(self) -> Distribution:
        """That of the keys that are left."""
        counts = log2(self._threads), log2(self.words[0].shape[1])
        names = [[f"bit{axis}_{x}" for x in reversed(range(count))] for axis, count in enumerate(counts)]
        builder = TopDownBuilder(thread=self._threads, register=1 << counts[1])
        builder.merge("thread", one_row=1, **dict.fromkeys(names[0], 2))
        builder.merge("register", one_column=1, **dict.fromkeys(names[1], 2)).below()
        row, column = names[0][: log2(self._height)], [f"bit{x.axis}_{x.place}" for x in reversed(self._bits)]
        builder.unmerge("row", "one_row", *row).unmerge("column", "one_column", *column)
        if copies := [name for name in names[0] if name not in row + column]:
            builder.ignore(*copies)
        return Distribution(builder.build("row", "column"))

    def keys(self) -> Keys:
        return tuple(x.reinterpret(self.layout()) for x in self.words)

    def _merge_in_turns(self, count: int) -> None:
        """Every other run ends in descending order, because its keys are inverted meanwhile."""
        if count == len(self._bits):
            return self.merge()
        bit = self._bits[count]
        if all(x.axis == 1 for x in self._bits[: count + 1]):
            return self._merge_in_thread(count)
        masks = [-has_bit(self.words[0], *bit).astype(word.dtype) for word in self.words]
        self.words = tuple(x ^ mask for x, mask in zip(self.words, masks, strict=True))
        self.merge(count)
        self.words = tuple(x ^ mask for x, mask in zip(self.words, masks, strict=True))

    def _merge_in_thread(self, count: int) -> None:
        """Here a run is reversed for free, by renaming its registers."""
        self.merge(count)
        flipped = sum(1 << x.place for x in self._bits[:count])
        order = [x ^ flipped if x >> self._bits[count].place & 1 else x for x in range(self.words[0].shape[1])]
        self.words = tuple(x.registers(order) for x in self.words)

    def _halve(self, number: int) -> None:
        """Of each two keys whose columns differ in this bit, it keeps the lesser."""
        bit = self._bits.pop(number)
        if bit.axis == 1:
            self.words = least(*self._halves(bit))
            self._bits = [x._replace(place=x.place - (x.axis == 1 and x.place > bit.place)) for x in self._bits]
        elif (registers := self.words[0].shape[1]) == 1:
            self.words = least(self.words, from_partner(self.words, bit.place))
        else:  # The two threads take half of the pairs each.
            top = _Bit(1, log2(registers) - 1)
            low, high = self._halves(top)
            is_second = has_bit(low[0], *bit)
            self.words = least(chosen(is_second, high, low), from_partner(chosen(is_second, low, high), bit.place))
            self._bits[self._bits.index(top)] = bit

    def _sides(self, bit: _Bit) -> list[list[int]]:
        return [[x for x in range(self.words[0].shape[1]) if x >> bit.place & 1 == side] for side in (0, 1)]

    def _halves(self, bit: _Bit) -> list[Keys]:
        return [tuple(x.registers(side) for x in self.words) for side in self._sides(bit)]

    def _join(self, low: Keys, high: Keys, bit: _Bit) -> None:
        held = [x for side in self._sides(bit) for x in side]
        order = [held.index(x) for x in range(len(held))]
        self.words = tuple(rl.concat(pair, 1).registers(order) for pair in zip(low, high, strict=True))
