"""Rewrites the graph of whole arrays as the graph of one device's shards.

Splits and partial results go through each node that allows it. Before any other, the devices exchange its input, in
a call to the host. Every device takes the same decisions, so their exchanges match.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from rockwise.base.errors import UnsupportedError
from rockwise.graph import nodes
from rockwise.graph.graph import Graph, Node
from rockwise.graph.op import Kind
from rockwise.graph.opaque import RESULT, HostFunction, Opaque, ResultType, call_host
from rockwise.graph.operands import as_operand
from rockwise.graph.primitives import CAST, CONVERT, COPY, INPUT, MEMBER, VIEW, Contraction, Reduction, RowFunction
from rockwise.graph.shards import Mesh, Partial, Placements, Split, with_placement
from rockwise.graph.tensor import Tensor
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.runtime.memory import Layout

_SUM = Partial("sum")
_ON_WHOLE_ARRAYS = (Kind.SOURCE, Kind.SCATTER)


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
    """`graph` is this device's. `inputs` are its shards of the arguments. `exchange` gives a row-major array."""

    def __init__(
        self,
        whole: Graph,
        mesh: Mesh,
        inputs: Sequence[tuple[Layout, Placements]],
        exchange: Callable[[Exchange, Any], Any],
    ) -> None:
        self.graph, self._exchange = Graph(), exchange
        self._mesh, self._inputs = mesh, inputs
        self._spreads: dict[Node, Spread] = {}
        self._gathered: dict[tuple[Node, Placements], Spread] = {}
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
        if node.op is INPUT:
            layout, placements = self._inputs[node.attrs.position]
            local = nodes.argument(node.attrs.position, layout.shape, layout.dtype, layout.strides)
            return Spread(local, node.shape, placements)
        if not node.size:
            return Spread(nodes.full(node.shape, 0, node.dtype), node.shape, self._mesh.replicated)
        if node.kind in _ON_WHOLE_ARRAYS or (isinstance(node.op, Contraction) and not node.op.is_plain):
            return self._copy(node, [self._moved(x, self._mesh.replicated) for x in node.inputs], self._mesh.replicated)
        if node.op is MEMBER or node.op is RESULT:
            return self._members[node.inputs[0]][node.attrs]
        rules = {
            Kind.VIEW: self._view,
            Kind.POINTWISE: self._pointwise,
            Kind.REDUCTION: self._reduce,
            Kind.SCAN: self._scan,
            Kind.CONTRACTION: self._matmul,
            Kind.GATHER: self._gather,
            Kind.OPAQUE: self._call,
        }
        return rules[node.kind](node)

    def _copy(
        self, node: Node, inputs: Sequence[Spread], placements: Placements, mapping: StridedMap | None = None
    ) -> Spread:
        shape = self._mesh.local_shape(node.shape, placements)
        local = nodes.add(node.op, [x.node for x in inputs], shape, node.dtype, mapping or node.attrs)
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
        sent = spread._replace(node=nodes.copy(nodes.convert(spread.node, dtype), "the devices exchange it"))
        exchange = functools.partial(self._exchange, Exchange(sent, sent._replace(placements=kept)))
        (received,) = call_host(
            HostFunction("exchange", lambda x: [exchange(x)]), [sent.node], [ResultType(shape, dtype)]
        )
        return Spread(nodes.convert(received, spread.node.dtype), spread.shape, kept)

    def _own_part(self, spread: Spread, weight: int, count: int, mesh_axis: int) -> Spread:
        run = weight // math.prod(n for w, n, _ in self._mesh.splits(spread.placements) if w < weight)
        sub_axes = [SubAxis(spread.node.size // (run * count), run * count), SubAxis(run, 1)]
        mapping = StridedMap.flat(sub_axes, self._mesh.coordinates[mesh_axis] * run)
        placements = with_placement(spread.placements, mesh_axis, Split(weight))
        shape = self._mesh.local_shape(spread.shape, placements)
        return Spread(nodes.add(VIEW, [spread.node], shape, spread.node.dtype, mapping), spread.shape, placements)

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
            if mesh.through_view(node.attrs, node.shape, alone) is None:
                kept = with_placement(kept, mesh_axis, None)
        if (found := mesh.through_view(node.attrs, node.shape, kept)) is None:
            kept, found = mesh.replicated, (node.attrs, mesh.replicated)
        mapping, placements = found
        inputs = [self._moved(source, kept), *(self._moved(x, placements) for x in backgrounds)]
        return self._copy(node, inputs, placements, mapping)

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
        mesh, source, op = self._mesh, node.inputs[0], cast(Reduction, node.op)
        given = self._spreads[source].placements
        by_rows = mesh.carried(given, source.shape, node.shape, [0])
        kept = mesh.carried(by_rows, node.shape, source.shape, [0]) if op.has_indices else mesh.joined(given)
        kept = tuple(x if x == _SUM and op.combined_by == "sum" else y for x, y in zip(given, kept, strict=True))
        across = [axis for axis, (x, y) in enumerate(zip(kept, by_rows, strict=True)) if x and not y]
        inputs = [self._moved(x, kept).node for x in node.inputs]

        def spread(member: Node, combined_by: str | None = None) -> Spread:
            partial = Partial(combined_by) if combined_by else None
            return Spread(member, node.shape, tuple(partial if x in across else y for x, y in enumerate(by_rows)))

        def combined(member: Tensor, combined_by: str) -> Tensor:
            return Tensor(self._exchanged(spread(member.node, combined_by), by_rows).node)

        members = nodes.reduce(op, inputs, [source.dtype, node.inputs[-1].dtype])
        if across:
            parts = op.across_devices(list(map(Tensor, members)), math.prod(mesh.sizes[x] for x in across), combined)
            self._members[node] = [spread(member.node, combined_by) for member, combined_by in parts]
        else:
            self._members[node] = [spread(member) for member in members]
        return self._members[node][0]

    def _scan(self, node: Node) -> Spread:
        """Each device needs whole rows."""
        mesh, shape = self._mesh, node.inputs[0].shape
        kept = mesh.carried(self._spreads[node.inputs[0]].placements, shape, shape, [0])
        inputs, placements = (
            [self._moved(x, kept).node for x in node.inputs],
            mesh.carried(kept, shape, node.shape, [0]),
        )
        members = nodes.along_rows(cast(RowFunction, node.op), inputs, node.shape[1], node.attrs)
        self._members[node] = [Spread(member, node.shape, placements) for member in members]
        return self._members[node][0]

    def _matmul(self, node: Node) -> Spread:
        """Each split is one of the batch, the rows, the columns or the terms, seen as four axes of one array."""
        mesh, (a, b) = self._mesh, node.inputs
        (batch, m, k), n = a.shape, b.shape[2]
        work, shapes = (batch, m, k, n), {"a": (batch, m, k, 1), "b": (batch, 1, k, n), "c": (batch, m, 1, n)}
        axes = {"a": (0, 1, 2), "b": (0, 2, 3), "c": (0, 1, 3)}
        wishes = [mesh.carried(self._spreads[x].placements, shapes[y], work, axes[y]) for x, y in ((a, "a"), (b, "b"))]
        splits = mesh.joined(*(wishes if a.size >= b.size else wishes[::-1]))
        of_a, of_b, of_c = (mesh.carried(splits, work, shapes[x], axes[x]) for x in "abc")
        operands = [x._replace(node=as_operand(x.node)) for x in (self._moved(a, of_a), self._moved(b, of_b))]
        return self._copy(node, operands, tuple(_SUM if x and not y else y for x, y in zip(splits, of_c, strict=True)))

    def _gather(self, node: Node) -> Spread:
        mesh, (source, index) = self._mesh, node.inputs
        others = [axis for axis in range(len(node.shape)) if axis != node.attrs.axis]
        of_source = mesh.carried(self._spreads[source].placements, source.shape, node.shape, others)
        placements = mesh.joined(self._spreads[index].placements, of_source)
        of_source = mesh.carried(placements, node.shape, source.shape, others)
        return self._copy(node, [self._moved(source, of_source), self._moved(index, placements)], placements)

    def _call(self, node: Node) -> Spread:
        mesh, op, shapes = self._mesh, cast(Opaque, node.op), [result.shape for result in node.attrs.results]
        shared: dict[int, int] = {}  # The axis of the mesh that shares out each axis of the arrays.
        for each in node.inputs if all(x.size for x in node.inputs) else ():
            for weight, count, mesh_axis in mesh.splits(self._spreads[each].placements):
                for axis in range(op.independent_axes(node.attrs)):
                    lengths = [x[axis] for x in shapes] + [x.shape[axis] for x in node.inputs if x.shape[axis] > 1]
                    is_even = all(length % count == 0 for length in lengths)
                    if is_even and weight * count == math.prod(each.shape[axis:]) and each.shape[axis] > 1:
                        shared = {axis: mesh_axis} | shared if mesh_axis not in shared.values() else shared

        def placed(shape: tuple[int, ...]) -> Placements:
            splits = {y: Split(math.prod(shape[x:]) // mesh.sizes[y]) for x, y in shared.items() if shape[x] > 1}
            return tuple(splits.get(mesh_axis) for mesh_axis in range(len(mesh.sizes)))

        inputs = [as_operand(self._moved(each, placed(each.shape)).node) for each in node.inputs]
        results = tuple(x._replace(shape=mesh.local_shape(x.shape, placed(x.shape))) for x in node.attrs.results)
        made = op(inputs, node.attrs._replace(results=results))
        self._members[node] = [Spread(x, shape, placed(shape)) for x, shape in zip(made, shapes, strict=True)]
        return self._members[node][0]


def _partial_result(node: Node, operands: Sequence[object]) -> Partial | None:
    """The parts can stay apart through what is linear in them, and through a change of float type."""
    first = operands[0]
    if node.op in (CAST, CONVERT, COPY) and isinstance(first, Partial):
        source = node.inputs[0].dtype
        is_wide_float = source.is_float and node.dtype.is_float and node.dtype.bits >= 16
        return first if is_wide_float or (source is node.dtype and not source.is_float) else None
    is_linear = set(operands) <= {_SUM, None} and node.op.keeps_partial_sums(tuple(x == _SUM for x in operands))
    return _SUM if is_linear else None
