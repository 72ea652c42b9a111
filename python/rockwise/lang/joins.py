"""Joins of tiles."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.ir.number import concatenate
from rockwise.lang.index_tiles import require_wide_indices
from rockwise.lang.locations import located
from rockwise.lang.register_tiles import Tile, checked_tile, default_distribution, full
from rockwise.lang.views import checked_axis


@located
def concat(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """The tiles, one after another along an axis. Tiles of one shape and layout stay in their threads."""
    if not isinstance(tiles, Sequence) or not tiles:
        raise ArgumentError(f"concat takes a list of tiles, not {tiles!r}")
    first = checked_tile(tiles[0], "concat")
    axis = checked_axis(axis, len(first.shape))
    shapes = [checked_tile(tile, "concat").shape for tile in tiles]
    if len({(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ArgumentError(f"cannot join tiles of the shapes {' and '.join(map(str, shapes))} along axis {axis}")
    dtype = functools.reduce(dtypes.promote, (tile.dtype for tile in tiles))
    if any(tile._sample is not None for tile in tiles):
        require_wide_indices()
    if len(set(shapes)) == 1 and first.layout.table.valid.all():
        parts = [tile.astype(dtype)._following(first.layout)._registers() for tile in tiles]
        return Tile._holding(concatenate(parts), first.layout.joined(axis, len(tiles)), dtype)
    ends = list(itertools.accumulate(shape[axis] for shape in shapes))
    result = full(default_distribution((*first.shape[:axis], ends[-1], *first.shape[axis + 1 :])), 0, dtype)
    for tile, end in zip(tiles, ends, strict=True):
        result[(slice(None),) * axis + (slice(end - tile.shape[axis], end),)] = tile
    return result
