"""Short rows that no lanes can share in whole vectors, and which so move between memory and their threads through LDS.

A tile's rows follow each other in memory. So the block moves them as one run of whole vectors, where single elements
would take eight times the accesses and write sectors in parts. Only the last tile goes element by element.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from rockwise import lang as rl
from rockwise.abi.configs import FusionConfig
from rockwise.lang import Tile, View
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.tiles import CHUNK_BYTES, spread


def stages_rows(config: Any) -> bool:
    return isinstance(config, FusionConfig) and config.through_lds and config.scheduler != "transpose"


class StagedRows:
    """The tile from `row` on, of a dense array with these sizes. Its height is a multiple of a vector's length."""

    def __init__(self, array: View, sizes: tuple[Any, Any], row: Any, layout: Distribution) -> None:
        self._array, self._rows, self._row, self._layout = array, sizes[0], row, layout
        self._columns = rl.minimum(sizes[1], layout.shape[1])  # So the tile is seen to lie inside the buffer.
        self._lds = rl.shared([math.prod(layout.shape)], array.dtype)
        builder = TopDownBuilder(row=layout.shape[0], column=self._columns)
        builder.embed("offset", *self._lds.shape, row=self._columns, column=1)
        self._tile = self._lds.under(builder.build())

    def load(self) -> Tile:
        for in_memory, in_lds, layout in self._pieces():
            rl.store(rl.load(in_memory, layout=layout), in_lds)
        return rl.load(self._tile.tile((0, 0), self._layout.shape), layout=self._layout)

    def store(self, tile: Tile) -> None:
        rl.store(tile, self._tile.tile((0, 0), self._layout.shape))
        for in_memory, in_lds, layout in self._pieces():
            rl.store(rl.load(in_lds, layout=layout), in_memory)

    def _pieces(self) -> Iterator[tuple[View, View, Distribution]]:
        height, threads, (room,) = self._layout.shape[0], self._layout.threads, self._lds.shape
        length, is_whole = height * self._columns, self._row + height <= self._rows
        used = self._lds[:length]
        with rl.when(is_whole):
            layout = Distribution(spread([room], threads, CHUNK_BYTES // self._array.dtype.bytes, 0))
            yield self._run(length).tile((0,), (room,)), used.tile((0,), (room,)), layout
        with rl.when(~is_whole):
            run = self._run((self._rows - self._row) * self._columns)
            layout = Distribution(spread([threads], threads, 1, 0))
            for start in rl.loop(0, length, threads):
                yield run.tile((start,), (threads,)), used.tile((start,), (threads,)), layout

    def _run(self, length: Any) -> View:
        start = self._row * self._columns
        builder = TopDownBuilder(place=length).const_dim("start", start, start + 1).below()
        return self._array.under(builder.embed("position", None, start=1, place=1).build())
