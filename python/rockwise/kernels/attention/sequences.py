"""Where one sequence lies in the arrays, and which keys its queries may see by their positions alone."""

from __future__ import annotations

from collections.abc import Sequence as Items
from typing import Any, NamedTuple

from rockwise import lang as rl
from rockwise.kernels.attention.config import SequenceSpec
from rockwise.lang.module_builder import ModuleBuilder


class Corner(NamedTuple):
    """Where a tile of scores starts. Positions count from the start of the sequence."""

    sequence: Sequence
    head: Any
    query: Any
    key: Any


def longest(builder: ModuleBuilder, spec: SequenceSpec) -> list[Any]:
    """The most queries and the most keys that a sequence can have."""
    return [builder.size(name) for name in spec.size_names]


class Sequence:
    """Query i sees the keys from i + `lower` up to i + `diagonal`."""

    def __init__(self, builder: ModuleBuilder, spec: SequenceSpec, batch: Any) -> None:
        self.builder, self.spec, self.batch = builder, spec, batch
        self.queries, self.keys = longest(builder, spec)
        self._first_query = self._first_key = None
        if spec.lengths:
            lengths = builder.operand("lengths")
            *others, keys = (rl.load_scalar(lengths, batch, x).maximum(0) for x in range(lengths.shape[1]))
            self.keys = keys.minimum(self.keys)  # Nothing here relies on the checks that the lengths have passed.
            if others:
                self._first_query, self.queries, self._first_key = others[0], others[1].minimum(self.queries), others[2]
        self.diagonal, self.lower = builder.scalar("diagonal"), builder.scalar("lower") if spec.has_window else None
        if spec.is_bottom_right:
            shift = self.keys - (1 if spec.is_grouped else self.queries)
            self.diagonal, self.lower = self.diagonal + shift, self.lower if self.lower is None else self.lower + shift

    def keys_seen_by(self, query: Any) -> Any:
        """The end of those keys."""
        return rl.maximum(rl.minimum(query + (self.diagonal + 1), self.keys), 0)

    def first_query_to_see(self, key: Any) -> Any:
        return rl.maximum(key - self.diagonal, 0)

    def in_band(self, like: rl.Tile, corner: Corner) -> rl.Tile:
        """For a tile of scores. Queries past the end are not told apart."""
        columns, queries = rl.coordinates(like, 1), coordinates(like, 0)
        queries = rl.full(queries, 0) if self.spec.is_grouped else queries + corner.query
        # Counted from a thread's first, they are constants and need no registers.
        seen = self.keys_seen_by(queries) - corner.key
        first, first_of_row = (
            columns.registers([0] * x.layout.registers).reinterpret(x.layout) for x in (columns, seen)
        )
        inside = columns - first < seen - first_of_row
        if self.lower is None:
            return inside
        return inside & (columns - first >= queries + (self.lower - corner.key) - first_of_row)

    def has_queries(self, like: rl.Tile, corner: Corner) -> rl.Tile:
        """A column that is false for the rows past the end."""
        return coordinates(like, 0) < self.queries - corner.query

    def of_queries(
        self, array: rl.View, origin: Items[Any], shape: Items[int], *, axis: int = 2, is_masked: bool = True
    ) -> rl.View:
        """A tile of an array that has the queries along this axis. `origin` lacks the batch.

        Unless it `is_masked`, it may reach into the next sequence, and TMA can serve it.
        """
        if self._first_query is None:
            return array.tile((self.batch, *origin), shape)
        return _in_span(array, [0, *origin], shape, axis, self._first_query, self.queries if is_masked else None)

    def of_keys(
        self, array: rl.View, head: Any, key: Any, shape: Items[int], *, column: Any = 0, is_masked: bool = True
    ) -> rl.View:
        """The same for an array like k. What lies past the sequence's end may hold NaN."""
        if self.spec.page_size:
            return self._in_pages(array, head, key, column, shape, is_masked)
        if self._first_key is not None:
            return _in_span(array, [0, head, key, column], shape, 2, self._first_key, self.keys if is_masked else None)
        if self.spec.lengths and is_masked:
            array = array[:, :, : self.keys]
        return array.tile((self.batch, head, key, column), shape)

    def _in_pages(
        self, array: rl.View, head: Any, key: Any, column: Any, shape: Items[int], is_masked: bool
    ) -> rl.View:
        table, size, key = self.builder.operand("page_table"), self.spec.page_size, rl.maximum(key, 0)
        if size % shape[0] == 0:
            page = array[rl.load_scalar(table, self.batch, key // size), head]
            return (page[: self.keys - key // size * size] if is_masked else page).tile((key % size, column), shape)
        (pages, _, _, width), entries = array.shape, table.shape[1]
        pages_of_keys = table[self.batch].reshape(entries, 1).broadcast_to((entries, size)).reshape(entries * size)
        numbers = rl.load(pages_of_keys.tile((key,), shape[:1]))
        keys = rl.coordinates(numbers, 0) + key
        rows = rl.where(keys < self.keys, numbers.astype(keys.dtype) * size + keys % size, pages * size)
        return array[:, head].reshape(pages * size, width).take(rows).tile((0, column), shape)


def _in_span(array: rl.View, origin: list[Any], shape: Items[int], axis: int, start: Any, length: Any) -> rl.View:
    if length is not None:
        return array[(*[slice(None)] * axis, slice(start, start + length))].tile(origin, shape)
    return array.tile([x + start if place == axis else x for place, x in enumerate(origin)], shape)


def coordinates(tile: rl.Tile, axis: int, dtype: Any = None) -> rl.Tile:
    """With length 1 along the other axis."""
    return rl.coordinates(tile.layout.reduced(1 - axis), axis, dtype)
