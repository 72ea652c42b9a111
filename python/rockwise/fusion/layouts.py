"""Gives a contraction its operands in the order in which it reads them, such as with the channels last.

An operand that an earlier kernel computes is stored so from the start. Only one that already lies otherwise is copied.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import cast

from rockwise.base.symbolic import Size, is_zero
from rockwise.graph import nodes
from rockwise.graph.graph import Graph, Node, users_of
from rockwise.graph.op import Kind
from rockwise.graph.operands import is_stored_as_read, strides_and_offset, strides_of_view
from rockwise.graph.primitives import Contraction
from rockwise.layout.strided import StridedMap, compose
from rockwise.layout.tiles import CHUNK_BYTES


def with_operands_laid_out(graph: Graph) -> Graph:
    wanted: dict[Node, tuple[Size, ...]] = {}
    live = graph.live_nodes()
    # A whole kernel may be slow on an array in another order, or refuse it.
    kept = {nodes.under_views(each)[0] for node in live if node.kind is Kind.OPAQUE for each in node.inputs}
    users, reordered = users_of(live), set[Node]()  # Those nodes that will not be stored row-major.
    for node in reversed(live):
        if node in wanted or node.strides or _flows_into(node, users[node], reordered):
            reordered.add(node)
        if not isinstance(node.op, Contraction):
            continue
        for position, operand in reversed(list(enumerate(node.inputs))):
            source = nodes.under_views(operand)[0]
            is_ours = is_stored_as_read(operand) and source not in kept
            follows = node in reordered and node.op.follows_its_result(position) and not source.strides
            if is_ours and (follows or needs_a_copy(node, position, operand)):
                wanted |= {source: strides} if (strides := _strides_of_source(operand)) else {}

    row_major = {x for x in live if x not in reordered and _may_avoid_a_copy(x)}

    def replace(node: Node, copy: Node, _: object) -> Node:
        copy.strides = wanted.get(node, copy.strides)
        return (node in row_major and cast(Contraction, node.op).without_copies(copy)) or copy

    return graph.rewritten(replace) if wanted or row_major else graph


def _may_avoid_a_copy(node: Node) -> bool:
    if not (isinstance(node.op, Contraction) and node.op.writes_any_order):
        return False
    return any(needs_a_copy(node, *each) for each in enumerate(node.inputs))


def _flows_into(node: Node, users: Sequence[Node], others: Container[Node]) -> bool:
    """Whether only pointwise work among these reads it, which its own kernel can do."""
    return bool(users) and all(x in others and x.kind is Kind.POINTWISE and x.shape == node.shape for x in users)


def needs_a_copy(node: Node, position: int, operand: Node) -> bool:
    """Whether the node would read this operand faster if it were row-major."""
    if not (axes := node.op.contiguous_axes(node, position) if isinstance(node.op, Contraction) else ()):
        return False
    if (found := strides_and_offset(operand)) is None:
        return True
    (strides, offset), vector = found, CHUNK_BYTES // operand.dtype.bytes
    contiguous = [axis for axis in axes if strides[axis] == 1]
    for axis in contiguous:
        if _are_multiples([operand.shape[axis], offset, *strides[:axis], *strides[axis + 1 :]], vector):
            return False
    return _are_multiples(operand.shape[-1:], vector) or not (contiguous or operand.shape[-1] == 1)


def _are_multiples(sizes: Sequence[Size], vector: int) -> bool:
    return all(size >= 0 and is_zero(size % vector) for size in sizes)


def _strides_of_source(operand: Node) -> tuple[Size, ...] | None:
    """Those with which the operand is row-major, if it only reorders its source."""
    source, views = nodes.under_views(operand)
    mapping, *rest = compose((StridedMap.identity(operand.size),), *(view.attrs for view in views))
    if rest or not mapping.is_permutation_of(source.size):
        return None
    found = strides_of_view(source.shape, [mapping.inverse()], [operand.size], [1])
    return found and found[0]
