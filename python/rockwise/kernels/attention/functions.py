"""Computes the score and mask functions on one tile of scores."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from rockwise import lang as rl
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.graph.graph import working_dtype
from rockwise.graph.primitives import BITCAST, CAST, CONVERT, Bounds
from rockwise.kernels.attention.sequences import Corner, coordinates
from rockwise.kernels.evaluation import STRICTNESS
from rockwise.lang.module_builder import host_scalar
from rockwise.ops.attention.options import WORD_BITS
from rockwise.ops.attention.subgraphs import (
    ARRAY,
    BATCH,
    COORDINATE,
    HEAD,
    KEY,
    NUMBER,
    PACKED_MASK,
    QUERY,
    TABLE,
    Captured,
    Step,
    Subgraph,
)


class FunctionValues:
    """Narrow floats are held in f32. A value has length 1 along an axis of the tile on which it does not depend.

    Indices are checked only where `is_used` holds, and without it not at all. `prefetch` may bring an array to LDS.
    """

    def __init__(
        self,
        functions: Subgraph,
        corner: Corner,
        like: rl.Tile,
        is_used: Callable[[], rl.Tile] | None = None,
        prefetch: Callable[[Captured, rl.View], rl.View] = lambda _, view: view,
    ) -> None:
        self._steps, self._corner, self._like, self._is_used = functions.steps, corner, like, is_used
        self._prefetch, self._values = prefetch, dict[int, rl.Tile]()

    def compute(self, number: int, given: Mapping[Any, rl.Tile] | None = None) -> rl.Tile:
        """A tile of its own, in the layout of the scores. `given` has the tiles of the score and its gradient."""
        self._values |= {place: given[x.op] for place, x in enumerate(self._steps) if given and x.op in given}
        needed = {number}
        for place in reversed(range(number + 1)):
            needed.update(self._steps[place].inputs if place in needed and place not in self._values else ())
        # Loads come first, so that they are all in flight together.
        for place in sorted(needed - self._values.keys(), key=lambda x: (self._steps[x].op is not ARRAY, x)):
            self._values[place] = self._evaluate(self._steps[place])
        return rl.full(self._like.layout, self._values[number].to_layout(self._like.layout), self._values[number].dtype)

    def _evaluate(self, step: Step) -> rl.Tile:
        op, dtype, inputs = step.op, working_dtype(step.dtype), [self._values[x] for x in step.inputs]
        if op is NUMBER:
            return rl.full(
                self._layout((1, 1)), host_scalar(step.attrs, dtype if dtype.is_float else dtypes.i64), dtype
            )
        if op is COORDINATE:
            return self._coordinate(step.attrs, dtype)
        if op is ARRAY:
            view = self._prefetch(step.attrs, captured_tile(self._corner, step.attrs, self._like.shape))
            return rl.load(view, layout=self._layout(view.shape)).astype(dtype)
        if op is PACKED_MASK:
            return self._unpacked(step.attrs)
        if op is TABLE:
            return self._look_up(step.attrs, inputs[0]).astype(dtype)
        if op is CONVERT or op is CAST:
            return (inputs[0].astype(step.dtype) if op is CAST else inputs[0]).astype(dtype)
        if op is BITCAST:
            return rl.bitcast(inputs[0].astype(self._steps[step.inputs[0]].dtype), step.dtype).astype(dtype)
        layout = self._layout([max(tile.shape[axis] for tile in inputs) for axis in range(2)])
        return op.emit([tile.to_layout(layout) for tile in inputs], dtype, step.attrs)

    def _layout(self, shape: Any) -> Any:
        return self._like.layout.broadcast_from(shape)

    def _coordinate(self, axis: int, dtype: DType) -> rl.Tile:
        start, tile_axis = _origin(self._corner)[axis], {_axis_of_rows(self._corner): 0, KEY: 1}.get(axis)
        if tile_axis is None:
            return rl.full(self._layout((1, 1)), start, dtype)
        return (coordinates(self._like, tile_axis) + start).astype(dtype)

    def _unpacked(self, mask: Captured) -> rl.Tile:
        (rows, columns), (batch, head, query, key) = self._like.shape, _origin(self._corner)
        words, run = self._corner.sequence.builder.operand(mask.name), min(columns, WORD_BITS)
        words = words[batch if mask.varies[BATCH] else 0, head if mask.varies[HEAD] else 0].T
        view = words.tile((query, key // WORD_BITS), (rows, columns // run))
        view = view[:1] if self._corner.sequence.spec.is_grouped else view
        return unpacked(view, self._like, key % WORD_BITS * (run < WORD_BITS))

    def _look_up(self, table: Captured, indices: rl.Tile) -> rl.Tile:
        view, origin, shape = _window(self._corner, table, self._like.shape)
        strict = STRICTNESS[table.bounds if self._is_used and table.bounds else Bounds.FILL]
        indices = rl.where(self._is_used(), indices, 0) if self._is_used and strict else indices
        layout = self._layout([max(pair) for pair in zip(shape, indices.shape, strict=True)])
        by_index = view[tuple(origin[:2])].permute(2, 0, 1)
        return rl.gather(by_index, indices.to_layout(layout), origin[2:], shape, strict=strict, layout=layout)


def unpacked(words: rl.View, like: rl.Tile, skipped: Any = 0) -> rl.Tile:
    """A flag for each element of `like`. A word has those of a run of keys, above so many `skipped` bits."""
    (rows, columns), count = like.shape, words.shape[1]
    layout, view = like.layout.reshaped((rows, count, columns // count)), words.reshape(*words.shape, 1)
    bits = rl.coordinates(layout, 2, dtypes.i32)
    # Counted from a thread's first, the places of its bits are constants.
    first = bits.registers([0] * layout.registers).reinterpret(layout)
    own = rl.load(view, layout=layout.broadcast_from(view.shape)) >> (first + skipped)
    return (own & (1 << (bits - first)) != 0).reinterpret(like.layout)


def captured_tile(corner: Corner, array: Captured, shape: tuple[int, ...]) -> rl.View:
    """Its part for a tile of scores."""
    view, origin, sizes = _window(corner, array, shape)
    return view.tile(origin, sizes)


def _window(corner: Corner, array: Captured, shape: tuple[int, ...]) -> tuple[rl.View, list[Any], list[int]]:
    """With the axes of the tile third and fourth."""
    view, rows = corner.sequence.builder.operand(array.name), _axis_of_rows(corner)
    order = BATCH, HEAD + QUERY - rows, rows, KEY
    origin = [_origin(corner)[axis] if array.varies[axis] else 0 for axis in order]
    sizes = [size if array.varies[axis] else 1 for axis, size in zip(order[2:], shape, strict=True)]
    return view if rows == QUERY else view.permute(*order, *range(4, len(view.shape))), origin, sizes


def _axis_of_rows(corner: Corner) -> int:
    return HEAD if corner.sequence.spec.is_grouped else QUERY


def _origin(corner: Corner) -> tuple[Any, ...]:
    sequence = corner.sequence
    if sequence.spec.is_grouped:
        return sequence.batch, corner.head * sequence.queries + corner.query, 0, corner.key
    return sequence.batch, corner.head, corner.query, corner.key
