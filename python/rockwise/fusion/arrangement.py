"""Works out one kernel for some stores: its iteration, and what it computes and loads at each index.

A kernel iterates over rows and columns, and its reductions run along the columns. So it can use a reduction's result
only on that result's own row. In place of reductions it may have one scan or sort, whose results it can use only at
their own places. A node that it cannot compute is a *cut*: an earlier kernel has to store it.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TypeAlias, cast

from rockwise.base.symbolic import Size, example
from rockwise.graph.graph import Node, reachable
from rockwise.graph.groups import Group, Store
from rockwise.graph.indexed_nodes import IndexedNode, walk
from rockwise.graph.nodes import under_views
from rockwise.graph.op import ALONG_ROWS, Kind
from rockwise.graph.primitives import INPUT, MEMBER, OVERWRITE, PAD, POSITION, SCATTER, VIEW, Contraction
from rockwise.layout.strided import StridedMap, SubAxis, compose

Cuts: TypeAlias = dict[Node, str]  # With the reason for each.
_Operands: TypeAlias = dict[IndexedNode, list[IndexedNode] | None]

MOST_ACCESSES = 32  # Each access has parameters, and a kernel has room for about 4 KB.
_MOST_PLACES = 16  # A node that one kernel would compute in more places than this is stored instead.
_MOST_MAPS = 4


def arrange(
    stores: Sequence[Store],
    stored: Container[Node],
    matmul: Node | None = None,
    sibling: Node | None = None,
    *,
    may_reduce: bool = True,
) -> Group | Cuts:
    """The cuts are empty if the stores cannot share a kernel, whatever is stored."""
    return _Arranger(stores, stored, matmul, sibling, may_reduce).arrange()


class _Arranger:
    def __init__(
        self,
        stores: Sequence[Store],
        stored: Container[Node],
        matmul: Node | None,
        sibling: Node | None,
        may_reduce: bool,
    ) -> None:
        self._may_reduce = may_reduce
        self._stores, self._stored, self._matmul, self._sibling = stores, stored, matmul, sibling
        self._own = {store.array for store in stores if store.is_whole}
        self._other_order = matmul and cast(Contraction, matmul.op).other_order(matmul)
        self._cuts: Cuts = {}
        self._operands: _Operands = {}
        self._scan: Node | None = None

    def arrange(self) -> Group | Cuts:
        ahead = {store: self._walk(IndexedNode.whole(store.value), _is_member, {}) for store in self._stores}
        anchors = {store: self._last_reduction(found) for store, found in ahead.items()}
        order = sorted(self._stores, key=lambda store: (anchors[store] is None, -len(ahead[store])))
        first = anchors[order[0]]
        sizes = None if first is None else _sizes_of(first.node)
        self._scan = None if first is None else _scan_of(first.node)
        length = order[0].value.size if sizes is None else math.prod(sizes)
        writes = []
        for store in order:
            if (anchor := anchors[store]) is not None:
                root = self._along_rows(store, anchor, sizes)
            else:
                root = self._beside_the_others(store, ahead[store], length, may_stand_apart=sizes is None)
            if root is None:
                return self._cuts
            self._walk(root, lambda each, root=root: self._does_not_fit(each, root.node, sizes), self._operands)  # type: ignore[misc]
            writes.append((root, store))
        if self._other_order and any(x.node is self._matmul and x != IndexedNode.whole(x.node) for x in self._operands):
            return {}
        group = Group(sizes, length, writes, self._operands, self._matmul, self._sibling)
        if not self._cuts:
            self._cut_wide_expressions()
        for root, store in writes if not self._cuts else ():
            self._cut_unsafe_update(group, root, store)
        return self._cuts or ({} if group.needs & group.written else group)

    def _is_load(self, each: IndexedNode) -> bool:
        node = each.node
        return not each.indexing or node.op is INPUT or (node in self._stored and node not in self._own)

    def _walk(self, root: IndexedNode, stops: Callable[[IndexedNode], bool], found: _Operands) -> _Operands:
        counts: collections.Counter[Node] = collections.Counter()

        def is_load(each: IndexedNode) -> bool:
            node = each.node
            if self._is_load(each) or node in self._cuts or stops(each):
                return True
            counts[node] += 1
            is_repeated = node.op is not VIEW and node.shape and counts[node] > _MOST_PLACES
            if node.kind not in (*ALONG_ROWS, Kind.SOURCE) and (is_repeated or len(each.indexing) > _MOST_MAPS):
                self._cuts[node] = "computing it wherever it is used would cost more than storing it"
            return node in self._cuts

        walk(root, is_load, found)
        return found

    def _last_reduction(self, ahead: _Operands) -> IndexedNode | None:
        results = [each for each in ahead if _is_member(each) and not self._is_load(each)]
        if not self._may_reduce:
            self._cuts |= {each.node: "the epilogue of a matmul uses it" for each in results}
            return None
        return max(results, key=lambda each: each.node.number, default=None)

    def _along_rows(self, store: Store, anchor: IndexedNode, sizes: tuple[Size, Size] | None) -> IndexedNode | None:
        if (own_sizes := _sizes_of(anchor.node)) != sizes or _scan_of(anchor.node) is not self._scan:
            return None
        if self._scan is not None:
            if (arrangement := _scan_arrangement(anchor)) is None:
                self._cuts[anchor.node] = f"{store.array!r} does not use each element of this once"
                return None
        elif (arrangement := _arrangement(anchor, *own_sizes)) is None:
            self._cuts[anchor.node] = f"{store.array!r} uses this reduction outside its own row"
            return None
        return IndexedNode(store.value, (arrangement,))

    def _beside_the_others(
        self, store: Store, ahead: _Operands, length: Size, may_stand_apart: bool
    ) -> IndexedNode | None:
        """If it uses a node that the others do, it follows their order through that, which is then computed once."""
        root = IndexedNode.whole(store.value)
        if store.value.size != length or (self._scan is not None and self._scan.size != length):
            return None
        if self._matmul and self._other_order and IndexedNode(self._matmul, (self._other_order,)) in ahead:
            return IndexedNode(store.value, (self._other_order.inverse(),))
        whole = {each.node for each in ahead if each.node.size == length and each.indexing == root.indexing}
        shared = (x for x in reversed(self._operands) if x.node in whole and x.is_one_to_one)
        if not (self._matmul and may_stand_apart) and (meeting := next(shared, None)):
            return IndexedNode(store.value, meeting.indexing)
        return root if may_stand_apart else None

    def _does_not_fit(self, each: IndexedNode, root: Node, sizes: tuple[Size, Size] | None) -> bool:
        if not _is_member(each):
            return False
        if _scan_of(each.node) is not self._scan:
            self._cuts.setdefault(each.node, "a scan or a sort shares its kernel only with pointwise work")
        elif self._scan is not None:
            identity = StridedMap.identity(each.node.size)
            if compose(each.indexing, identity) != compose((_places_of(self._scan),), identity):
                self._cuts[each.node] = f"the kernel for {root!r} needs these elements in other places"
        elif sizes is None or _sizes_of(each.node) != sizes:
            self._cuts.setdefault(each.node, f"the kernel for {root!r} needs this reduction along other axes")
        elif each.indexing != (StridedMap.flat([SubAxis(sizes[0], 1), SubAxis(sizes[1], 0)]),):
            self._cuts[each.node] = f"the kernel for {root!r} needs this reduction outside its own row"
        return each.node in self._cuts

    def _cut_wide_expressions(self) -> None:
        if count_accesses(self._operands) <= MOST_ACCESSES:
            return
        below: dict[IndexedNode, set[IndexedNode]] = {}  # The accesses that each needs.
        for each, operands in self._operands.items():
            own = {each} if count_accesses({each: operands}) else set()
            while len(found := own.union(*(below[x] for x in operands or ()))) > MOST_ACCESSES:
                widest = max(operands or (), key=lambda x: len(below[x]))
                self._cuts[under_views(widest.node)[0]] = f"a kernel reads at most {MOST_ACCESSES} arrays or views"
                below[widest] = {widest}
            below[each] = found

    def _cut_unsafe_update(self, group: Group, root: IndexedNode, store: Store) -> None:
        """An element can be overwritten only by the one thread that reads it."""
        if store.array.op is not OVERWRITE:
            return
        old, value = store.array.inputs
        reads = [each for each in group.loads if each.node is old]
        if value.op is SCATTER:
            target = IndexedNode(old, ())
            readers = [each for each, operands in group.operands.items() if operands and target in operands]
            readers = [each for each in readers if not _reads_own_place(each, root)]
            is_safe = reads == [target] and readers == [root]
            values = [each for each in value.inputs[1:] if old in reachable([each], self._stored)]
        else:
            written = compose(root.indexing, *[store.window] if store.window else [])
            is_per_element = group.length == value.size and root.is_one_to_one and self._scan is None
            is_safe, values = all(is_per_element and each.indexing == written for each in reads), [value]
        if not is_safe:
            self._cuts |= dict.fromkeys(values or [store.array], f"it replaces {old!r}, which other threads still read")


def _reads_own_place(reader: IndexedNode, scatter: IndexedNode) -> bool:
    """Whether it gathers just the elements that the same threads, and no others, then write."""
    ours, theirs = reader.node, scatter.node
    is_alike = ours.inputs == theirs.inputs[:2] and reader.indexing == scatter.indexing
    return is_alike and theirs.attrs.is_distinct and ours.attrs.axis == theirs.attrs.axis


def count_accesses(operands: Mapping[IndexedNode, list[IndexedNode] | None]) -> int:
    return sum(below is None or each.node.op in (PAD, POSITION) for each, below in operands.items())


def _is_member(each: IndexedNode) -> bool:
    return each.node.op is MEMBER


def _sizes_of(member: Node) -> tuple[Size, Size]:
    rows, columns = member.inputs[0].inputs[0].shape
    return rows, columns


def _scan_of(member: Node) -> Node | None:
    return member.inputs[0] if member.inputs[0].kind is Kind.SCAN else None


def _places_of(scan: Node) -> StridedMap:
    """From (row, column) to the positions of its results. The columns that a top-k drops are padding."""
    (rows, columns), kept = scan.inputs[0].shape, scan.shape[1]
    return StridedMap.flat([SubAxis(rows, kept), SubAxis(columns, 1, (0, kept))])


def _scan_arrangement(result: IndexedNode) -> StridedMap | None:
    """From (row, column) to the positions of the node that `result` was reached from, such that each element is at the
    place whose result it uses."""
    if not result.is_one_to_one:
        return None
    arrangement, *rest = compose((_places_of(result.node.inputs[0]),), result.indexing[0].inverse())
    return None if rest else arrangement


def _arrangement(result: IndexedNode, rows: Size, columns: Size) -> StridedMap | None:
    """From (row, column) to the positions of the node that `result` was reached from, such that each element is on
    the row whose result it uses."""
    to_rows = result.indexing[0]
    if len(result.indexing) > 1 or to_rows.is_masked:
        return None
    axes = sorted(zip(to_rows.sub_axes, to_rows.weights(), strict=True), key=lambda pair: -example(pair[0].stride))
    if not StridedMap.flat((axis for axis, _ in axes if axis.stride), to_rows.offset).is_permutation_of(rows):
        return None
    copies = math.prod(axis.size for axis, _ in axes if not axis.stride)
    if copies not in (1, columns):
        return None
    return StridedMap.flat([*(SubAxis(axis.size, weight) for axis, weight in axes), SubAxis(columns // copies, 0)])
