"""A group: the part of a graph that one kernel computes."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

from rockwise.base.symbolic import Size
from rockwise.graph.graph import Node
from rockwise.graph.indexed_nodes import IndexedNode
from rockwise.graph.nodes import under_views
from rockwise.graph.op import Kind
from rockwise.graph.primitives import OVERWRITE, SCALAR, SCATTER
from rockwise.layout.strided import StridedMap, SubAxis


class Store(NamedTuple):
    """The elements of `value` go to the memory of `array`: to all of it, or to the `window`."""

    array: Node
    value: Node
    window: StridedMap | None = None

    @property
    def is_whole(self) -> bool:
        return self.window is None and self.value.op is not SCATTER


class Prologue(NamedTuple):
    """An operand that a matmul's kernel computes as it goes, and that is never stored."""

    position: int
    group: Group  # The kernel that would have stored it.
    arrangement: StridedMap  # From the operand's batch, row and column to that kernel's flat iteration index.


@dataclass(frozen=True, eq=False)
class Group:
    """A kernel iterates over rows and columns, and reduces, scans or sorts along the columns."""

    sizes: tuple[Size, Size] | None  # The rows and columns of its reductions or its scan, if it has any.
    length: Size  # Of its flat iteration.
    writes: list[tuple[IndexedNode, Store]]
    operands: dict[IndexedNode, list[IndexedNode] | None]  # Of each thing that it computes, in order. None: a load.
    anchor: Node | None = None  # The matmul whose epilogue the rest is, or the opaque call that is all there is.
    sibling: Node | None = None  # A second matmul of the same left operand.
    prologue: Prologue | None = None
    side_by_side: tuple[Group, ...] = ()  # If it is the union of matmuls that each have their own epilogue.

    @property
    def matmuls(self) -> list[Node]:
        """Or the opaque call."""
        own = [each.anchor for each in self.side_by_side] or [self.anchor, self.sibling]
        return [node for node in own if node is not None]

    @functools.cached_property
    def reduced_axis(self) -> int | None:
        """If the reductions run along the rows or the columns of its matmul, that axis of the matmul's."""
        if self.anchor is None or self.sizes is None:
            return None
        (batch, m, n), found = self.anchor.shape, [x.indexing for x in self.operands if x.node is self.anchor]
        rows, columns = SubAxis(m, n), SubAxis(n, 1)
        for axis, outer, inner in ((2, rows, columns), (1, columns, rows)):
            if found == [(StridedMap.flat([SubAxis(batch, m * n), outer, inner]),)] and self.sizes[1] == inner.size:
                return axis
        return None

    @property
    def operands_in_memory(self) -> list[Node]:
        """Of its matmuls or its call."""
        computed = self.prologue and self.prologue.position
        return [each for node in self.matmuls for position, each in enumerate(node.inputs) if position != computed]

    @functools.cached_property
    def scan(self) -> Node | None:
        """Its one scan or sort. Such a group has no reduction."""
        return next((each.node for each in self.operands if each.node.kind is Kind.SCAN), None)

    @functools.cached_property
    def after_reductions(self) -> set[IndexedNode]:
        """What it computes from the result of one of its own reductions."""
        found: set[IndexedNode] = set()
        for each, operands in self.operands.items():
            if any(x in found or x.node.kind is Kind.REDUCTION for x in operands or ()):
                found.add(each)
        return found

    @property
    def has_chained_reductions(self) -> bool:
        """Whether one of its reductions needs the result of another."""
        return any(each.node.kind is Kind.REDUCTION for each in self.after_reductions)

    @functools.cached_property
    def loads(self) -> list[IndexedNode]:
        """What it reads. Those that it reads in an order of their own have no indexing."""
        direct = [IndexedNode(under_views(each)[0], ()) for each in self.operands_in_memory]
        direct += [IndexedNode(each.node, ()) for each in self.prologue.group.loads] if self.prologue else []
        return [each for each, operands in self.operands.items() if operands is None] + direct

    @functools.cached_property
    def written(self) -> set[Node]:
        """For an opaque call, that node."""
        return {store.array for _, store in self.writes} if self.writes or not self.anchor else {self.anchor}

    @functools.cached_property
    def needs(self) -> set[Node]:
        """The stored nodes that must be complete before it runs."""
        earlier = [x.node for x in self.operands if x.node.op is SCALAR] + [store.array for _, store in self.writes]
        earlier = [node.inputs[0] for node in earlier if node.op in (SCALAR, OVERWRITE) and node.inputs]
        return {each.node for each in self.loads}.union(earlier, self.prologue.group.needs if self.prologue else ())
