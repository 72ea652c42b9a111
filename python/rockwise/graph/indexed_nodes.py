"""Follows a kernel's iteration down through the graph. Views vanish on the way, into the indexing of the leaves."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from rockwise.graph.graph import Node
from rockwise.graph.nodes import under_views
from rockwise.layout.strided import Indexing, StridedMap, compose


class IndexedNode(NamedTuple):
    """A node, as seen from the kernel's flat iteration index."""

    node: Node
    indexing: Indexing

    def operands(self) -> list[IndexedNode]:
        node, indexing = self
        match node.operation:
            case "view":
                return [IndexedNode(node.inputs[0], compose(indexing, node.detail))]
            case "pad":
                return [
                    IndexedNode(node.inputs[0], compose(indexing, node.detail)),
                    IndexedNode(node.inputs[1], indexing),
                ]
            case "gather" | "scatter":  # Any element of that array may be meant, so it has no indexing.
                return [
                    IndexedNode(under_views(node.inputs[0])[0], ()),
                    *(IndexedNode(each, indexing) for each in node.inputs[1:]),
                ]
            case "after":
                return [IndexedNode(node.inputs[0], indexing), IndexedNode(node.inputs[1], ())]
            case "reduce":  # Its rows and columns are the kernel's.
                return [IndexedNode.whole(each) for each in node.inputs]
        return [IndexedNode(each, indexing) for each in node.inputs]

    @staticmethod
    def whole(node: Node) -> IndexedNode:
        return IndexedNode(node, (StridedMap.identity(node.size),))

    @property
    def is_one_to_one(self) -> bool:
        return len(self.indexing) == 1 and self.indexing[0].is_permutation_of(self.node.size)


def walk(root: IndexedNode, is_leaf: Callable[[IndexedNode], bool]) -> dict[IndexedNode, list[IndexedNode] | None]:
    """Each visit with its operands, or with None for a leaf; operands before their users. The root is never a leaf."""
    order: dict[IndexedNode, list[IndexedNode] | None] = {}
    pending = [(root, root.operands())]
    while pending:
        _, operands = pending[-1]
        missing = next((operand for operand in operands if operand not in order), None)
        if missing is None:
            order[pending.pop()[0]] = operands
        elif is_leaf(missing):
            order[missing] = None
        else:
            pending.append((missing, missing.operands()))
    return order
