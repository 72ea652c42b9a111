"""Follows a kernel's iteration down through the graph. Views vanish on the way, into the indexing of the leaves."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from rockwise.graph.graph import Node
from rockwise.graph.nodes import under_views
from rockwise.graph.op import ALONG_ROWS, Kind
from rockwise.graph.primitives import GATHER, OVERWRITE, PAD, SCATTER, VIEW
from rockwise.layout.strided import Indexing, StridedMap, compose


class IndexedNode(NamedTuple):
    """A node, as seen from the kernel's flat iteration index."""

    node: Node
    indexing: Indexing

    def operands(self) -> list[IndexedNode]:
        node, indexing = self
        if node.op is VIEW or node.op is PAD:
            background = [IndexedNode(each, indexing) for each in node.inputs[1:]]
            return [IndexedNode(node.inputs[0], compose(indexing, node.attrs)), *background]
        if node.op is GATHER or node.op is SCATTER:  # Any element of that array may be meant, so it has no indexing.
            array = IndexedNode(under_views(node.inputs[0])[0], ())
            return [array, *(IndexedNode(each, indexing) for each in node.inputs[1:])]
        if node.op is OVERWRITE:
            return [IndexedNode(node.inputs[1], indexing)]
        if node.kind in ALONG_ROWS:
            return [IndexedNode.whole(each) for each in node.inputs]
        return [IndexedNode(each, indexing) for each in node.inputs if node.kind is Kind.POINTWISE]

    @staticmethod
    def whole(node: Node) -> IndexedNode:
        return IndexedNode(node, (StridedMap.identity(node.size),))

    @property
    def is_one_to_one(self) -> bool:
        return len(self.indexing) == 1 and self.indexing[0].is_permutation_of(self.node.size)


def walk(
    root: IndexedNode, is_load: Callable[[IndexedNode], bool], found: dict[IndexedNode, list[IndexedNode] | None]
) -> None:
    """Adds all that the root needs to `found`, each with its operands or with None for a load, and operands first."""
    pending = [(root, [root])]
    while pending:
        missing = next((operand for operand in pending[-1][1] if operand not in found), None)
        if missing is None:
            found.setdefault(*pending.pop())
        elif is_load(missing):
            found[missing] = None
        else:
            pending.append((missing, missing.operands()))
