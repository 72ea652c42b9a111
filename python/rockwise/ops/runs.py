"""Sorts the indices of a scatter, so that those which name one place form a run.

A place is an index that is not negative. The length of the axis stands for all that are out of range.
"""

from __future__ import annotations

from typing import NamedTuple

from rockwise.base import dtypes
from rockwise.base.errors import ArgumentError
from rockwise.base.symbolic import Size, example, fits, is_always_one
from rockwise.graph import lookups, nodes
from rockwise.graph.graph import Node
from rockwise.graph.index_checks import checked
from rockwise.graph.primitives import Accumulating, Bounds
from rockwise.graph.tensor import Tensor
from rockwise.ops import pointwise
from rockwise.ops.sorting import sorted_indices

WIDE_ROW = 16  # So many elements that share an index.
_ATOMIC_DTYPES = (dtypes.f64, dtypes.f32, dtypes.f16, dtypes.bf16, dtypes.i64, dtypes.i32)


class Runs(NamedTuple):
    """Each has the shape of the indices."""

    places: Node  # In order along the axis.
    order: Node | None  # The position that each came from. None if the axis has only one.
    ends: Node  # The places, with all but the last of each run out of range.


def suits_atomics(index: Node, values: Node, how: Accumulating) -> bool:
    """Whether an accumulation needs no runs. Rows that share an index are sorted cheaply, and then moved as vectors."""
    is_uniform = how.method == "last" and not lookups.varies(values, how.axis)
    has_rows = example(index.size) >= WIDE_ROW * example(lookups.without_repeats(index, how.axis).size)
    return (is_uniform or how.method in ("amax", "amin")) and values.dtype in _ATOMIC_DTYPES and not has_rows


def runs_of(index: Node, axis: int, length: Size, bounds: Bounds) -> Runs:
    """This checks the indices. Lines that repeat each other are sorted once."""
    if index.dtype is dtypes.u64:
        raise ArgumentError("indices must be integers that fit i64, not u64")
    places = _places(lookups.without_repeats(index, axis), length, bounds)
    if is_always_one(index.shape[axis]):
        return Runs(spread := nodes.broadcast(places, index.shape), None, spread)
    places, order = sorted_indices(places, axis, length)
    back, outside = lookups.with_length([0] * len(index.shape), axis, -1), nodes.size_as_scalar(length, places.dtype)
    following = nodes.place(places, back, nodes.broadcast(outside, places.shape))
    ends = pointwise.where(Tensor(places) == Tensor(following), outside, places).node
    return Runs(*(nodes.broadcast(each, index.shape) for each in (places, order, ends)))


def _places(index: Node, length: Size, bounds: Bounds) -> Node:
    wide = Tensor(nodes.convert(index if bounds is Bounds.FILL else checked(index, length, bounds), dtypes.i64))
    end = Tensor(nodes.size_as_scalar(length))
    if bounds is not Bounds.RAISE_IF_NEGATIVE:
        wide = pointwise.where(wide < 0, wide + end, wide)
    if bounds is Bounds.FILL:
        wide = pointwise.where((wide >= 0) & (wide < end), wide, end)
    return nodes.convert(wide.node, dtypes.i32 if fits(length, 2**31 - 1) else dtypes.i64)
