"""NumPy's basic indexing, for tiles."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from rockwise.base.errors import ArgumentError


def static_slices(index: Any, shape: Sequence[int]) -> tuple[list[range], tuple[int, ...]]:
    """The positions that are kept along each axis, and the shape of the result, which has at least one axis."""
    items = list(index) if isinstance(index, tuple) else [index]
    for item in items:
        parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
        if not all(
            x is None or x is Ellipsis or (isinstance(x, numbers.Integral) and type(x) is not bool) for x in parts
        ):
            raise ArgumentError(f"a tile takes only Python integers and their slices as indices, not {item!r}")
    missing = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or items.count(Ellipsis) > 1:
        raise ArgumentError(f"too many indices for a tile of shape {tuple(shape)}")
    at = items.index(Ellipsis) if Ellipsis in items else len(items)
    items[at : at + 1] = [slice(None)] * missing
    ranges: list[range] = []
    result: list[int] = []
    for item in items:
        if item is not None:
            ranges.append(_positions(item, shape[len(ranges)]))
        if item is None or isinstance(item, slice):
            result.append(1 if item is None else len(ranges[-1]))
    return ranges, tuple(result) or (1,)


def _positions(item: Any, size: int) -> range:
    if not isinstance(item, slice):
        if not -size <= item < size:
            raise ArgumentError(f"the index {item} is out of range for an axis of length {size}")
        return range(item % size, item % size + 1)
    if item.step is not None and item.step < 1:
        raise ArgumentError(f"the slice of a tile needs a positive step, not {item.step}")
    if not (positions := range(size)[item]):
        raise ArgumentError(f"a tile cannot be empty, but {item} leaves nothing of an axis of length {size}")
    return positions
