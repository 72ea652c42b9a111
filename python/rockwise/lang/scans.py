"""Scans and sorting along an axis of a tile.

Both are networks in which an element meets the one whose position differs in one bit. That exchange is a conversion of
layouts, so it is free within a thread, a shuffle within a wave, and a trip through LDS otherwise.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.ir.attributes import set_attributes
from rockwise.ir.kernel_function import KernelFunction
from rockwise.lang.index_tiles import require_wide_indices
from rockwise.lang.locations import located
from rockwise.lang.math import isnan
from rockwise.lang.reductions import widened
from rockwise.lang.register_tiles import Tile, checked_tile, default_distribution, full
from rockwise.lang.tile_functions import coordinates, maximum, minimum, where
from rockwise.lang.views import checked_axis
from rockwise.layout.distribution import Distribution

_Tiles: TypeAlias = tuple[Tile, ...]
_WIDENING = {"sum": operator.add, "add": operator.add, "prod": operator.mul}
_OPS: dict[str, Callable[[Any, Any], Any]] = {**_WIDENING, "max": maximum, "min": minimum}
_RUN = 4  # Neighbours that a thread gets, when a tile has to be laid out anew.


@located
def cumsum(tile: Tile, axis: int = -1) -> Tile:
    """It widens narrow dtypes as `sum` does."""
    return scan(tile, axis, "sum")


@located
def scan(tile: Tile | Sequence[Tile], axis: int = -1, op: str | Callable[[Any, Any], Any] = "sum") -> Any:
    """Each element combined with all those before it, by "sum", "prod", "max", "min" or an associative function.

    `op(earlier, later)` takes two tiles. For a tuple of tiles of one shape, it takes two tuples and returns one.
    """
    is_tuple = isinstance(tile, Sequence)
    tiles = tuple(checked_tile(each, "scan") for each in (tile if isinstance(tile, Sequence) else [tile]))
    if len({each.shape for each in tiles}) != 1:
        raise ArgumentError(f"scan takes a tile, or a tuple of tiles of one shape, not {tile!r}")
    if isinstance(op, str) and op in _OPS and not is_tuple:
        tiles, op = (tiles[0].astype(widened(tiles[0].dtype)),) if op in _WIDENING else tiles, _OPS[op]
    if not callable(op):
        raise ArgumentError(f"the op of a scan is a function, or for one tile {', '.join(_OPS)}, not {op!r}")
    if any(each._sample is not None for each in tiles):
        require_wide_indices()
    function, axis = op, checked_axis(axis, len(tiles[0].shape))

    def combine(earlier: _Tiles, later: _Tiles) -> _Tiles:
        results = function(earlier, later) if is_tuple else (function(earlier[0], later[0]),)
        if not isinstance(results, Sequence) or [(x.shape, x.dtype) for x in results if isinstance(x, Tile)] != [
            (x.shape, x.dtype) for x in later
        ]:
            raise ArgumentError(f"the op of a scan must keep its operands' shapes and dtypes, but it gave {results!r}")
        return tuple(x.to_layout(later[0].layout) for x in results)

    padded = [_padded(each, axis, 0) for each in tiles]
    results = values = tuple(each.to_layout(padded[0].layout) for each in padded)
    if values[0].shape[axis] > 1:
        is_first = coordinates(values[0], axis, dtypes.i32) == 0
        results = _chosen(is_first, values, combine(_preceding(values, axis, combine), values))
    results = tuple(+_first(x, axis, tiles[0].shape[axis]) for x in results)
    return results if is_tuple else results[0]


def _preceding(values: _Tiles, axis: int, combine: Callable[[_Tiles, _Tiles], _Tiles]) -> _Tiles:
    """What all the elements before each one combine to. At position 0 it means nothing.

    It combines neighbours in pairs and scans the pairs, so the work is linear.
    """
    layout = values[0].layout
    pairs = _in_pairs(layout, axis, 1)
    mine, theirs = _seen_as(values, pairs), _partners(values, pairs, axis)
    is_second = coordinates(pairs, axis + 1, dtypes.i32) == 1
    first = _chosen(is_second, theirs, mine)
    if layout.shape[axis] == 2:
        return _seen_as(first, layout)
    totals = _seen_as(combine(_seen_as(first, layout), _seen_as(_chosen(is_second, mine, theirs), layout)), pairs)
    one_each = pairs.reduced(axis + 1)  # Both members of a pair hold its total.
    halved = one_each.reshaped([size // 2 if each == axis else size for each, size in enumerate(layout.shape)])
    totals = tuple(x.reinterpret(pairs.collapsed(axis + 1)).to_layout(one_each) for x in totals)
    before = _preceding(_seen_as(totals, halved), axis, combine)
    before = _seen_as(tuple(x.to_layout(pairs) for x in _seen_as(before, one_each)), layout)
    first, position = _seen_as(first, layout), coordinates(layout, axis, dtypes.i32)
    return _chosen((position & 1) == 0, before, _chosen(position == 1, first, combine(before, first)))


@located
def sort(tile: Tile, axis: int = -1, *, descending: bool = False) -> Tile:
    """NaN is the largest value."""
    return topk(tile, checked_tile(tile, "sort").shape[checked_axis(axis, len(tile.shape))], axis, largest=descending)[
        0
    ]


@located
def argsort(tile: Tile, axis: int = -1, *, descending: bool = False) -> Tile:
    """The i32 positions that sort the tile. Equal values keep their order."""
    length = checked_tile(tile, "argsort").shape[checked_axis(axis, len(tile.shape))]
    return topk(tile, length, axis, largest=descending)[1]


@located
def topk(tile: Tile, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tile, Tile]:
    """The k largest or smallest values, in order, and their i32 positions. It is stable, and NaN is the largest."""
    axis, dtype = checked_axis(axis, len(checked_tile(tile, "topk").shape)), tile.dtype
    if type(k) is not int or not 1 <= k <= (length := tile.shape[axis]):
        raise ArgumentError(f"k must be a Python integer from 1 to {tile.shape[axis]}, not {k!r}")
    if tile._sample is not None:
        require_wide_indices()
    keys = tile.astype(widened(dtype))
    low, high = (-math.inf, math.inf) if dtype.is_float else _range_of(keys)
    keys = _padded(keys, axis, low if largest else high)
    # Ties go by rank. That is the position, but a NaN is sorted as infinity with a rank beyond all others.
    ranks, size = coordinates(keys, axis, dtypes.i32), keys.shape[axis]
    if dtype.is_float:
        ranks = where(ranks < length, ranks + where(isnan(keys), -size if largest else size, 0), ranks + 2 * size)
        keys = where(isnan(keys), math.inf, keys)
    keys, ranks = (_first(x, axis, k) for x in _bitonic_sort(keys, ranks, axis, largest))
    values = where((ranks < 0) | (ranks >= size), math.nan, keys) if dtype.is_float else keys
    return values.astype(dtype), ranks & size - 1


def _range_of(tile: Tile) -> tuple[int, int]:
    low = 0 if tile.dtype.is_unsigned else -(1 << tile.dtype.bits - 1)
    return low, low + (1 << tile.dtype.bits) - 1


def _bitonic_sort(keys: Tile, ranks: Tile, axis: int, descending: bool) -> _Tiles:
    layout, position = keys.layout, coordinates(keys, axis, dtypes.i32)
    for merged in range(1, layout.shape[axis].bit_length()):
        for bit in reversed(range(merged)):
            pairs = _in_pairs(layout, axis, 1 << bit)
            other_keys, other_ranks = _seen_as(_partners((keys, ranks), pairs, axis), layout)
            is_ahead = (keys > other_keys if descending else keys < other_keys) | (
                (keys == other_keys) & (ranks < other_ranks)
            )
            # Runs of 2^merged are sorted forward and backward in turns, so that the next round finds bitonic ones.
            keeps = is_ahead == ((position >> bit ^ position >> merged) & 1 == 0)
            keys, ranks = _chosen(keeps, (keys, ranks), (other_keys, other_ranks))
    return keys, ranks


def _in_pairs(layout: Distribution, axis: int, distance: int) -> Distribution:
    """With the axis split in three. The middle one tells apart two elements at that distance."""
    shape = layout.shape
    return layout.reshaped((*shape[:axis], shape[axis] // (2 * distance), 2, distance, *shape[axis + 1 :]))


def _partners(values: _Tiles, pairs: Distribution, axis: int) -> _Tiles:
    return tuple(x.to_layout(pairs) for x in _seen_as(values, pairs.flipped(axis + 1)))


def _seen_as(values: _Tiles, layout: Distribution) -> _Tiles:
    return tuple(x.reinterpret(layout) for x in values)


def _chosen(condition: Tile, if_true: _Tiles, if_false: _Tiles) -> _Tiles:
    # LLVM's VectorCombine aborts on a shuffle that takes one element from two selects of vectors.
    set_attributes(KernelFunction.current().op, {"rock.scalar_selects": True})
    return tuple(where(condition, *pair) for pair in zip(if_true, if_false, strict=True))


def _padded(tile: Tile, axis: int, value: float) -> Tile:
    """To a power of two along the axis."""
    shape = list(tile.shape)
    if not (missing := (1 << (shape[axis] - 1).bit_length()) - shape[axis]):
        return tile
    shape[axis] += missing
    padded = full(default_distribution(shape, axis, _RUN), value, tile.dtype)
    _first(padded, axis, tile.shape[axis]).assign(tile)
    return padded


def _first(tile: Tile, axis: int, count: int) -> Tile:
    return tile[(slice(None),) * axis + (slice(count),)]
