"""Gathers and scatters: their nodes, and how a kernel reaches an array when one coordinate is data.

That coordinate becomes one more axis of the access. Views then compose with it as they do with the others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.graph.operands import strides_and_offset
from rockwise.graph.primitives import (
    ACCUMULATE,
    GATHER,
    OVERWRITE,
    SCATTER,
    VIEW,
    Accumulating,
    Bounds,
    Gathering,
    Scattering,
)
from rockwise.layout.strided import Indexing, StridedMap, SubAxis, compose
from rockwise.runtime.memory import row_major_strides


class Lookup(NamedTuple):
    starts: Indexing  # From the flat iteration index to the indexed node's positions, for an index of 0.
    along: SubAxis  # What the index adds to those.
    below: tuple[StridedMap, ...]  # From there to offsets in the buffer.
    elements: int  # How many are moved.
    bounds: Bounds

    @staticmethod
    def of(node: Node, indexing: Indexing, buffer: StridedMap) -> Lookup:
        """For a gather or a scatter that is visited by `indexing`."""
        indexed, axis = node.inputs[0], node.attrs.axis
        starts = StridedMap.flat(map(SubAxis, node.shape, strides_across(indexed.shape, axis)))
        along = SubAxis(indexed.shape[axis], row_major_strides(indexed.shape)[axis])
        below = (*(view.attrs for view in nodes.under_views(indexed)[1]), buffer)
        return Lookup(compose(indexing, starts), along, below, node.size, node.attrs.bounds)

    def indexing(self, arrangement: StridedMap) -> Indexing:
        """From the arrangement's axes and then the index. Each map hands the index on as its slowest sub-axis."""
        top, *rest = compose((arrangement,), *self.starts)
        weights = [math.prod(sub_axis.size for sub_axis in mapping.sub_axes) for mapping in rest]
        first, *others = (self.along._replace(stride=weight) for weight in (*weights, self.along.stride))
        lower = (
            StridedMap.flat([sub_axis, *mapping.sub_axes], mapping.offset)
            for sub_axis, mapping in zip(others, rest, strict=True)
        )
        return compose((StridedMap.of([*top.axes, [first]], top.offset), *lower), *self.below)


def strides_across(shape: tuple[int, ...], axis: int) -> list[int]:
    """Row-major ones, but with none along the axis."""
    return [0 if each == axis else stride for each, stride in enumerate(row_major_strides(shape))]


def with_length(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def along(vector: Node, axis: int, shape: Sequence[int]) -> Node:
    return nodes.broadcast(nodes.reshape(vector, with_length([1] * len(shape), axis, vector.size)), shape)


def gather(source: Node, index: Node, gathering: Gathering) -> Node:
    """The two have one shape, but for the axis."""
    if not index.size:
        return nodes.full(index.shape, 0, source.dtype)
    return nodes.add(GATHER, [source, index], index.shape, source.dtype, gathering)


def scatter(length: int, identity: float, index: Node, values: Node, scattering: Scattering) -> Node:
    """An array that starts as `identity`, and is then updated in place. It has `length` along the axis.

    It is always a new array. Kernels rely on that for AMD's native atomics, which fail on some of a caller's memory.
    """
    start = nodes.full(with_length(index.shape, scattering.axis, length), identity, values.dtype)
    array = nodes.copy(start, "a scatter updates it", is_unique=True)
    updates = nodes.add(SCATTER, [array, index, values], index.shape, array.dtype, scattering)
    return nodes.add(OVERWRITE, [array, updates], array.shape, array.dtype)


def accumulate(whole: Node, seen: Node, index: Node, values: Node, axis: int, bounds: Bounds, **how: Any) -> Node:
    """`whole`, with the values added where a gather would read `seen`. That is a view of it, with no element twice.

    `how` has the other fields of `Accumulating`.
    """
    views = []
    while seen is not whole:
        views.append((seen.shape, seen.attrs))
        seen = seen.inputs[0]
    inputs = [nodes.cast(whole, whole.dtype), index, nodes.convert(values, whole.dtype)]
    accumulating = Accumulating(axis, bounds, tuple(views[::-1]), **how)
    return nodes.add(ACCUMULATE, inputs, whole.shape, whole.dtype, accumulating)


def seen_by(accumulating: Accumulating, array: Node) -> Node:
    """An array of an accumulation's shape, as its indices see it."""
    for shape, mapping in accumulating.views:
        array = nodes.add(VIEW, [array], shape, array.dtype, mapping)
    return array


def varies(node: Node, axis: int) -> bool:
    """False only if its views repeat each element all along the axis."""
    axes = StridedMap.of([sub_axis] for sub_axis in map(SubAxis, node.shape, row_major_strides(node.shape)))
    mapping = compose((axes,), *(view.attrs for view in nodes.under_views(node)[1]))[0]
    return any(sub_axis.stride for sub_axis in mapping.axes[axis])


def without_repeats(index: Node, axis: int) -> Node:
    """It has length 1 along each other axis on which it does not vary, as the indices of whole rows do not."""
    strides = found[0] if (found := strides_and_offset(index)) else [1] * len(index.shape)
    kept = [x == axis or (strides[x] and varies(index, x)) for x in range(len(index.shape))]
    shape = [size if is_kept else 1 for size, is_kept in zip(index.shape, kept, strict=True)]
    return nodes.strided(index, shape, row_major_strides(index.shape))
