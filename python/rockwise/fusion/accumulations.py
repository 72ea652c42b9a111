"""Turns an accumulation into the nodes that compute it, with the same bits on every run.

The indices are sorted stably, so that the terms of each place form one run. A segmented scan reads the terms in that
order and sums each run. Its tiles are the pieces of a long run, so a frequent index takes no longer than others. The
last element of a run then updates its place, which no other element reads or writes.
"""

from __future__ import annotations

from rockwise.base import dtypes
from rockwise.base.symbolic import Size, is_always_one
from rockwise.fusion.early_gathers import moved_earlier
from rockwise.graph import lookups, nodes
from rockwise.graph.graph import Node, working_dtype
from rockwise.graph.primitives import OVERWRITE, SCATTER, Bounds, Gathering, Scattering
from rockwise.ops import pointwise
from rockwise.ops.runs import runs_of
from rockwise.ops.scans import SEGMENTED_SUM, Rows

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
    places, order, ends = runs_of(index, axis, length, bounds)
    if order is None:
        return ends, nodes.convert(values, wide)
    if lookups.varies(values, axis):
        values = moved_earlier(lookups.gather(values, order, Gathering(axis, Bounds.FILL)))
    rows = Rows(nodes.convert(values, wide), axis)
    return ends, rows.apply(SEGMENTED_SUM, [rows.matrix, nodes.as_rows(places, [axis])], rows.length, False)[0]
