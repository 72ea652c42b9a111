"""Follows a kernel's iteration down through the graph. Views vanish on the way, into the indexing of the leaves."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from rockwise.fusion.graph import Node
from rockwise.fusion.nodes import under_views
from rockwise.layout.strided import Indexing, Level, compose


class Visit(NamedTuple):
    """A node, as seen from the kernel's flat iteration index."""

    node: Node
    indexing: Indexing

    def operands(self) -> list[Visit]:
        node, indexing = self
        match node.operation:
            case "view":
                return [Visit(node.inputs[0], compose(indexing, node.detail))]
            case "pad":
                return [Visit(node.inputs[0], compose(indexing, node.detail)), Visit(node.inputs[1], indexing)]
            case "gather" | "scatter":  # Any element of that array may be meant, so it has no indexing.
                return [Visit(under_views(node.inputs[0])[0], ()), *(Visit(each, indexing) for each in node.inputs[1:])]
            case "after":
                return [Visit(node.inputs[0], indexing), Visit(node.inputs[1], ())]
            case "reduce":  # Its rows and columns are the kernel's.
                return [Visit.whole(each) for each in node.inputs]
        return [Visit(each, indexing) for each in node.inputs]

    @staticmethod
    def whole(node: Node) -> Visit:
        return Visit(node, (Level.identity(node.size),))

    @property
    def is_one_to_one(self) -> bool:
        return len(self.indexing) == 1 and self.indexing[0].is_permutation_of(self.node.size)


def walk(root: Visit, is_leaf: Callable[[Visit], bool]) -> dict[Visit, list[Visit] | None]:
    """Each visit with its operands, or with None for a leaf; operands before their users. The root is never a leaf."""
    order: dict[Visit, list[Visit] | None] = {}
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
