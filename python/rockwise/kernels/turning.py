"""Turns a tile in LDS, for a transpose that has vectors along both axes."""

from __future__ import annotations

from rockwise import lang as rl
from rockwise.abi.configs import FusionConfig
from rockwise.lang import Tile
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.tiles import CHUNK_BYTES, widest_swizzle


def arriving(tile: Tile, layout: Distribution, config: FusionConfig) -> Tile:
    """A tile of a transposed array, in the layout of the others."""
    has_slabs = tile.shape == config.tile and tile.shape[0] * tile.dtype.bytes % (2 * CHUNK_BYTES) == 0
    if config.through_lds and min(config.vector) > 1 and has_slabs and tile.dtype.bits >= 8:
        return _turned(tile, layout, config.vector[1])
    return tile.to_layout(layout)


def _turned(tile: Tile, layout: Distribution, vector: int) -> Tile:
    """The tile arrives in runs along its rows, and leaves in `layout`, with vectors along its columns.

    Neighbouring lanes then read lines that lie a vector apart. The usual swizzle would put those in the same banks.
    """
    (rows, columns), element_bytes = tile.shape, tile.dtype.bytes
    slab_bytes = widest_swizzle(rows * element_bytes)
    builder, chunks = TopDownBuilder(row=rows, column=columns), slab_bytes // CHUNK_BYTES
    builder.merge("row", slab=rows * element_bytes // slab_bytes, chunk=chunks, element=CHUNK_BYTES // element_bytes)
    builder.below().xor("chunk", by="column", step=vector, period=chunks).below()
    builder.unmerge("offset", "slab", "column", "chunk", "element")
    lds = rl.shared([rows * columns], tile.dtype).under(builder.build())
    rl.store(tile, lds)
    return rl.load(lds, layout=layout)
