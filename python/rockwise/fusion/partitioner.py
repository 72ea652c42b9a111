"""Cuts a whole graph into groups that are one kernel each.

1. Some nodes have to be in memory: results, updates, and the operands of matmuls, gathers and opaque calls.
2. Each matmul takes an epilogue, and perhaps computes one operand itself, in a prologue.
3. From the end of the program, each stored node gets a kernel that computes it from memory. On the way a node is
   stored if several kernels need it and computing it in each would cost more, or if no kernel could compute it there.
4. Neighbouring kernels are merged while the cost falls. Last, a reduction may join the matmul whose result it reads.

Each decision looks only at its surroundings, so the work is linear, and equal layers get equal kernels.
"""

from __future__ import annotations

import dataclasses
import heapq
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rockwise.base.symbolic import example
from rockwise.fusion.arrangement import MOST_ACCESSES, Cuts, arrange, count_accesses
from rockwise.fusion.broadcast_work import broadcast_work
from rockwise.fusion.costs import is_worth_storing
from rockwise.fusion.epilogues import Epilogue, EpilogueChooser
from rockwise.fusion.merging import MOST_NODES, MOST_ROUNDS, merged
from rockwise.fusion.prologues import candidates, prologue_of
from rockwise.fusion.rewrites import reads_operands_from_memory
from rockwise.graph.graph import Graph, Node, users_of
from rockwise.graph.groups import Group, Store
from rockwise.graph.nodes import under_views
from rockwise.graph.op import ALONG_ROWS, Kind
from rockwise.graph.opaque import HOST_CALL, RESULT
from rockwise.graph.operands import strides_and_offset, strides_in_memory
from rockwise.graph.primitives import CAST, COPY, GATHER, INPUT, MEMBER, OVERWRITE, SCATTER, VIEW
from rockwise.layout.strided import StridedMap
from rockwise.ops.kernel_calls import KERNEL_CALL
from rockwise.targets.archs import Arch

_MOST_PARTS = 4
_SHORT_PART = 16384  # Small problems keep to the one general kernel.


@dataclass(frozen=True)
class Partition:
    groups: list[Group]  # In the order in which they run.
    stored: Cuts
    renamed: dict[Node, Node]  # The copies that need no kernel, because an opaque call writes its result there.


def partition(graph: Graph, arch: Arch) -> Partition:
    """For a graph that `rewrites.prepared` gave."""
    partitioner = _Partitioner(graph)
    groups = partitioner.groups()
    groups = merged(groups, partitioner.stored, partitioner.required, partitioner.renamed, arch)
    return Partition(groups, partitioner.stored, partitioner.renamed)


class _Partitioner:
    def __init__(self, graph: Graph) -> None:
        self._joins, self._nodes = graph.joins, graph.live_nodes()
        self._users = users_of(self._nodes)
        self.stored = _required_in_memory(self._nodes)
        self.required, self.renamed = set(self.stored), self._copies_of_results()
        overwritten_at = {node.inputs[0]: node.number for node in self._nodes if node.op is OVERWRITE}
        self._deadlines = self._find_deadlines(overwritten_at)
        self._epilogues: dict[Node, Epilogue] = {}  # By the last node that each stores.
        chooser = EpilogueChooser(self._users, self.stored, overwritten_at)
        for matmul in (node for node in reversed(self._nodes) if node.kind is Kind.CONTRACTION):
            epilogue = chooser.choose(matmul)
            self._epilogues[epilogue.stores[-1]] = epilogue
            for node in epilogue.stores:
                self.stored.setdefault(node, "it ends the epilogue of a matmul")
        self._in_epilogues = {node for epilogue in self._epilogues.values() for node in epilogue.members}
        self._cut_chains_of_reductions()

    def groups(self) -> list[Group]:
        groups, placed = list[Group](), set(self.renamed)
        for node in reversed(self._nodes):
            if reads_operands_from_memory(node) and node.kind is Kind.OPAQUE:
                groups.append(Group(None, 0, [], {}, node))
            elif node in self._epilogues and (group := self._place_epilogue(self._epilogues[node])):
                groups.append(self._with_prologue(group, self._epilogues[node].stores[-1]))
                placed.update(self._epilogues[node].stores)
            elif node in self.stored and node not in placed and node.op is not RESULT:
                groups += [self._place(store) for store in self._stores_of(node)[::-1] if store.value.size]
        return groups[::-1]

    def _copies_of_results(self) -> dict[Node, Node]:
        renamed: dict[Node, Node] = {}
        for copy in (node for node in self._nodes if node.op is COPY):
            result = under_views(copy.inputs[0])[0]
            if result.op is not RESULT or result.inputs[0].op is HOST_CALL or result in renamed.values():
                continue
            wanted = tuple(0 if size == 1 else x for size, x in zip(copy.shape, strides_in_memory(copy), strict=True))
            is_written = any(user.kind is Kind.SCATTER or user.op is KERNEL_CALL for user in self._users[copy])
            if copy.size == result.size and strides_and_offset(copy.inputs[0]) == (wanted, 0) and not is_written:
                renamed[copy] = result
        return renamed

    def _find_deadlines(self, in_memory: dict[Node, int]) -> dict[Node, int]:
        """For each node that is computed from memory that will be overwritten, the number of the node that does so."""
        deadlines: dict[Node, int] = {}
        for node in self._nodes if in_memory else ():
            found = (in_memory.get(x) if x.op is INPUT or x in self.stored else deadlines.get(x) for x in node.inputs)
            if earliest := min(filter(None, found), default=None):
                deadlines[node] = earliest
        return deadlines

    def _cut_chains_of_reductions(self) -> None:
        """A reduction's pass may compute its input again from the start, which in a long chain is quadratic work."""
        rounds: dict[Node, int] = {}
        for node in self._nodes:
            if node.kind is Kind.REDUCTION and rounds[source := node.inputs[0]] >= MOST_ROUNDS:
                rounds[source] = 0
                while source.op is VIEW:
                    rounds[source := source.inputs[0]] = 0
                self.stored[source] = (
                    f"it follows {MOST_ROUNDS} rounds of reductions, which each later one would repeat"
                )
            below = max((rounds[each] for each in node.inputs), default=0) + (node.kind is Kind.REDUCTION)
            rounds[node] = 0 if node in self.stored or node.kind in (Kind.CONTRACTION, Kind.SCAN) else below

    def _stores_of(self, node: Node) -> list[Store]:
        if node.op is OVERWRITE:
            value = node.inputs[1]
            if value.kind is Kind.OPAQUE and value.op is not RESULT:
                return []
            is_whole = node.attrs is None and value.op is not SCATTER
            return [Store(node, node) if is_whole else Store(node, value, node.attrs)]
        return [Store(node, part, window) for part, window in self._equal_parts(node)] or [Store(node, node)]

    def _equal_parts(self, stored: Node) -> Sequence[tuple[Node, StridedMap]]:
        """A thread can compute one element of each part of a join, and so share their loads and need no masks."""
        node = stored
        while node not in self._joins and node.op in (COPY, CAST, VIEW):
            source = node.inputs[0]
            is_reshape = source.size == node.size and (
                node.op is not VIEW or node.attrs == StridedMap.identity(node.size)
            )
            if not is_reshape or source.dtype is not node.dtype or source in self.stored:
                return ()
            node = source
        parts = self._joins.get(node, [])
        are_equal = len({part.size for part, _ in parts}) == 1 and len(parts) <= _MOST_PARTS
        are_long = all(example(part.size) > _SHORT_PART and window.sub_axes[-1].stride == 1 for part, window in parts)
        return parts if are_equal and are_long else ()

    def _arranged(self, stores: Sequence[Store], matmul: Node | None = None) -> Group | Cuts:
        result = arrange(stores, self.stored, matmul, may_reduce=matmul is None)
        return (broadcast_work(result) or result) if isinstance(result, Group) else result

    def _place(self, store: Store) -> Group:
        while True:
            self._store_shared_nodes([store.array], store.array.number)
            if isinstance(result := self._arranged([store]), Group):
                return result
            assert result.keys() - self.stored.keys(), result
            self.stored |= {node: reason for node, reason in result.items() if node not in self.stored}

    def _place_epilogue(self, epilogue: Epilogue) -> Group | None:
        """None if it does not fit one kernel after all. The matmul then stores its own result."""
        matmul = epilogue.members[0]
        stores = [store for node in epilogue.stores for store in self._stores_in_epilogue(node)]
        while True:
            self._store_shared_nodes(epilogue.members, epilogue.stores[-1].number)
            result = self._arranged(stores, matmul)
            if isinstance(result, Group) and count_accesses(result.operands) + len(stores) <= MOST_ACCESSES + 1:
                return result
            if isinstance(result, Group) or not result or any(self._follows(x, epilogue) for x in result):
                self.stored.setdefault(matmul, "the work that follows this matmul does not fit its kernel")
                self._epilogues[matmul] = Epilogue([matmul], [matmul])
                return None
            self.stored |= result

    def _with_prologue(self, group: Group, last: Node) -> Group:
        assert group.anchor is not None
        for position in candidates(group.anchor, self._users):
            source = under_views(group.anchor.inputs[position])[0]
            if source in self._in_epilogues or self._deadlines.get(source, math.inf) <= last.number:
                continue
            if prologue := prologue_of(group.anchor, position, self._place(Store(source, source))):
                del self.stored[source]
                return dataclasses.replace(group, prologue=prologue)
        return group

    def _stores_in_epilogue(self, node: Node) -> list[Store]:
        return self._stores_of(node) if node.op is OVERWRITE else [Store(node, node)]

    def _follows(self, node: Node, epilogue: Epilogue) -> bool:
        return under_views(node)[0] in epilogue.members or node in self.stored

    def _store_shared_nodes(self, roots: Collection[Node], position: int) -> None:
        """Goes down from the roots, latest first, so that all the users of a node have been seen before it."""
        inside, repeated, seen = set(roots), set[Node](), set(roots)
        pending = [(-node.number, node) for node in roots]
        heapq.heapify(pending)
        while pending:
            node = heapq.heappop(pending)[1]
            if node not in roots:
                if node in self.stored or node.kind is Kind.SOURCE:
                    continue
                is_shared = any(user not in inside or user in repeated for user in self._users[node])
                if node.op is MEMBER:  # A reduction is computed whole.
                    is_shared |= any(
                        x not in seen or x in self.stored for x in self._users[node.inputs[0]] if x not in roots
                    )
                if reason := self._reason_to_store(node, is_shared, position, len(inside)):
                    self.stored[node] = reason
                    continue
                inside.add(node)
                repeated |= {node} if is_shared else set()
            for each in set(node.inputs) - seen:
                seen.add(each)
                heapq.heappush(pending, (-each.number, each))

    def _reason_to_store(self, node: Node, is_shared: bool, position: int, count: int) -> str | None:
        if node.op is VIEW or node.kind in (*ALONG_ROWS, Kind.SCATTER):
            return None
        if node.number < self._deadlines.get(node, position) < position:
            return "it reads an array that is updated before it is needed"
        if count > MOST_NODES:
            return f"a kernel computes at most {MOST_NODES} nodes"
        if is_shared and is_worth_storing(node, self.stored):
            return "several kernels need it, and computing it in each would cost more"
        return None


def _required_in_memory(nodes: Sequence[Node]) -> Cuts:
    stored: Cuts = {}
    for node in nodes:
        if node.op is COPY:
            stored[node] = node.attrs.reason
        elif node.op is OVERWRITE or node.op is RESULT:
            stored[node] = "it is an update in place" if node.op is OVERWRITE else "no work fuses into a call"
        operands = node.inputs if reads_operands_from_memory(node) else node.inputs[:1] if node.op is GATHER else ()
        for source, _ in map(under_views, operands):
            if source.op is not INPUT:
                stored.setdefault(source, f"{node.op} reads it from memory")
    return stored
