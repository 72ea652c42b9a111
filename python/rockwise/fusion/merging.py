"""Merges neighbouring kernels, while a family accepts the result and the cost falls."""

from __future__ import annotations

import collections
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from rockwise.base.symbolic import example
from rockwise.fusion.arrangement import MOST_ACCESSES, Cuts, arrange, count_accesses
from rockwise.fusion.costs import seconds_of
from rockwise.fusion.epilogue_reductions import can_reduce, is_worth_reducing
from rockwise.fusion.pairs import can_pair, can_share_a_launch, is_worth_pairing, side_by_side
from rockwise.graph.graph import Node
from rockwise.graph.groups import Group
from rockwise.graph.indexed_nodes import IndexedNode
from rockwise.graph.op import Kind
from rockwise.graph.opaque import RESULT
from rockwise.graph.primitives import OVERWRITE
from rockwise.kernels.families import family_of
from rockwise.layout.strided import Indexing
from rockwise.targets.archs import Arch

MOST_ROUNDS = 4  # Of reductions that depend on each other.
MOST_NODES = 2048
_NEIGHBOURS = 16  # So many kernels back. A kernel that moved further would keep its arrays alive for longer.


def merged(
    groups: Sequence[Group], stored: Cuts, required: Container[Node], renamed: Mapping[Node, Node], arch: Arch
) -> list[Group]:
    """A stored node that only its own kernel then reads is taken out of `stored`, unless it is `required`."""
    merger = _Merger(groups, stored, required, renamed)
    for group in groups:
        merger.add(group, arch)
    # Only now is it known which reductions share their pass with work that needs the rows again.
    for group in [x for x in merger.groups if x.sizes and x.scan is None]:
        merger.join_a_matmul(group)
    return merger.groups


class _Merger:
    def __init__(
        self, groups: Sequence[Group], stored: Cuts, required: Container[Node], renamed: Mapping[Node, Node]
    ) -> None:
        self.groups: list[Group] = []
        self._stored, self._required, self._renamed = stored, required, renamed
        self._orders: dict[Group, tuple[set[Node], set[Node]]] = {}
        self._readers = collections.Counter(node for group in groups for node in group.needs)
        self._of_left_operand = collections.defaultdict[Node, list[Group]](list)
        for group in groups:
            if group.anchor and group.anchor.kind is Kind.CONTRACTION:
                self._of_left_operand[group.anchor.inputs[0]].append(group)

    def add(self, group: Group, arch: Arch) -> None:
        self.groups.append(group)
        position: int | None = (last := len(self.groups) - 1)
        for other in _before(last) if group.anchor else ():
            if can_share_a_launch(self.groups[other], group, arch) and self._join_matmuls(other, last):
                return
        while position is not None and self.groups[position].anchor is None:
            position = next(
                (x for other in self._partners(position) if (x := self._merge(*sorted((other, position)))) is not None),
                None,
            )

    def join_a_matmul(self, reduction: Group) -> None:
        position, read = self.groups.index(reduction), _large_arrays(reduction)
        for other in _before(position):
            if self.groups[other].written & read and can_reduce(self.groups[other], reduction):
                self._merge(other, position)
                return

    def _join_matmuls(self, earlier: int, later: int) -> bool:
        """As a pair if the second's epilogue needs the first, and otherwise side by side."""
        first, second = self.groups[earlier], self.groups[later]
        if self._depend(first, second):
            return can_pair(first, second) and self._merge(earlier, later) is not None
        twins = self._of_left_operand[second.matmuls[0].inputs[0]]
        if any(x.needs & (first.written | second.written) for x in twins):  # A pair would save more.
            return False
        group, position = side_by_side(first, second), self._meeting_place(earlier, later)
        if group is None or position is None:
            return False
        self._replace(earlier, later, group, position)
        return True

    def _partners(self, position: int) -> Iterator[int]:
        """First those that share an array with it. Others only save a launch, and must have no matmul between."""
        group, others = self.groups[position], []
        for other in reversed(range(max(len(self.groups) - 1 - _NEIGHBOURS, 0), len(self.groups))):
            partner = self.groups[other]
            if other == position or partner.anchor is not None or not _have_one_iteration(group, partner):
                continue
            if _large_arrays(group) & _large_arrays(partner) or self._depend(
                *(self.groups[x] for x in sorted((other, position)))
            ):
                yield other
            elif not any(x.anchor for x in self.groups[min(other, position) : max(other, position)]):
                others.append(other)
        yield from others

    def _merge(self, earlier: int, later: int) -> int | None:
        """Gives the place of the merged group."""
        first, second = self.groups[earlier], self.groups[later]
        are_reductions = first.sizes and second.sizes and first.scan is None
        if are_reductions and not (self._depend(first, second) or _read_alike(first, second)):
            return None
        if (position := self._meeting_place(earlier, later)) is None:
            return None
        stores = [store for group in (first, second) for _, store in group.writes]
        inner = {x.array for x in stores if x.is_whole and x.array not in self._required}
        inner = {x for x in inner if self._readers[x] == (x in first.needs) + (x in second.needs) > 0}
        kept = [store for store in stores if store.array not in inner]
        loads = {x for each in (first, second) for x in each.loads if x.node not in first.written}
        if not kept or len(kept) + len(loads) > MOST_ACCESSES:  # Trying each full neighbour would take long.
            return None
        group = arrange(kept, _Without(self._stored, inner), first.anchor, second.anchor, may_reduce=not second.anchor)
        if not (isinstance(group, Group) and _fits(group) and _costs_less(first, second, group)):
            return None
        if not group.needs <= first.needs | second.needs:  # A node was stored after one of them had been placed.
            return None
        for node in inner:
            del self._stored[node]
        self._replace(earlier, later, group, position)
        return position

    def _meeting_place(self, earlier: int, later: int) -> int | None:
        """Where one group can take the place of both, if either can move past those between."""
        between = self.groups[earlier + 1 : later]
        if not any(self._depend(each, self.groups[later]) for each in between):
            return earlier
        return None if any(self._depend(self.groups[earlier], each) for each in between) else later - 1

    def _replace(self, earlier: int, later: int, group: Group, position: int) -> None:
        self._readers.subtract([*self.groups.pop(later).needs, *self.groups.pop(earlier).needs])
        self._readers.update(group.needs)
        self.groups.insert(position, group)

    def _depend(self, first: Group, second: Group) -> bool:
        """Whether the second must run after the first: it needs what that writes, or overwrites what that needs."""
        writers, overwritten = self._order_of(second)
        return not (writers.isdisjoint(first.written) and overwritten.isdisjoint(first.needs))

    def _order_of(self, group: Group) -> tuple[set[Node], set[Node]]:
        if group not in self._orders:
            overwritten = {node.inputs[0] for node in group.written if node.op is OVERWRITE}
            self._orders[group] = set(map(self._writer, group.needs)), overwritten
        return self._orders[group]

    def _writer(self, node: Node) -> Node:
        """The opaque call that writes a node, or else the node itself."""
        node = self._renamed.get(node, node)
        if node.op is RESULT:
            return node.inputs[0]
        is_by_a_call = node.op is OVERWRITE and node.inputs[1].kind is Kind.OPAQUE and node.inputs[1].op is not RESULT
        return node.inputs[1] if is_by_a_call else node


@dataclass(frozen=True)
class _Without:
    """Some nodes, less others, with no copy of either."""

    nodes: Container[Node]
    excluded: Container[Node]

    def __contains__(self, node: object) -> bool:
        return node in self.nodes and node not in self.excluded


def _before(position: int) -> Iterator[int]:
    """The places of a group's earlier neighbours, the nearest first."""
    return reversed(range(max(position - _NEIGHBOURS, 0), position))


def _have_one_iteration(first: Group, second: Group) -> bool:
    """Work on the results of a reduction or a scan joins it too."""
    if first.sizes and second.sizes:
        return first.sizes == second.sizes and first.scan is second.scan
    return first.length == second.length or any(
        x.sizes and (x.scan.size if x.scan else x.sizes[0]) == y.length for x, y in ((first, second), (second, first))
    )


def _costs_less(first: Group, second: Group, merged: Group) -> bool:
    if merged.sibling is not None:
        return is_worth_pairing(first, second, merged)
    if merged.anchor is not None:
        return is_worth_reducing(first, second, merged)
    return seconds_of(merged) < seconds_of(first) + seconds_of(second)


def _fits(group: Group) -> bool:
    rounds: dict[IndexedNode, int] = {}
    for each, operands in group.operands.items():
        rounds[each] = max((rounds[x] for x in operands or ()), default=0) + (each.node.kind is Kind.REDUCTION)
    is_small = count_accesses(group.operands) + len(group.writes) <= MOST_ACCESSES and len(rounds) <= MOST_NODES
    return is_small and max(rounds.values()) <= MOST_ROUNDS and family_of(group) is not None


def _large_loads(group: Group) -> list[IndexedNode]:
    loads = [each for each in group.loads if each.node.shape and each.indexing]
    largest = min(max((example(each.node.size) for each in loads), default=0), example(group.length))
    return [each for each in loads if example(each.node.size) >= largest]


def _large_arrays(group: Group) -> set[Node]:
    return {each.node for each in _large_loads(group)}


def _read_alike(first: Group, second: Group) -> bool:
    """Whether two groups of reductions walk their largest arrays in the same order.

    The small ones prove nothing: the rows and the columns of a square matrix each have a vector along them.
    """

    def orders(group: Group) -> set[Indexing]:
        return {each.indexing for each in _large_loads(group)}

    return bool(orders(first) & orders(second))
