"""Turns an accumulation into the nodes that compute it, with the same bits on every run.

The indices are sorted stably, so that the terms of each place form one run. A segmented scan reads the terms in that
order and reduces each run. Its tiles are the pieces of a long run, so a frequent index takes no longer than others.
The last element of a run then updates its place, which no other element reads or writes.
"""

from __future__ import annotations

from rockwise.base import dtypes
from rockwise.base.symbolic import is_always_one
from rockwise.fusion.early_gathers import moved_earlier
from rockwise.graph import lookups, nodes
from rockwise.graph.graph import Node, working_dtype
from rockwise.graph.primitives import OVERWRITE, SCATTER, Accumulating, Bounds, Gathering, Scattering
from rockwise.graph.tensor import Tensor
from rockwise.ops import pointwise
from rockwise.ops.runs import Runs, runs_of
from rockwise.ops.scans import SEGMENTED_MAX, SEGMENTED_MIN, SEGMENTED_SUM, Rows, Scan, widened

_ADDED_ATOMICALLY = (dtypes.i32, dtypes.i64)  # Their sums do not depend on the order.
# For each method, what reduces a run, and what combines that with the old element.
_METHODS = {
    "sum": (SEGMENTED_SUM, pointwise.add),
    "mean": (SEGMENTED_SUM, pointwise.add),
    "amax": (SEGMENTED_MAX, pointwise.maximum),
    "amin": (SEGMENTED_MIN, pointwise.minimum),
}


def accumulated(node: Node, is_in_place: bool) -> Node:
    """An `OVERWRITE` of its first input, or else of a copy of that."""
    (whole, index, values), (axis, bounds, _, method, includes_self) = node.inputs, node.attrs
    array = whole
    if is_in_place:
        index, values = (_apart_from(whole, each) for each in (index, values))
    else:
        array = nodes.copy(whole, "an accumulation updates it", is_unique=True)
        array.strides = node.strides
    seen = lookups.seen_by(node, array)
    if node.dtype in _ADDED_ATOMICALLY and method == "sum" and includes_self:
        scattering = Scattering(axis, "add", bounds)
    else:
        runs = runs_of(index, axis, seen.shape[axis], bounds)
        if is_always_one((start := nodes.under_views(whole)[0]).size) and not is_in_place:
            old = nodes.reshape(start, ())
        else:
            old = lookups.gather(seen, runs.ends, Gathering(axis, Bounds.FILL))
        index, values = runs.ends, nodes.cast(_new_elements(old, values, runs, node.attrs), node.dtype)
        scattering = Scattering(axis, "set", Bounds.FILL, is_distinct=True)
    scatter = nodes.add(SCATTER, [seen, index, values], index.shape, node.dtype, scattering)
    return nodes.add(OVERWRITE, [array, scatter], node.shape, node.dtype)


def _apart_from(array: Node, operand: Node) -> Node:
    source, views = nodes.under_views(operand)
    return nodes.with_views(nodes.copy(source, "it is added to itself"), views) if source is array else operand


def _new_elements(old: Node, values: Node, runs: Runs, how: Accumulating) -> Node:
    """The last of each run is what its place becomes."""
    axis, dtype = how.axis, values.dtype
    if runs.order is not None and lookups.varies(values, axis):
        values = moved_earlier(lookups.gather(values, runs.order, Gathering(axis, Bounds.FILL)))
    if how.method == "last":
        return values
    (scan, combine), wide = _METHODS[how.method], working_dtype(dtype) if dtype.is_float else widened(dtype)
    result = _along_runs(scan, nodes.convert(values, wide), runs.places, axis)
    if how.includes_self:
        result = combine(nodes.convert(old, wide), result)
    if how.method != "mean":
        return result.node
    places = lookups.without_repeats(runs.places, axis)
    counts = _along_runs(SEGMENTED_SUM, nodes.full(places.shape, 1, dtypes.i32), places, axis) + int(how.includes_self)
    return (result / counts if dtype.is_float else result.astype(dtype) // counts).node


def _along_runs(scan: Scan, values: Node, places: Node, axis: int) -> Tensor:
    if is_always_one(values.shape[axis]):
        return Tensor(values)
    rows = Rows(values, axis)
    return Tensor(rows.apply(scan, [rows.matrix, nodes.as_rows(places, [axis])], rows.length, False)[0])
