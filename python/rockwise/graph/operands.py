"""The two operands of a matrix product. A GEMM reads them straight from memory, as batches of strided matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rockwise.graph import nodes
from rockwise.graph.graph import Node
from rockwise.layout.strided import StridedMap, SubAxis, compose
from rockwise.runtime.memory import row_major_strides


class Factor(NamedTuple):
    source: Node  # An input, or a node that is stored.
    strides: tuple[int, ...]
    offset: int


def as_factor(node: Node, source_strides: Sequence[int] | None = None) -> Factor | None:
    """None if no strides describe the node. Its source is row-major, unless its strides are given."""
    source, views = nodes.under_views(node)
    strides = source_strides or row_major_strides(source.shape)
    found = strides_of_view(node.shape, [view.detail for view in views], source.shape, strides)
    return found and Factor(source, *found)


def strides_of_view(
    shape: tuple[int, ...], levels: Sequence[StridedMap], source_shape: Sequence[int], source_strides: Sequence[int]
) -> tuple[tuple[int, ...], int] | None:
    """With the offset. The levels come top first."""
    axes = StridedMap.of([digit] for digit in map(SubAxis, shape, row_major_strides(shape)))
    level, *rest = compose((axes,), *levels, StridedMap.flat(map(SubAxis, source_shape, source_strides)))
    if rest or any(len(digits) > 1 for digits in level.axes):
        return None
    return tuple(digits[0].stride if digits else 0 for digits in level.axes), level.offset
