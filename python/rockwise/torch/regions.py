"""Groups the nodes of an ATen graph into regions, each of which becomes one fused function.

Regions are small: a product with its epilogue, or the work between two products. PyTorch then frees each value after
its last use, equal layers share their traces, and a new size traces only the regions that it reaches. Views and
constants belong to no region, and are repeated in each that needs them.
"""

from __future__ import annotations

import heapq
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from rockwise.torch.examples import memory_order, size_of, tensors_in, value_of
from rockwise.torch.lowerings import Kind

REPEATED = (Kind.VIEW, Kind.CREATION)
_MOST_NODES = 200
_LONGEST_EPILOGUE = 6  # The matrix cores idle meanwhile, so more arithmetic runs faster as a kernel of its own.
_aten = torch.ops.aten
_COPIES = (_aten._to_copy.default, _aten.clone.default)
_REORDERING_VIEWS = (_aten.t.default, _aten.transpose.int, _aten.permute.default, _aten.view.dtype)


@dataclass(eq=False)
class Region:
    kind: Kind
    last: Any  # It runs where this node stood.
    members: list[Any] = field(default_factory=list)


def find_regions(graph: Any, kinds: dict[Any, Kind]) -> list[Region]:
    alone: set[Any] = set()  # Only a finished grouping shows how long each epilogue is.
    while True:
        regions = _Grouping(graph, kinds, alone).regions
        products = [region.members for region in regions if region.kind is Kind.PRODUCT]
        overlong = {
            first for first, *rest in products if sum(x.target not in _COPIES for x in rest) > _LONGEST_EPILOGUE
        }
        if not overlong:
            return regions
        alone |= overlong


class _Grouping:
    def __init__(self, graph: Any, kinds: dict[Any, Kind], alone: set[Any]) -> None:
        self._kinds, self._homes = kinds, dict[Any, Region]()
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        work = [x for x in reversed(graph.nodes) if x in kinds and not self._is_passed_through(x)]
        for node in work:  # From the end, so that work on two products follows the later one.
            if kinds[node] is Kind.PRODUCT:
                members = [node] if node in alone else self._with_epilogue(node)
                self._place(members, Region(Kind.PRODUCT, members[-1]))
        for node in work:
            if node not in self._homes:
                kind = Kind.CLOSED if kinds[node] is Kind.CLOSED else Kind.MEMORY
                self._place([node], self._region_to_join(node) or Region(kind, node))
        self._merge_neighbours()
        self.regions = self._in_order()

    def _place(self, members: list[Any], region: Region) -> None:
        region.members += members
        self._homes |= dict.fromkeys(members, region)

    def _in_order(self) -> list[Region]:
        return sorted(set(self._homes.values()), key=lambda region: self._positions[region.last])

    def _is_passed_through(self, node: Any) -> bool:
        return node in self._kinds and (self._kinds[node] in REPEATED or node.target is operator.getitem)

    def _uses(self, node: Any, is_in_order: bool = True) -> Iterator[tuple[Any, bool]]:
        """Each node that reads this one, and whether it sees the same elements in the same order."""
        for user in node.users:
            is_alike = is_in_order and _has_one_tensor(user) and user in self._kinds and size_of(user) == size_of(node)
            if self._is_passed_through(user):
                yield from self._uses(user, is_alike and user.target not in _REORDERING_VIEWS)
            else:
                yield user, is_alike

    def _readers(self, node: Any) -> list[tuple[Any, bool]]:
        return list(self._uses(node, _has_one_tensor(node)))

    def _runs_at(self, node: Any) -> int:
        return self._positions[self._homes[node].last if node in self._homes else node]

    def _with_epilogue(self, product: Any) -> list[Any]:
        """As much pointwise work as follows, but ending where the next kernel has the fewest bytes to read."""
        members, out_of_order, pending = [product], set(), list[tuple[int, Any]]()
        while len(members) < _MOST_NODES:
            for reader, is_alike in self._readers(members[-1]):
                out_of_order |= set() if is_alike else {reader}
                if (entry := (self._positions[reader], reader)) not in pending:
                    heapq.heappush(pending, entry)
            if not pending or (node := heapq.heappop(pending)[1]) in out_of_order or not self._can_follow(node):
                break
            members.append(node)

        def bytes_read_again(chosen: list[Any]) -> int:
            fusible = (Kind.POINTWISE, Kind.MEMORY)
            again = [
                member
                for member in chosen
                if any(
                    x not in chosen and x not in self._homes and self._kinds.get(x) in fusible
                    for x, _ in self._readers(member)
                )
            ]
            return sum(value_of(member).element_size() for member in again)

        return min((members[:count] for count in range(len(members), 0, -1)), key=bytes_read_again)

    def _can_follow(self, node: Any) -> bool:
        return self._kinds[node] is Kind.POINTWISE and node not in self._homes and not memory_order(value_of(node))

    def _region_to_join(self, node: Any) -> Region | None:
        """Only that of its first reader can compute it in time for all of them."""
        readers = self._readers(node)
        region = self._homes.get(min((x for x, _ in readers), key=self._runs_at, default=None))
        if region is None or self._kinds[node] is Kind.CLOSED or not _have_room(region, [node]):
            return None
        if region.kind is Kind.PRODUCT and self._kinds[node] is Kind.POINTWISE:
            in_epilogue = (y and self._homes.get(x) is region and x is not region.members[0] for x, y in readers)
            return region if all(in_epilogue) else None
        return region if region.kind is Kind.MEMORY else None

    def _merge_neighbours(self) -> None:
        """The fusion's own segmenting then decides what is stored, and what shares a pass."""
        for first, second in itertools.pairwise(self._in_order()):
            readers = [x for member in first.members for x, _ in self._readers(member) if x not in first.members]
            can_wait = all(self._runs_at(reader) >= self._positions[second.last] for reader in readers)
            if first.kind is second.kind is Kind.MEMORY and can_wait and _have_room(second, first.members):
                self._place(first.members, second)


def _has_one_tensor(node: Any) -> bool:
    return isinstance(value_of(node), torch.Tensor)


def _have_room(region: Region, members: list[Any]) -> bool:
    first, second = (tensors_in(value_of(node))[0].device for node in (region.last, members[0]))
    return first == second and len(region.members) + len(members) <= _MOST_NODES
