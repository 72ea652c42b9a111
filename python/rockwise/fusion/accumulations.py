"""Turns an accumulation into the nodes that compute it, with the same bits on every run.

The indices are sorted stably, so that the terms of each place form one run. A segmented scan reads the terms in that
order and sums each run. Its tiles are the pieces of a long run, so a frequent index takes no longer than others. The
last element of a run then updates its place, which no other element reads or writes.
"""

from __future__ import annotations

from rockwise.base import dtypes
from rockwise.base.symbolic import Size, fits, is_always_one
from rockwise.fusion.early_gathers import moved_earlier
from rockwise.graph import lookups, nodes
from rockwise.graph.graph import Node, working_dtype
from rockwise.graph.index_checks import checked
from rockwise.graph.lookups import with_length
from rockwise.graph.primitives import OVERWRITE, SCATTER, Bounds, Gathering, Scattering
from rockwise.graph.tensor import Tensor
from rockwise.ops import pointwise
from rockwise.ops.scans import SEGMENTED_SUM, Rows
from rockwise.ops.sorting import sorted_indices

_ADDED_ATOMICALLY = (dtypes.i32, dtypes.i64)  # Their sums do not depend on the order.


def accumulated(node: Node, is_in_place: bool) -> Node:
    """An `OVERWRITE` of its first input, or else of a copy of that."""
    (whole, index, values), (axis, bounds, _) = node.inputs, node.attrs
    array = whole
    if is_in_place:
        index, values = (_apart_from(whole, each) for each in (index, values))
    else:
        array = nodes.copy(whole, "an accumulation updates it", is_unique=True)
        array.strides = node.strides
    seen = lookups.seen_by(node, array)
    if node.dtype in _ADDED_ATOMICALLY:
        scattering = Scattering(axis, "add", bounds)
    else:
        index, sums = _sums_of_runs(index, values, axis, seen.shape[axis], bounds)
        if is_always_one((start := nodes.under_views(whole)[0]).size) and not is_in_place:
            old = nodes.reshape(start, ())
        else:
            old = lookups.gather(seen, index, Gathering(axis, Bounds.FILL))
        values = nodes.cast(pointwise.ADD.node([old, sums], sums.dtype), node.dtype)
        scattering = Scattering(axis, "set", Bounds.FILL, is_distinct=True)
    scatter = nodes.add(SCATTER, [seen, index, values], index.shape, node.dtype, scattering)
    return nodes.add(OVERWRITE, [array, scatter], node.shape, node.dtype)


def _apart_from(array: Node, operand: Node) -> Node:
    source, views = nodes.under_views(operand)
    return nodes.with_views(nodes.copy(source, "it is added to itself"), views) if source is array else operand


def _sums_of_runs(index: Node, values: Node, axis: int, length: Size, bounds: Bounds) -> tuple[Node, Node]:
    """Indices and sums. All of the indices but the last of each run are out of range."""
    wide = working_dtype(values.dtype) if values.dtype.is_float else dtypes.i32
    places = _places(lookups.without_repeats(index, axis), length, bounds)
    if is_always_one(index.shape[axis]):
        return nodes.broadcast(places, index.shape), nodes.convert(values, wide)
    places, order = sorted_indices(places, axis, length)
    if lookups.varies(values, axis):
        values = moved_earlier(
            lookups.gather(values, nodes.broadcast(order, index.shape), Gathering(axis, Bounds.FILL))
        )
    rows = Rows(nodes.convert(values, wide), axis)
    keys = nodes.as_rows(nodes.broadcast(places, index.shape), [axis])
    sums = rows.apply(SEGMENTED_SUM, [rows.matrix, keys], rows.length, False)[0]
    back = with_length([0] * len(index.shape), axis, -1)
    end = nodes.size_as_scalar(length, places.dtype)
    following = nodes.place(places, back, nodes.broadcast(end, places.shape))
    return nodes.broadcast(pointwise.where(Tensor(places) == Tensor(following), end, places).node, index.shape), sums


def _places(index: Node, length: Size, bounds: Bounds) -> Node:
    """None is negative, and `length` stands for all that are out of range."""
    wide = Tensor(nodes.convert(index if bounds is Bounds.FILL else checked(index, length, bounds), dtypes.i64))
    end = Tensor(nodes.size_as_scalar(length))
    if bounds is not Bounds.RAISE_IF_NEGATIVE:
        wide = pointwise.where(wide < 0, wide + end, wide)
    if bounds is Bounds.FILL:
        wide = pointwise.where((wide >= 0) & (wide < end), wide, end)
    return nodes.convert(wide.node, dtypes.i32 if fits(length, 2**31 - 1) else dtypes.i64)
