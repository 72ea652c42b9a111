"""Rewrites the graph of whole arrays as the graph of one device's shards.

Splits and partial results go through each node that allows it. Before any other, the devices exchange its input, which
comes back as one more input of the graph. Every device takes the same decisions, so their exchanges match.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from rockwise.base import dtypes
from rockwise.base.errors import UnsupportedError
from rockwise.graph import nodes
from rockwise.graph.calls import Callee
from rockwise.graph.graph import Graph, Node, working_dtype
from rockwise.graph.shards import Mesh, Partial, Placements, Split, with_placement
from rockwise.graph.tensor import Tensor
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.ops.matmul import by_strides
from rockwise.runtime.memory import Layout, row_major_strides

_SUM = Partial("sum")
_ON_WHOLE_ARRAYS = ("scalar", "position", "scatter", "after")


class Spread(NamedTuple):
    """An array of this whole shape, of which `node` is what one device holds."""

    node: Node
    shape: tuple[int, ...]
    placements: Placements


class Exchange(NamedTuple):
    """`after` differs from `before` only by copies on each device."""

    before: Spread
    after: Spread


class ShardedGraph:
    """`graph` is this device's. `inputs` are its shards of the arguments."""

    def __init__(self, whole: Graph, mesh: Mesh, inputs: Sequence[tuple[Layout, Placements]]) -> None:
        self.graph, self.exchanges = Graph(), list[Exchange]()
        self._mesh, self._inputs = mesh, inputs
        self._spreads: dict[Node, Spread] = {}
        self._gathered: dict[tuple[Node, Placements], Spread] = {}
        self._callees: dict[Callee, list[Spread]] = {}
        self._members: dict[Node, list[Spread]] = {}
        with self.graph.being_traced():
            for node in whole.live_nodes():
                self._spreads[node] = self._rewrite(node)
            self.outputs = [self._moved(node, self._along_axes(node)) for node in whole.outputs]
            for target, value in whole.updates.items():
                if any(isinstance(x, Partial) for x in self._spreads[target].placements):
                    raise UnsupportedError("a partial result cannot be updated in place; redistribute it first")
                updated = self._moved(value, self._spreads[target].placements).node
                Tensor(self._spreads[target].node, is_input=True).copy_(Tensor(updated))
        self.graph.outputs = [output.node for output in self.outputs]

    def _rewrite(self, node: Node) -> Spread:
        if node.operation == "input":
            layout, placements = self._inputs[node.detail]
            local = self.graph.add_input(node.detail, layout.shape, layout.dtype, layout.strides)
            return Spread(local, node.shape, placements)
        if not node.size:
            return Spread(nodes.full(node.shape, 0, node.dtype), node.shape, self._mesh.replicated)
        if node.operation in _ON_WHOLE_ARRAYS:
            return self._copy(node, [self._moved(x, self._mesh.replicated) for x in node.inputs], self._mesh.replicated)
        match node.operation:
            case "view" | "pad":
                return self._view(node)
            case "reduce":
                return self._reduce(node)
            case "member":
                return self._members[node.inputs[0]][node.detail]
            case "product":
                return self._product(node)
            case "gather":
                return self._gather(node)
            case "call":
                return self._results_of_call(node)[node.detail.position]
        return self._pointwise(node)

    def _copy(
        self, node: Node, inputs: Sequence[Spread], placements: Placements, level: StridedMap | None = None
    ) -> Spread:
        shape = self._mesh.local_shape(node.shape, placements)
        local = nodes.add(node.operation, [x.node for x in inputs], shape, node.dtype, level or node.detail)
        return Spread(local, node.shape, placements)

    def _moved(self, node: Node, wanted: Placements) -> Spread:
        """The devices gather what is placed in another way, and each then takes its own part of that."""
        spread = self._spreads[node]
        kept = tuple(x if x == y else None for x, y in zip(spread.placements, wanted, strict=True))
        if (node, kept) not in self._gathered:
            self._gathered[node, kept] = self._exchanged(spread, kept)
        spread = self._gathered[node, kept]
        for weight, count, mesh_axis in self._mesh.splits(wanted):
            if kept[mesh_axis] is None:
                spread = self._own_part(spread, weight, count, mesh_axis)
        return spread

    def _exchanged(self, spread: Spread, kept: Placements) -> Spread:
        if kept == spread.placements:
            return spread
        shape, dtype = self._mesh.local_shape(spread.shape, kept), spread.node.storage_dtype
        received = self.graph.add_input(len(self._inputs) + len(self.exchanges), shape, dtype, row_major_strides(shape))
        sent = spread._replace(node=nodes.convert(spread.node, dtype))
        self.exchanges.append(Exchange(sent, Spread(received, spread.shape, kept)))
        return Spread(nodes.convert(received, spread.node.dtype), spread.shape, kept)

    def _own_part(self, spread: Spread, weight: int, count: int, mesh_axis: int) -> Spread:
        run = weight // math.prod(n for w, n, _ in self._mesh.splits(spread.placements) if w < weight)
        digits = [SubAxis(spread.node.size // (run * count), run * count), SubAxis(run, 1)]
        level = StridedMap.flat(digits, self._mesh.coordinates[mesh_axis] * run)
        placements = with_placement(spread.placements, mesh_axis, Split(weight))
        shape = self._mesh.local_shape(spread.shape, placements)
        return Spread(nodes.add("view", [spread.node], shape, spread.node.dtype, level), spread.shape, placements)

    def _along_axes(self, node: Node) -> Placements:
        """A result can be split only into runs of an axis, by the axes of the mesh in their order."""
        placements, unsplit = self._spreads[node].placements, list(node.shape)
        for weight, count, mesh_axis in sorted(self._mesh.splits(placements), key=lambda split: split[2]):
            axis = self._mesh.axis_of(node.shape, weight, count)
            if axis is not None and weight * count == unsplit[axis] * math.prod(node.shape[axis + 1 :]):
                unsplit[axis] //= count
            else:
                placements = with_placement(placements, mesh_axis, None)
        return placements

    def _view(self, node: Node) -> Spread:
        mesh, (source, *backgrounds) = self._mesh, node.inputs
        kept = self._spreads[source].placements
        if backgrounds or node.size > source.size:  # It costs less to combine the parts before they are copied.
            kept = mesh.joined(kept)
        for weight, _, mesh_axis in mesh.splits(kept):
            alone = with_placement(mesh.replicated, mesh_axis, Split(weight))
            if mesh.through_view(node.detail, node.shape, alone) is None:
                kept = with_placement(kept, mesh_axis, None)
        if (found := mesh.through_view(node.detail, node.shape, kept)) is None:
            kept, found = mesh.replicated, (node.detail, mesh.replicated)
        level, placements = found
        inputs = [self._moved(source, kept), *(self._moved(x, placements) for x in backgrounds)]
        return self._copy(node, inputs, placements, level)

    def _pointwise(self, node: Node) -> Spread:
        given = [self._spreads[x].placements for x in node.inputs]
        placements = self._mesh.joined(*given)
        wanted = [placements] * len(given)
        for mesh_axis, column in enumerate(zip(*given, strict=True)):
            if partial := _partial_result(node, column):
                placements = with_placement(placements, mesh_axis, partial)
                wanted = [with_placement(x, mesh_axis, y) for x, y in zip(wanted, column, strict=True)]
        return self._copy(node, list(map(self._moved, node.inputs, wanted)), placements)

    def _reduce(self, node: Node) -> Spread:
        mesh, source, reducer = self._mesh, node.inputs[0], node.detail
        given = self._spreads[source].placements
        by_rows = mesh.carried(given, source.shape, node.shape, [0])
        kept = mesh.carried(by_rows, node.shape, source.shape, [0]) if reducer.startswith("arg") else mesh.joined(given)
        kept = tuple(x if x == _SUM and reducer == "sum" else y for x, y in zip(given, kept, strict=True))
        across = [axis for axis, (x, y) in enumerate(zip(kept, by_rows, strict=True)) if x and not y]
        inputs = [self._moved(x, kept).node for x in node.inputs]

        def spread(member: Node, combined_by: str | None = None) -> Spread:
            partial = Partial(combined_by) if combined_by else None
            return Spread(member, node.shape, tuple(partial if x in across else y for x, y in enumerate(by_rows)))

        def combined(member: Tensor, combined_by: str) -> Tensor:
            return Tensor(self._exchanged(spread(member.node, combined_by), by_rows).node)

        members = nodes.reduce(reducer, inputs, [source.dtype, node.inputs[-1].dtype])
        first, second = map(Tensor, members)
        if not across:
            self._members[node] = [spread(member) for member in members]
        elif reducer == "welford":
            # In f64, so that the mean of equal means rounds to that same number.
            parts = math.prod(mesh.sizes[axis] for axis in across)
            shares = first.astype(dtypes.f64) / parts
            mean = Tensor(nodes.convert(combined(shares, "sum").astype(working_dtype(first.dtype)).node, first.dtype))
            variance = second / parts + (first - mean) / parts * (first - mean)
            self._members[node] = [spread(mean.node), spread(variance.node, "sum")]
        elif reducer == "softmax":
            peak = combined(first, "max")
            self._members[node] = [spread(peak.node), spread((second * (first - peak).exp()).node, "sum")]
        else:
            self._members[node] = [spread(first.node, reducer)]
        return self._members[node][0]

    def _product(self, node: Node) -> Spread:
        """Each split is one of the batch, the rows, the columns or the terms, seen as four axes of one array."""
        mesh, (a, b) = self._mesh, node.inputs
        (batch, m, k), n = a.shape, b.shape[2]
        work, shapes = (batch, m, k, n), {"a": (batch, m, k, 1), "b": (batch, 1, k, n), "c": (batch, m, 1, n)}
        axes = {"a": (0, 1, 2), "b": (0, 2, 3), "c": (0, 1, 3)}
        wishes = [mesh.carried(self._spreads[x].placements, shapes[y], work, axes[y]) for x, y in ((a, "a"), (b, "b"))]
        splits = mesh.joined(*(wishes if a.size >= b.size else wishes[::-1]))
        of_a, of_b, of_c = (mesh.carried(splits, work, shapes[x], axes[x]) for x in "abc")
        factors = [x._replace(node=by_strides(x.node)) for x in (self._moved(a, of_a), self._moved(b, of_b))]
        return self._copy(node, factors, tuple(_SUM if x and not y else y for x, y in zip(splits, of_c, strict=True)))

    def _gather(self, node: Node) -> Spread:
        mesh, (source, index) = self._mesh, node.inputs
        others = [axis for axis in range(len(node.shape)) if axis != node.detail.axis]
        of_source = mesh.carried(self._spreads[source].placements, source.shape, node.shape, others)
        placements = mesh.joined(self._spreads[index].placements, of_source)
        of_source = mesh.carried(placements, node.shape, source.shape, others)
        return self._copy(node, [self._moved(source, of_source), self._moved(index, placements)], placements)

    def _results_of_call(self, node: Node) -> list[Spread]:
        callee = node.detail.callee
        if callee in self._callees:
            return self._callees[callee]
        mesh, shapes = self._mesh, [shape for shape, _ in callee.results]
        shared: dict[int, int] = {}  # The axis of the mesh that shares out each axis of the arrays.
        for each in node.inputs if all(x.size for x in node.inputs) else ():
            for weight, count, mesh_axis in mesh.splits(self._spreads[each].placements):
                for axis in range(callee.independent_axes):
                    lengths = [x[axis] for x in shapes] + [x.shape[axis] for x in node.inputs if x.shape[axis] > 1]
                    is_even = all(length % count == 0 for length in lengths)
                    if is_even and weight * count == math.prod(each.shape[axis:]) and each.shape[axis] > 1:
                        shared = {axis: mesh_axis} | shared if mesh_axis not in shared.values() else shared

        def placed(shape: tuple[int, ...]) -> Placements:
            splits = {y: Split(math.prod(shape[x:]) // mesh.sizes[y]) for x, y in shared.items() if shape[x] > 1}
            return tuple(splits.get(mesh_axis) for mesh_axis in range(len(mesh.sizes)))

        inputs = [by_strides(self._moved(each, placed(each.shape)).node) for each in node.inputs]
        results = [(mesh.local_shape(shape, placed(shape)), dtype) for shape, dtype in callee.results]
        made = dataclasses.replace(callee, results=results).called_on(self.graph, inputs)
        self._callees[callee] = [Spread(x, shape, placed(shape)) for x, shape in zip(made, shapes, strict=True)]
        return self._callees[callee]


def _partial_result(node: Node, operands: Sequence[object]) -> Partial | None:
    """The parts can stay apart through what is linear in them, and through a change of float type."""
    first = operands[0]
    if node.operation in ("cast", "convert", "stored") and isinstance(first, Partial):
        source = node.inputs[0].dtype
        is_wide_float = source.is_float and node.dtype.is_float and node.dtype.bits >= 16
        return first if is_wide_float or (source is node.dtype and not source.is_float) else None
    linear: dict[str, list[tuple[object, ...]]] = {
        "neg": [(_SUM,)],
        "add": [(_SUM, _SUM)],
        "sub": [(_SUM, _SUM)],
        "mul": [(_SUM, None), (None, _SUM)],
        "truediv": [(_SUM, None)],
    }
    return _SUM if tuple(operands) in linear.get(node.operation, ()) else None
