"""The two operands of a matrix product. A GEMM reads them straight from memory, as batches of strided matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rockwise.fusion import nodes
from rockwise.fusion.graph import Node
from rockwise.layout.strided import Digit, Level, compose
from rockwise.runtime.memory import row_major_strides


class Factor(NamedTuple):
    source: Node  # An input, or a node that is stored.
    strides: tuple[int, ...]
    offset: int


def as_factor(node: Node, source_strides: Sequence[int] | None = None) -> Factor | None:
    """None if no strides describe the node. Its source is row-major, unless its strides are given."""
    source, views = nodes.under_views(node)
    memory = Level.flat(map(Digit, source.shape, source_strides or row_major_strides(source.shape)))
    axes = Level.of([digit] for digit in map(Digit, node.shape, row_major_strides(node.shape)))
    level, *rest = compose((axes,), *(view.detail for view in views), memory)
    if rest or any(len(digits) > 1 for digits in level.axes):
        return None
    return Factor(source, tuple(digits[0].stride if digits else 0 for digits in level.axes), level.offset)
