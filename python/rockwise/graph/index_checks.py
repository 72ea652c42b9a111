"""A kernel checks only the indices that it uses. Those of a result that is dropped or read in part need more."""

from __future__ import annotations

import math

from rockwise.base.symbolic import Size
from rockwise.graph import lookups, nodes
from rockwise.graph.graph import Graph, Node, current_graph
from rockwise.graph.op import Kind
from rockwise.graph.primitives import ACCUMULATE, COPY, GATHER, PAD, SCATTER, Bounds, Gathering, PartialUpdate

_READ_MEMORY = (Kind.CONTRACTION, Kind.OPAQUE)


def noting_indices(lookup: Node, indices: Node) -> Node:
    """For a gather, a scatter or an accumulation, and its indices before they were broadcast."""
    if lookup.attrs.bounds is not Bounds.FILL and (graph := current_graph.get()) is not None:
        graph.checked_indices[lookup] = indices
    return lookup


def checked(indices: Node, length: Size, bounds: Bounds, places: Node | None = None) -> Node:
    """The same indices. Each reads itself from a line of its copies, and that checks it.

    If `places` is given, each reads at its place instead, and the places are what is checked.
    """
    column, read_at = (nodes.reshape(x, [indices.size, 1]) for x in (indices, places or indices))
    copies = nodes.broadcast(column, [indices.size, length])
    return nodes.reshape(lookups.gather(copies, read_at, Gathering(1, bounds)), indices.shape)


def check_unread_indices(graph: Graph) -> None:
    """Each check is one more output, which nobody receives."""
    whole = _computed_whole(graph) if graph.checked_indices else set()
    for lookup, indices in graph.checked_indices.items():
        if lookup not in whole:
            indexed = lookups.seen_by(lookup.attrs, lookup) if lookup.op is ACCUMULATE else lookup.inputs[0]
            graph.outputs.append(checked(indices, indexed.shape[lookup.attrs.axis], lookup.attrs.bounds))


def _computed_whole(graph: Graph) -> set[Node]:
    """The nodes of which some kernel is sure to compute every element."""
    live = graph.live_nodes()
    whole = {*graph.outputs, *graph.updates.values()}
    whole |= {node for node in live if node.op in (COPY, SCATTER) or isinstance(node.op, PartialUpdate)}
    whole |= {nodes.under_views(x)[0] for node in live if node.kind in _READ_MEMORY for x in node.inputs}
    for node in reversed(live):
        if node in whole and node.size:
            reads_all = node.op is not GATHER and (node.kind is not Kind.VIEW or _covers_its_input(node))
            whole.update(node.inputs[:1] * reads_all + node.inputs[1:] * (node.op is not PAD))
    return whole


def _covers_its_input(view: Node) -> bool:
    return math.prod(x.span[1] - x.span[0] for x in view.attrs.sub_axes if x.stride) == view.inputs[0].size
