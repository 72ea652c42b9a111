"""Makes explicit, as nodes, every write to memory that a graph asks for: its results, its updates and its operands."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from rockwise.base.symbolic import Size, example
from rockwise.fusion.accumulations import accumulated
from rockwise.fusion.early_gathers import moved_earlier
from rockwise.fusion.layouts import needs_a_copy, with_operands_laid_out
from rockwise.fusion.padding import with_operands_padded
from rockwise.graph import nodes
from rockwise.graph.graph import Graph, Node, users_of
from rockwise.graph.op import ALONG_ROWS, Kind
from rockwise.graph.opaque import HOST_CALL, RESULT
from rockwise.graph.operands import as_operand, asked_strides, strides_and_offset, strides_of_view
from rockwise.graph.primitives import (
    ACCUMULATE,
    COPY,
    GATHER,
    OVERWRITE,
    PAD,
    SCATTER,
    VIEW,
    PartialUpdate,
)
from rockwise.runtime.memory import row_major_strides

_COMPUTED = (Kind.POINTWISE, Kind.GATHER, Kind.CONTRACTION)


def prepared(graph: Graph) -> Graph:
    """Afterwards each output is a copy of its own or an object of the host's, and each update is an `OVERWRITE`."""
    live = graph.live_nodes()
    if any(node.op is GATHER or isinstance(node.op, PartialUpdate) for node in live):
        users = users_of(live)
        in_place = {*_updates_in_place(graph, users), *_further_accumulations(graph, users)}
        handed_over = set(_copies_for_the_host(graph, users))

        def replace(node: Node, copy: Node, _: object) -> Node:
            if node.op is ACCUMULATE:
                return accumulated(copy, node in in_place)
            if node in handed_over and (array := _scattered_copy(copy.inputs[0])):
                array.strides = node.strides
                return copy.inputs[0]
            if isinstance(node.op, PartialUpdate):
                return node.op.in_place(copy) if node in in_place else node.op.as_value(copy)
            return moved_earlier(copy) if node.op is GATHER else copy

        graph = graph.rewritten(replace)
    return _Writes(
        with_operands_laid_out(with_operands_padded(graph)), list(map(asked_strides, graph.outputs))
    ).rewritten()


def with_updates_as_values(graph: Graph) -> Graph:
    return graph.rewritten(lambda node, copy, _: node.op.as_value(copy) if isinstance(node.op, PartialUpdate) else copy)


def reads_operands_from_memory(node: Node) -> bool:
    return node.kind in (Kind.CONTRACTION, Kind.OPAQUE) and node.op is not RESULT


def _updates_in_place(graph: Graph, users: Mapping[Node, Sequence[Node]]) -> Iterator[Node]:
    """The partial updates of each argument whose old values are never used again."""
    for target, value in graph.updates.items():
        chain = [value]
        while isinstance(chain[-1].op, PartialUpdate):
            chain.append(chain[-1].inputs[0])
        if chain.pop() is target and all(_last_read(x.inputs[0], users) <= x.number for x in chain):
            yield from chain


def _further_accumulations(graph: Graph, users: Mapping[Node, Sequence[Node]]) -> Iterator[Node]:
    """Those that go on adding to the result of another, which nothing else needs."""
    kept = {*graph.outputs, *graph.updates.values()}
    for node, (first, *others) in ((x, y) for x, y in users.items() if x.op is ACCUMULATE and x not in kept):
        if not others and first.op is ACCUMULATE and first.inputs[0] is node:
            yield first


def _copies_for_the_host(graph: Graph, users: Mapping[Node, Sequence[Node]]) -> Iterator[Node]:
    """One for each accumulation, whose own memory the host can have in its place."""
    for node in (x for x in users if x.op is ACCUMULATE and x not in graph.outputs):
        copies = (x for x in users[node] if x.op is COPY and x not in graph.outputs)
        yield from itertools.islice((x for x in copies if all(user.op is HOST_CALL for user in users[x])), 1)


def _last_read(node: Node, users: Mapping[Node, Sequence[Node]]) -> int:
    """The number of the last node that needs this one's memory."""
    last, pending = node.number, list(users[node])
    while pending:
        last = max(last, (user := pending.pop()).number)
        if user.op is VIEW or user.op is SCATTER or user.kind in ALONG_ROWS:  # None of these is stored itself.
            pending += users[user]
    return last


class _Writes:
    """Each write goes as early in the program as it can, where the kernel that computes its value can make it."""

    def __init__(self, graph: Graph, strides_of_outputs: Sequence[tuple[Size, ...] | None]) -> None:
        self._strides_of_outputs = strides_of_outputs
        self._graph, users = graph, users_of(graph.live_nodes())
        self._updates_at: dict[int, list[Node]] = {}
        for target, value in graph.updates.items():
            if not _is_in_place(target, value):
                self._updates_at.setdefault(max(value.number, _last_read(target, users)), []).append(target)
        self._positions: dict[Node, list[int]] = {}
        for position, node in enumerate(graph.outputs):
            self._positions.setdefault(node, []).append(position)
        self._outputs: dict[int, Node] = {}
        self._updates: dict[Node, Node] = {}
        self._in_memory: dict[Node, Node] = {}  # Later users read these there.

    def rewritten(self) -> Graph:
        graph = self._graph.rewritten(self._replace)
        graph.outputs = [self._outputs[position] for position in range(len(graph.outputs))]
        graph.updates |= self._updates
        return graph

    def _replace(self, node: Node, copy: Node, new: dict[Node, Node]) -> Node:
        if reads_operands_from_memory(node) and node.op is not HOST_CALL:
            operands = [_as_read(copy, position) for position in range(len(copy.inputs))]
            copy, strides = nodes.add(node.op, operands, node.shape, node.dtype, node.attrs), copy.strides
            copy.strides = strides
        for position in self._positions.get(node, ()):
            self._outputs[position] = copy if _is_the_hosts(node) else self._output(copy, position)
        new[node] = copy
        for target in self._updates_at.get(node.number, ()):
            value = new[self._graph.updates[target]]
            write = nodes.add(OVERWRITE, [new[target], self._in_memory.get(value, value)], target.shape, target.dtype)
            self._updates[new[target]] = write
            self._note_in_memory(value, write)
        return self._in_memory.get(copy, copy)

    def _output(self, node: Node, position: int) -> Node:
        if _scattered_copy(node) and node not in self._outputs.values():
            return node
        rounded = as_operand(node)
        output = nodes.copy(self._in_memory.get(rounded, rounded), "it is a result", is_unique=True)
        output.strides = self._strides_of_outputs[position]
        self._note_in_memory(rounded, output)
        return output

    def _note_in_memory(self, node: Node, stored: Node) -> None:
        if (node.kind in _COMPUTED or node.op is PAD) and node.op is not COPY:
            self._in_memory.setdefault(node, stored)


def _scattered_copy(node: Node) -> Node | None:
    """The copy in whose memory scatters have made this value, if they have. Nothing overwrites that later."""
    array = node
    while array.op is OVERWRITE and array.inputs[1].op is SCATTER:
        array = array.inputs[0]
    return array if array is not node and array.op is COPY and node.strides in (None, array.strides) else None


def _is_the_hosts(node: Node) -> bool:
    return node.op is RESULT and node.inputs[0].op is HOST_CALL and node.inputs[0].attrs.options.gives_outputs


def _is_in_place(target: Node, value: Node) -> bool:
    while value.op is OVERWRITE:
        value = value.inputs[0]
    return value is target


def _as_read(node: Node, position: int) -> Node:
    if needs_a_copy(node, position, operand := as_operand(node.inputs[position])):
        return nodes.copy(operand, f"{node.op} reads it in another order")
    return _strided(operand)


def _strided(node: Node) -> Node:
    """If it has to be copied, that happens below as many of its views as can be, where other operands can share it."""
    if strides_and_offset(operand := as_operand(node)):
        return operand
    source, views = nodes.under_views(operand)
    for count, below in reversed(list(enumerate([*views, source]))):
        maps = [view.attrs for view in views[:count]]
        found = strides_of_view(operand.shape, maps, below.shape, row_major_strides(below.shape))
        if found and example(below.size) <= example(operand.size) and (1 in found[0][-2:] or not count):
            return nodes.with_views(nodes.copy(below, "no strides describe this operand"), views[:count])
    raise AssertionError("a row-major copy of the operand itself has strides")
