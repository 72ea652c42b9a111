"""Moves pointwise work on attention's result into its kernel, where that work would be a kernel of its own."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from rockwise.base import dtypes
from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import Size
from rockwise.fusion.placed_nodes import Placed, add_steps, first_write_of_a_kernel, is_pointwise_in
from rockwise.graph import nodes
from rockwise.graph.graph import Graph, Node, users_of
from rockwise.graph.op import Kind
from rockwise.graph.opaque import RESULT, ResultType
from rockwise.graph.primitives import CAST, COPY, VIEW
from rockwise.graph.vectorization import is_elementwise
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.ops.attention.calls import ATTENTION
from rockwise.ops.attention.options import ROW_MAJOR, TOKENS_FIRST
from rockwise.ops.attention.subgraphs import SCORE, Extraction, Subgraph
from rockwise.runtime.memory import row_major_strides
from rockwise.targets.archs import Arch

_MOST_NODES = 48
# What it may read for each row of the result. More would spill, since the accumulator leaves few registers.
_ROW_BYTES, _ROW_BYTES_WITH_WARPGROUPS = 128, 256


class _Epilogue(NamedTuple):
    out: Node
    end: Placed  # By (batch, heads, queries, value size).
    order: tuple[int, ...]  # Of those axes in `end`.
    between: Collection[Node]  # From `out` to `end`.
    operands: Collection[Node]  # The pointwise work that gives its other operands.


def with_attention_epilogues(graph: Graph, arch: Arch) -> Graph:
    live = graph.live_nodes()
    if not (calls := [x for x in live if x.op is ATTENTION and x.attrs.options.lengths != "packed"]):
        return graph
    users, results = users_of(live), {*graph.outputs, *graph.effects, *graph.updates.values()}
    # The call moves to the end of its epilogue, so it may have no other result in use.
    outs = [users[x][0] for x in calls if [y.attrs for y in users[x]] == [0]]
    limit, epilogues = first_write_of_a_kernel(live), (_longest_epilogue(x, users, results) for x in outs)
    updates = set(graph.updates.values())  # The kernel that writes one does the work.
    if not (
        found := {x.end.node: x for x in epilogues if x and x.end.node.number < limit and x.end.node not in updates}
    ):
        return graph

    def replace(node: Node, copy: Node, new: Mapping[Node, Node]) -> Node:
        try:
            return (_call(found[node], new, arch) or copy) if node in found else copy
        except UnsupportedError:  # It is too long.
            return copy

    return graph.rewritten(replace)


def _longest_epilogue(out: Node, users: Mapping[Node, Sequence[Node]], results: Container[Node]) -> _Epilogue | None:
    shape = _shape_of(out)
    source = Placed(out, _in_order(shape, out.inputs[0].attrs.options.order))
    for *between, end in reversed(list(_regions(out, users, results))):
        is_stored = end in results or any(x.op is COPY or x.kind is Kind.CONTRACTION for x in users[end])
        has_work = any(x.op is not VIEW for x in (*between[1:], end))
        fits = end.dtype.is_float and 8 <= end.dtype.bits <= 32 and end.size == out.size
        if not (is_stored and has_work and fits and (end.is_rounded or not users[end])):
            continue
        operands = _work_on_operands(inside := {*between, end}, out)
        for order in (ROW_MAJOR, TOKENS_FIRST) if operands is not None else ():
            if is_pointwise_in(source, placed := Placed(end, _in_order(shape, order)), inside):
                return _Epilogue(out, placed, order, inside, operands or ())
    return None


def _shape_of(out: Node) -> tuple[Size, ...]:
    return tuple(out.shape[out.inputs[0].attrs.options.order.index(axis)] for axis in ROW_MAJOR)


def _in_order(shape: Sequence[Size], order: Sequence[int]) -> StridedMap:
    strides = row_major_strides(tuple(shape[axis] for axis in order))
    return StridedMap.flat(SubAxis(shape[axis], strides[order.index(axis)]) for axis in ROW_MAJOR)


def _regions(out: Node, users: Mapping[Node, Sequence[Node]], results: Container[Node]) -> Iterator[list[Node]]:
    """Ever more of the views and the pointwise work that follow, whenever only the last node is used elsewhere."""
    taken, pending = [out], set(users[out])
    while pending and taken[-1] not in results and len(taken) < _MOST_NODES:
        pending.remove(node := min(pending, key=lambda x: x.number))
        if not (node.op is VIEW or is_elementwise(node)):
            return
        taken.append(node)
        if not pending:
            yield list(taken)
        pending.update(users[node])


def _work_on_operands(between: Collection[Node], out: Node) -> set[Node] | None:
    """None unless it starts from arrays that are in memory anyway. A matmul, for one, takes the work as its own."""
    stored = {nodes.under_views(x)[0] for x in out.inputs[0].inputs}
    pending, found = [x for node in between if node is not out for x in node.inputs], set[Node]()
    while pending:
        node = pending.pop()
        if node in between or node in found or node in stored or node.op is RESULT or node.kind is Kind.SOURCE:
            continue
        if not (node.op is VIEW or is_elementwise(node)) or len(found) > _MOST_NODES:
            return None
        found.add(node)
        pending += node.inputs
    return found


def _call(epilogue: _Epilogue, new: Mapping[Node, Node], arch: Arch) -> Node | None:
    """What stands for the end of the epilogue."""
    out, (end, _), order, between, operands = epilogue
    call, shape = out.inputs[0], _shape_of(out)
    options, extraction, body = call.attrs.options, Extraction(shape, "out_"), {new[x] for x in operands}

    def read(x: Placed) -> int:
        if x.node is out:
            return extraction.step(CAST, out.dtype, extraction.step(SCORE, dtypes.f32))
        return extraction.add_function(nodes.add(VIEW, [new[x.node]], shape, x.node.dtype, x.map), body)

    last = add_steps(extraction, epilogue.end, between, read)
    steps = Subgraph(extraction.steps, last)
    row_bytes = sum(x.dtype.bytes * shape[3] for x in steps.captured if x.is_dense)
    if row_bytes > (_ROW_BYTES_WITH_WARPGROUPS if arch.has_wgmma else _ROW_BYTES):
        return None
    inputs = dict(zip(options.names, map(new.__getitem__, call.inputs), strict=False)) | extraction.arrays
    scalars = dict(zip(options.scalar_names, call.attrs.scalars, strict=True)) | extraction.scalars
    # Without a permutation, the result keeps the order in memory that was asked for.
    options = options._replace(epilogue=steps, order=options.order if order == ROW_MAJOR else order)
    (result,) = ATTENTION.of(inputs, {"out": ResultType(shape, end.dtype)}, options, scalars)
    return nodes.reshape(nodes.permute(result.node, order), end.shape)
