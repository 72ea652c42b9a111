"""Cuts a graph into groups that are one kernel each.

A kernel iterates over rows and columns, and its reductions run along the columns. So it can use a reduction's
result only on that result's own row. A node that is needed in any other way is *cut*: an earlier kernel stores it.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rockwise.graph.calls import Callee
from rockwise.graph.graph import Graph, Node
from rockwise.graph.indexed_nodes import IndexedNode, walk
from rockwise.graph.nodes import under_views
from rockwise.layout.strided import Indexing, StridedMap, SubAxis

_MOST_VISITS = 16  # A node that one kernel would compute in more places than this is stored instead.
_MOST_LEVELS = 4
_MOST_ACCESSES = 32  # Each access has parameters, and a kernel has room for about 4 KB.
_MOST_PARTS = 4
_SHORT_PART = 16384  # Small problems keep to the one general kernel.
_MOST_ROUNDS = 4  # Of reductions that depend on each other.


@dataclass(frozen=True)
class Destination:
    """Where a node is written: output number `index`, input number `index`, or a temporary."""

    kind: str
    index: int
    window: StridedMap | None = field(default=None, compare=False)  # For a part of that array, where it lies.


@dataclass
class Group:
    sizes: tuple[int, int] | None  # The rows and columns of its reductions, if it has any.
    length: int  # Of its flat iteration.
    writes: list[tuple[IndexedNode, Destination]]
    visits: dict[IndexedNode, list[IndexedNode] | None]
    stage: int = 0  # A group reads only what groups of earlier stages wrote.
    product: Node | None = None  # The matrix product whose epilogue the rest is.
    callee: Callee | None = None  # A whole kernel, which writes all its results and does nothing else.

    @property
    def leaves(self) -> list[IndexedNode]:
        """What it reads. A product reads its factors in an order of its own, so they have no indexing here."""
        factors = [IndexedNode(under_views(factor)[0], ()) for factor in self.product.inputs] if self.product else []
        return [x for x, operands in self.visits.items() if operands is None and x.node is not self.product] + factors


@dataclass
class Segmentation:
    groups: list[Group] = field(default_factory=list)
    cuts: dict[Node, str] = field(default_factory=dict)  # With the reason for each.


def segment(graph: Graph) -> Segmentation:
    planner = _Planner(graph)
    while True:
        groups = planner.plan()
        if (
            groups is not None
            and not planner.cut_repeated_products(groups)
            and not planner.defer_unsafe_updates(groups)
        ):
            return Segmentation(groups, planner.cuts)


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.cuts = _cuts_in_chains_of_reductions(graph)
        self.cuts |= {node: node.detail for node in graph.live_nodes() if node.operation in ("stored", "scatter")}
        self.cuts |= {node: "no work fuses into a call" for node in graph.live_nodes() if node.operation == "call"}
        self.deferred: set[Node] = set()  # Inputs that are written only once everything else is done.

    def is_leaf(self, visit: IndexedNode) -> bool:
        return visit.node in self.cuts or not visit.node.inputs or visit.node.operation == "product"

    def plan(self) -> list[Group] | None:
        """None if a new cut has outdated what was placed before it."""
        graph = self.graph
        wanted = [
            (part, Destination("output", index, window))
            for index, node in enumerate(graph.outputs)
            for part, window in self._parts_of(node)
        ]
        wanted += [(node, Destination("input", target.detail)) for target, node in graph.updates.items()]
        singles = [self._place(node, destination) for node, destination in wanted if node.size]
        stored: dict[Node, Group] = {}
        for single in singles:  # This list grows.
            for node in (leaf.node for leaf in single.leaves if leaf.node in self.cuts and leaf.node not in stored):
                stored[node] = self._place(node, Destination("temporary", node.number))
                singles.append(stored[node])
        for single in singles:
            inner = [visit for visit, operands in single.visits.items() if operands and visit != single.writes[0][0]]
            if single.product and single.writes[0][1] != Destination("temporary", single.product.number):
                inner.append(IndexedNode.whole(single.product))
            if any(visit.node in self.cuts for visit in inner):
                return None
        for single in sorted(singles, key=lambda x: (x.writes[0][1].kind != "temporary", x.writes[0][0].node.number)):
            single.stage = max(
                (stored[leaf.node].stage + 1 for leaf in single.leaves if leaf.node in stored), default=0
            )
        last = max((single.stage for single in singles), default=0) + 1
        for single in singles:
            if single.writes[0][1] in [Destination("input", target.detail) for target in self.deferred]:
                single.stage = last
        return self._merged(singles)

    def _parts_of(self, output: Node) -> Sequence[tuple[Node, StridedMap | None]]:
        """A thread can compute one element of each of some equal parts, and so share their loads and need no masks."""
        node = output
        while node.operation == "view" and node.detail == StridedMap.identity(node.inputs[0].size):
            node = node.inputs[0]
        parts = self.graph.joins.get(node, [])
        are_equal = len({part.size for part, _ in parts}) == 1 and len(parts) <= _MOST_PARTS
        are_long = all(part.size > _SHORT_PART and window.sub_axes[-1].stride == 1 for part, window in parts)
        return parts if are_equal and are_long and node not in self.cuts else [(output, None)]

    def _place(self, node: Node, destination: Destination) -> Group:
        """A group that computes this node alone."""
        if destination.kind != "temporary" and node in self.cuts:
            whole = IndexedNode.whole(node)
            return Group(None, node.size, [(whole, destination)], {whole: None})
        if node.operation == "call":
            return self._place_call(node)
        while True:
            cuts = len(self.cuts)
            if (group := self._try_to_place(node, destination)) is not None:
                self._cut_wide_expressions(group)
                self._choose_product(group)
            if len(self.cuts) == cuts:
                assert group is not None
                return group
            if destination.kind != "temporary" and node in self.cuts:
                return self._place(node, destination)

    def _place_call(self, node: Node) -> Group:
        results = dict.fromkeys([node, *node.detail.callee.called_on(self.graph, node.inputs)])
        writes = [(IndexedNode.whole(result), Destination("temporary", result.number)) for result in results]
        reads = dict.fromkeys(IndexedNode(under_views(each)[0], ()) for each in node.inputs)
        return Group(None, node.size, writes, reads, callee=node.detail.callee)

    def _try_to_place(self, node: Node, destination: Destination) -> Group | None:
        root = IndexedNode.whole(node)
        ahead = self._walk(root, lambda visit: visit.node.operation == "member")
        results = [
            visit for visit in ahead if visit.node.operation == "member" and (visit == root or not self.is_leaf(visit))
        ]
        if not results:
            return Group(None, node.size, [(root, destination)], ahead)
        anchor = max(results, key=lambda visit: visit.node.number)
        sizes = _sizes_of(anchor.node)
        if (arrangement := _arrangement(anchor, *sizes)) is None:
            self.cuts[anchor.node] = f"{node!r} uses this reduction outside its own row"
            return None
        root, own_row = (
            IndexedNode(node, (arrangement,)),
            (StridedMap.flat([SubAxis(sizes[0], 1), SubAxis(sizes[1], 0)]),),
        )

        def does_not_fit(visit: IndexedNode) -> bool:
            if visit.node.operation != "member" or (_sizes_of(visit.node), visit.indexing) == (sizes, own_row):
                return False
            reason = "along other axes" if _sizes_of(visit.node) != sizes else "outside its own row"
            self.cuts[visit.node] = f"the kernel for {node!r} needs this reduction {reason}"
            return True

        return Group(sizes, math.prod(sizes), [(root, destination)], self._walk(root, does_not_fit))

    def _cut_wide_expressions(self, group: Group) -> None:
        below: dict[IndexedNode, set[IndexedNode]] = {}  # The accesses that each visit needs.
        for visit, operands in group.visits.items():
            own = {visit} if _count_accesses({visit: operands}) else set()
            while len(found := own.union(*(below[each] for each in operands or ()))) > _MOST_ACCESSES:
                widest = max(operands or (), key=lambda each: len(below[each]))
                self.cuts[under_views(widest.node)[0]] = f"a kernel reads at most {_MOST_ACCESSES} arrays or views"
                below[widest] = {widest}
            below[visit] = found

    def _choose_product(self, group: Group) -> None:
        """A kernel can compute one product, if all else in it is pointwise on that product's own elements."""
        root = group.writes[0][0]
        products = [x for x in group.leaves if x.node.operation == "product" and (x == root or x.node not in self.cuts)]
        for visit in sorted(products, key=lambda each: -each.node.number):
            is_own = group.sizes is None and visit == IndexedNode.whole(visit.node) and visit.node.size == group.length
            if is_own and group.product is None:
                group.product = visit.node
            else:
                self.cuts[visit.node] = f"the kernel for {root.node!r} is no pointwise epilogue of this product alone"

    def cut_repeated_products(self, groups: list[Group]) -> bool:
        counts = collections.Counter(group.product for group in groups if group.product)
        repeated = [product for product, count in counts.items() if count > 1]
        self.cuts |= dict.fromkeys(repeated, "several kernels need this product")
        return bool(repeated)

    def _walk(
        self, root: IndexedNode, stops: Callable[[IndexedNode], bool]
    ) -> dict[IndexedNode, list[IndexedNode] | None]:
        counts: collections.Counter[Node] = collections.Counter()

        def is_leaf(visit: IndexedNode) -> bool:
            if self.is_leaf(visit) or stops(visit):
                return True
            counts[visit.node] += 1
            is_repeated = visit.node.operation != "view" and visit.node.shape and counts[visit.node] > _MOST_VISITS
            if visit.node.operation != "reduce" and (is_repeated or len(visit.indexing) > _MOST_LEVELS):
                self.cuts[visit.node] = "computing it wherever it is used would cost more than storing it"
            return visit.node in self.cuts

        return walk(root, is_leaf) if root.node.inputs and root.node.operation != "product" else {root: None}

    def _merged(self, singles: list[Group]) -> list[Group]:
        groups: list[Group] = []
        for single in sorted(singles, key=lambda each: (each.stage, each.sizes is None, -len(each.visits))):
            if not any(self._absorb(group, single) for group in groups if group.stage == single.stage):
                groups.append(single)
        return sorted(groups, key=lambda x: (x.stage, any(destination.kind == "input" for _, destination in x.writes)))

    def _absorb(self, group: Group, single: Group) -> bool:
        if group.callee or single.callee:
            return group.callee is single.callee
        ((root, destination),) = single.writes
        if (
            single.length != group.length
            or single.sizes not in (None, group.sizes)
            or single.product is not group.product
        ):
            return False
        if single.product:
            visits = single.visits
        elif single.sizes is None:
            # If both use some node, follow the group's order through it, so that it is computed once.
            whole = {visit.node for visit in single.visits if visit == IndexedNode.whole(visit.node)}
            shared = (
                x for x in reversed(group.visits) if x.node in whole and x.node.size == group.length and x.is_one_to_one
            )
            if (meeting := next(shared, None)) is None and group.sizes is not None:
                return False
            root = IndexedNode(root.node, meeting.indexing) if meeting else root
            is_stored = single.visits[single.writes[0][0]] is None
            visits = {root: None} if is_stored else walk(root, self.is_leaf)
        else:
            visits = single.visits
            if not _read_alike(group, single):
                return False
        if _count_accesses(group.visits | visits) + len(group.writes) >= _MOST_ACCESSES:
            return False
        group.writes.append((root, destination))
        group.visits.update(visits)
        return True

    def defer_unsafe_updates(self, groups: list[Group]) -> bool:
        """An input can be written directly only by the thread that reads that element, and only after all others."""
        found = False
        for target, value in self.graph.updates.items():
            for place, group in enumerate(groups):
                root = next(
                    (x for x, destination in group.writes if destination == Destination("input", target.detail)), None
                )
                if root is None or target in self.deferred:
                    continue
                here = all(x.indexing == root.indexing and root.is_one_to_one for x in group.leaves if x.node is target)
                later = any(leaf.node is target for other in groups[place + 1 :] for leaf in other.leaves)
                is_per_element = group.length == target.size
                if later or not (here and (is_per_element or all(leaf.node is not target for leaf in group.leaves))):
                    self.cuts[value] = f"it replaces {target!r}, which other threads still read"
                    self.deferred.add(target)
                    found = True
        return found


def _cuts_in_chains_of_reductions(graph: Graph) -> dict[Node, str]:
    """A reduction's pass may compute its input again from the start, which in a long chain is quadratic work."""
    cuts: dict[Node, str] = {}
    rounds: dict[Node, int] = {}
    for node in graph.live_nodes():
        if node.operation == "reduce" and rounds[source := node.inputs[0]] >= _MOST_ROUNDS:
            rounds[source] = 0
            while source.operation == "view":
                rounds[source := source.inputs[0]] = 0
            cuts[source] = f"it follows {_MOST_ROUNDS} rounds of reductions, which each later round would repeat"
        rounds[node] = max((rounds[each] for each in node.inputs), default=0) + (node.operation == "reduce")
    return cuts


def _count_accesses(visits: dict[IndexedNode, list[IndexedNode] | None]) -> int:
    return sum(x.node.operation != "scalar" and (y is None or x.node.operation == "pad") for x, y in visits.items())


def _sizes_of(member: Node) -> tuple[int, int]:
    rows, columns = member.inputs[0].inputs[0].shape
    return rows, columns


def _arrangement(result: IndexedNode, rows: int, columns: int) -> StridedMap | None:
    """From (row, column) to the positions of the node that `result` was reached from, such that each element is on
    the row whose result it uses."""
    level = result.indexing[0]
    if len(result.indexing) > 1 or level.is_masked:
        return None
    digits = sorted(zip(level.sub_axes, level.weights(), strict=True), key=lambda pair: -pair[0].stride)
    if not StridedMap.flat((digit for digit, _ in digits if digit.stride), level.offset).is_permutation_of(rows):
        return None
    copies = math.prod(digit.size for digit, _ in digits if not digit.stride)
    if copies not in (1, columns):
        return None
    return StridedMap.flat([*(SubAxis(digit.size, weight) for digit, weight in digits), SubAxis(columns // copies, 0)])


def _read_alike(first: Group, second: Group) -> bool:
    """Whether two groups of reductions walk their largest arrays in the same order.

    The small ones prove nothing: the rows and the columns of a square matrix each have a vector along them.
    """

    def orders(group: Group) -> set[Indexing]:
        leaves = [leaf for leaf in group.leaves if leaf.node.shape and leaf.indexing]
        largest = min(max((leaf.node.size for leaf in leaves), default=0), group.length)
        return {leaf.indexing for leaf in leaves if leaf.node.size >= largest}

    return bool(orders(first) & orders(second))
