"""Gathers and scatters: their nodes, and how a kernel reaches an array when one coordinate is data.

That coordinate becomes one more axis of the access. Views then compose with it as they do with the others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.graph.primitives import GATHER, OVERWRITE, SCATTER, Bounds, Gathering, Scattering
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


def gather(source: Node, index: Node, gathering: Gathering) -> Node:
    """The two have one shape, but for the axis."""
    if not index.size:
        return nodes.full(index.shape, 0, source.dtype)
    return nodes.add(GATHER, [source, index], index.shape, source.dtype, gathering)


def scatter(length: int, identity: float, index: Node, values: Node, scattering: Scattering) -> Node:
    """An array that starts as `identity`, and is then updated atomically. It has `length` along the axis.

    It is always a new array. Kernels rely on that for AMD's native atomics, which fail on some of a caller's memory.
    """
    start = nodes.full(with_length(index.shape, scattering.axis, length), identity, values.dtype)
    array = nodes.copy(start, "a scatter updates it", is_unique=True)
    updates = nodes.add(SCATTER, [array, index, values], index.shape, array.dtype, scattering)
    return nodes.add(OVERWRITE, [array, updates], array.shape, array.dtype)
