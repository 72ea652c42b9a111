"""The scan of one tile. Unlike `rl.scan` it has identities and a layout of its own, so waves meet only once.

From slowest to fastest, a column's number is made of its wave, its repeat, its lane and its place in a thread's run.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from rockwise import lang as rl
from rockwise.abi.configs import FusionConfig
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.kernels.threads import by_thread, chosen, from_partner, has_bit, log2
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.distribution import Distribution
from rockwise.ops.reducers import Partial
from rockwise.ops.scanners import Scanner

_Item = TypeVar("_Item")


class Prefixes:
    """It scans tile after tile. `carry` has what all of them combine to, for each of a thread's rows."""

    def __init__(
        self, config: FusionConfig, wave_size: int, scanner: Scanner, identities: Sequence[tuple[float, DType]]
    ) -> None:
        self._combine, self._identities = scanner.combine, identities
        (row_threads, column_threads), (self._rows, self._run) = config.threads_along, config.vector
        below = 1 if config.fast_axis == 1 else row_threads  # The distance between neighbours along a row, in threads.
        lanes = min(max(wave_size // below, 1), column_threads)
        self._lane_bits, self._waves = range(log2(below), log2(below * lanes)), column_threads // lanes
        self._repeats = config.tile[1] // (column_threads * self._run)
        across, along = {"band": row_threads}, {"wave": self._waves, "lane": lanes}
        builder = TopDownBuilder(thread=config.threads, register=self._repeats * self._run * self._rows)
        builder.merge("thread", **across | along if config.fast_axis == 1 else along | across)
        builder.merge("register", repeat=self._repeats, place=self._run, own=self._rows).below()
        builder.unmerge("row", "band", "own").unmerge("column", "wave", "repeat", "lane", "place")
        self.layout = Distribution(builder.build("row", "column"))
        self.carry = tuple(rl.full(by_thread(config.threads, self._rows), *each) for each in identities)

    def advance(self, elements: Partial, is_backward: bool) -> Partial:
        """Gives the prefixes of a tile, and moves the carry past it."""

        def in_order(items: Sequence[_Item]) -> Sequence[_Item]:
            return items[::-1] if is_backward else items

        numbers = np.arange(self.layout.registers).reshape(self._repeats, self._run, self._rows)
        places = [[x.tolist() for x in in_order(list(run))] for run in in_order(list(numbers))]
        runs = [list(itertools.accumulate((_picked(elements, x) for x in run), self._combine)) for run in places]
        befores, totals = zip(*(self._across_lanes(run[-1], is_backward) for run in runs), strict=True)
        start, end = self.carry, None
        if self._waves > 1:
            start, end = self._across_waves(functools.reduce(self._combine, totals), in_order(range(self._waves)))
        prefixes = []
        for run, before, total in zip(runs, befores, totals, strict=True):
            first = self._combine(start, before) if self._lane_bits else start
            prefixes += [self._combine(first, each) for each in run]
            start = self._combine(start, total)
        for carry, value in zip(self.carry, end or start, strict=True):
            carry.assign(value)
        order = np.argsort(np.ravel(places)).tolist()
        return tuple(rl.concat(x, 1).registers(order).reinterpret(self.layout) for x in zip(*prefixes, strict=True))

    def _across_lanes(self, total: Partial, is_backward: bool) -> tuple[Partial, Partial]:
        """What the lanes before this one combine to, and what all do."""
        before = tuple(rl.full(x, identity) for x, (identity, _) in zip(total, self._identities, strict=True))
        for bit in self._lane_bits:
            theirs, is_later = from_partner(total, bit), has_bit(total[0], 0, bit) != is_backward
            before = chosen(is_later, theirs if bit == self._lane_bits[0] else self._combine(theirs, before), before)
            total = self._combine(chosen(is_later, theirs, total), chosen(is_later, total, theirs))
        return before, total

    def _across_waves(self, total: Partial, waves: Sequence[int]) -> tuple[Partial, Partial]:
        """The carry at this wave's first column, and after the tile's last."""
        height, width = self.layout.shape
        own = (
            self.layout.reshaped((height, self._waves, width // self._waves)).reduced(2).reshaped((height, self._waves))
        )
        totals = tuple(x.reinterpret(own).to_layout(self.layout.reduced(1).joined(1, self._waves)) for x in total)
        own_wave = rl.coordinates(own, 1, dtypes.i32).reinterpret(total[0].layout)
        start = end = self.carry
        for wave in waves:
            start = chosen(own_wave == wave, end, start)
            end = self._combine(end, _picked(totals, range(wave * self._rows, (wave + 1) * self._rows)))
        return start, end


def _picked(tiles: Partial, registers: Sequence[int]) -> Partial:
    return tuple(x.registers(registers) for x in tiles)
