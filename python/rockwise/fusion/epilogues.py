"""Chooses how much of the pointwise work after a matmul its own kernel does."""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

from rockwise.base.symbolic import example
from rockwise.fusion.costs import (
    BYTE_SECONDS,
    LAUNCH_SECONDS,
    bytes_of,
    epilogue_seconds,
)
from rockwise.graph.graph import Node
from rockwise.graph.nodes import under_views
from rockwise.graph.op import Kind
from rockwise.graph.operands import strides_in_memory
from rockwise.graph.primitives import MEMBER, OVERWRITE, VIEW, Contraction
from rockwise.layout.strided import StridedMap
from rockwise.runtime.memory import row_major_strides

_MOST_MEMBERS = 64
_INLINED = (Kind.POINTWISE, Kind.VIEW, Kind.GATHER)


class Epilogue(NamedTuple):
    members: list[Node]  # The matmul first.
    stores: list[Node]  # Those of them that something else needs.


class EpilogueChooser:
    """`overwritten_at` has the number of the node that replaces each value of an updated array."""

    def __init__(
        self, users: Mapping[Node, Sequence[Node]], stored: Mapping[Node, str], overwritten_at: Mapping[Node, int]
    ) -> None:
        self._users, self._stored, self._overwritten_at = users, stored, overwritten_at
        self._taken: set[Node] = set()

    def choose(self, matmul: Node) -> Epilogue:
        """Later matmuls must come first, so that work on two of them follows the later one."""
        members = self._followers(matmul)
        count = min(range(len(members), 0, -1), key=lambda count: self._seconds(members[:count]))
        members, inside = members[:count], set(members[:count])
        self._taken |= inside
        return Epilogue(members, [x for x in members if x in self._stored or self._is_needed_outside(x, inside)])

    def _readers(self, node: Node, other_order: StridedMap | None = None) -> Iterator[tuple[Node, bool]]:
        """Each with whether it sees the same elements, in the same order or in that other one."""
        pending = [(user, True) for user in self._users[node]]
        while pending:
            user, is_in_order = pending.pop()
            if user.op is VIEW:
                is_whole = user.size == node.size and user.attrs in (StridedMap.identity(node.size), other_order)
                pending += [(each, is_in_order and is_whole) for each in self._users[user]]
            else:
                yield user, is_in_order

    def _is_needed_outside(self, node: Node, inside: Container[Node]) -> bool:
        return any(reader not in inside for reader, _ in self._readers(node))

    def _followers(self, matmul: Node) -> list[Node]:
        """It stops at the first reader that cannot follow, so that nothing outside has to wait for the kernel."""
        members, reordered, pending = [matmul], set[Node](), list[tuple[int, Node]]()
        deadline, other_order = float("inf"), cast(Contraction, matmul.op).other_order(matmul)
        while len(members) < _MOST_MEMBERS and members[-1].op is not OVERWRITE:
            read = (under_views(each)[0] for each in members[-1].inputs)
            deadline = min([deadline, *(self._overwritten_at.get(each, deadline) for each in read)])
            for reader, is_in_order in self._readers(members[-1], other_order):
                reordered |= set() if is_in_order else {reader}
                if (reader.number, reader) not in pending:
                    heapq.heappush(pending, (reader.number, reader))
            if not pending or (node := heapq.heappop(pending)[1]) in reordered or node.number > deadline:
                break
            if node in self._taken or not _can_follow(node, matmul):
                break
            members.append(node)
        return members

    def _seconds(self, members: Sequence[Node]) -> float:
        """What it adds to the GEMM's own time, to do only these there and the rest in other kernels."""
        inside, moved, is_read_again = set(members), 0, False
        for node in (x for x in members if self._is_needed_outside(x, inside)):
            readers = [x for x, _ in self._readers(node) if x not in inside and x.kind is not Kind.CONTRACTION]
            is_read_again |= any(x.kind is not Kind.OPAQUE and x not in self._taken for x in readers)
            moved += bytes_of(node) * ((node not in self._stored) + any(x.kind is not Kind.OPAQUE for x in readers))
        arithmetic = epilogue_seconds(self._instructions(members), example(members[0].size))
        return arithmetic + moved * BYTE_SECONDS + LAUNCH_SECONDS * is_read_again

    def _instructions(self, members: Sequence[Node]) -> float:
        """With the work on their other operands that nothing else needs, and that would therefore be done there."""
        inside, seen, pending = set[Node](), set(members), [(-node.number, node) for node in reversed(members)]
        while pending:
            node = heapq.heappop(pending)[1]
            is_elsewhere = node in self._stored or node in self._taken or node.op is MEMBER or node.kind not in _INLINED
            if node in members or not (is_elsewhere or any(user not in inside for user in self._users[node])):
                inside.add(node)
                for each in set(node.inputs) - seen if node.kind is not Kind.CONTRACTION else ():
                    seen.add(each)
                    heapq.heappush(pending, (-each.number, each))
        # Work on a broadcast operand counts once for each of its own values, since a kernel of its own can do it.
        size = max(example(members[0].size), 1)
        return sum(node.op.instructions * min(example(node.size) / size, 1) for node in inside if node.shape)


def _can_follow(node: Node, matmul: Node) -> bool:
    """The stores of an epilogue are fast only along its rows."""
    strides = zip(node.shape, strides_in_memory(node), row_major_strides(node.shape), strict=True)
    is_row_major = all(size == 1 or stride == wanted for size, stride, wanted in strides)
    is_fast = is_row_major or cast(Contraction, matmul.op).writes_any_order
    return node.op is OVERWRITE or (node.kind is Kind.POINTWISE and is_fast)
