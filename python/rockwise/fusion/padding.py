"""Pads the rows of a large operand to whole vectors, such as the gradient of the logits for an odd vocabulary.

Each GEMM would otherwise repack it for itself. Here several share one copy, or the kernel that computes it pads it.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from rockwise.base.symbolic import Size, divides, example
from rockwise.fusion.costs import BYTE_SECONDS, LAUNCH_SECONDS, bytes_of
from rockwise.graph import nodes
from rockwise.graph.graph import Graph, Node, reachable
from rockwise.graph.lookups import with_length
from rockwise.graph.op import Kind
from rockwise.graph.operands import strides_and_offset, strides_in_memory
from rockwise.graph.primitives import COPY, Conversion
from rockwise.layout.expr import ceil_div
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.ops.matmul import MATMUL
from rockwise.runtime.memory import row_major_strides

_FEW_LINES = 16  # Beside so few, a GEMM reads a misaligned operand in place.


class _Use(NamedTuple):
    """The rows of the operand's source run along this axis of the operand."""

    matmul: Node
    position: int
    axis: int

    @property
    def is_along_k(self) -> bool:
        return self.axis == 2 - self.position


def with_operands_padded(graph: Graph) -> Graph:
    uses = collections.defaultdict[Node, list[_Use]](list)
    for matmul in (node for node in graph.live_nodes() if node.op is MATMUL):
        if use := _misaligned_use(matmul):
            uses[nodes.under_views(matmul.inputs[use.position])[0]].append(use)
    chosen = {x.matmul for source, found in uses.items() if _is_worth_padding(graph, source, found) for x in found}
    products = set[Node]()  # Those that are padded, and their conversions.

    def replace(node: Node, copy: Node, _: object) -> Node:
        if node in chosen and (use := _misaligned_use(copy)):  # Its operand may be a view of a padded product by now.
            copy = _padded(use)
        elif isinstance(node.op, Conversion) and (found := nodes.under_views(copy.inputs[0]))[0] in products:
            # The padding is dropped last, so that the epilogue still does the rounding.
            copy = nodes.with_views(nodes.add(node.op, found[:1], found[0].shape, node.dtype), found[1])
        else:
            return copy
        if (source := nodes.under_views(copy)[0]).size != copy.size:
            products.add(source)
        return copy

    return graph.rewritten(replace) if chosen else graph


def _misaligned_use(matmul: Node) -> _Use | None:
    """Of its larger operand, if that is made of whole rows of a row-major node."""
    position = max((0, 1), key=lambda x: bytes_of(nodes.under_views(matmul.inputs[x])[0]))
    source = nodes.under_views(operand := matmul.inputs[position])[0]
    length = source.shape[-1] if source.shape else None
    if type(length) is not int or not length % _vector(source) or example(matmul.shape[2 - position]) <= _FEW_LINES:
        return None
    if strides_in_memory(source) != row_major_strides(source.shape) or not (found := strides_and_offset(operand)):
        return None
    strides, offset = found
    for axis in (1, 2):
        others = (*strides[:axis], *strides[axis + 1 :], offset)
        if strides[axis] == 1 and operand.shape[axis] == length and all(divides(length, x) for x in others):
            return _Use(matmul, position, axis)
    return None


def _is_worth_padding(graph: Graph, source: Node, uses: Sequence[_Use]) -> bool:
    """It costs a copy of each other operand or of each result."""
    copies = sum(bytes_of(x.matmul.inputs[1 - x.position] if x.is_along_k else x.matmul) for x in uses)
    is_computed = source.kind is Kind.POINTWISE and source.op is not COPY
    roots = [*graph.outputs, *graph.effects, *graph.updates.values()]
    is_stored_anyway = not is_computed or source in reachable(roots, {x.matmul for x in uses})
    saved = bytes_of(source) * (len(uses) - is_stored_anyway)
    return 2 * (saved - copies) * BYTE_SECONDS > LAUNCH_SECONDS * len(uses)


def _padded(use: _Use) -> Node:
    matmul, position, axis = use
    source = nodes.under_views(operand := matmul.inputs[position])[0]
    length, found = source.shape[-1], strides_and_offset(operand)
    assert found is not None
    longer, operands = ceil_div(length, _vector(source)) * _vector(source), list(matmul.inputs)
    strides = [1 if x == axis else stride // length * longer for x, stride in enumerate(found[0])]
    rows, offset = _lengthened(source, len(source.shape) - 1, longer), found[1] // length * longer
    operands[position] = nodes.strided(rows, with_length(operand.shape, axis, longer), strides, offset)
    if use.is_along_k:
        operands[1 - position] = _lengthened(operands[1 - position], 1 + position, longer)
    shape = (*operands[0].shape[:2], operands[1].shape[2])
    product = nodes.add(MATMUL, operands, shape, matmul.dtype, matmul.attrs)
    return nodes.strided(product, matmul.shape, row_major_strides(shape))


def _lengthened(node: Node, axis: int, length: Size) -> Node:
    return nodes.place(node, [0] * len(node.shape), nodes.full(with_length(node.shape, axis, length), 0, node.dtype))


def _vector(node: Node) -> int:
    return CHUNK_BYTES // node.dtype.bytes
