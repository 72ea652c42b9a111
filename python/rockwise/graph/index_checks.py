"""A kernel checks only the indices that it uses. Those of a result that is dropped or read in part need more."""

from __future__ import annotations

import math

from rockwise.graph import lookups, nodes
from rockwise.graph.graph import Graph, Node, current_graph
from rockwise.kernels.segment import Bounds


def noting_indices(lookup: Node, indices: Node) -> Node:
    """For a gather or a scatter, and its indices before they were broadcast."""
    if lookup.detail.bounds is not Bounds.FILL and (graph := current_graph.get()) is not None:
        graph.checked_indices[lookup] = indices
    return lookup


def check_unread_indices(graph: Graph) -> None:
    """Each check is one more output, which nobody receives: every index reads itself from a line of its copies."""
    whole = _computed_whole(graph) if graph.checked_indices else set()
    for lookup, indices in graph.checked_indices.items():
        if lookup not in whole:
            column, length = nodes.reshape(indices, [indices.size, 1]), lookup.inputs[0].shape[lookup.detail.axis]
            copies = nodes.broadcast(column, [indices.size, length])
            graph.outputs.append(lookups.gather(copies, column, lookups.Gathering(1, lookup.detail.bounds)))


def _computed_whole(graph: Graph) -> set[Node]:
    """The nodes of which some kernel is sure to compute every element."""
    live = graph.live_nodes()
    whole = {*graph.outputs, *graph.updates.values()}
    whole |= {node for node in live if node.operation in ("stored", "scatter")}
    for node in reversed(live):
        if node in whole and node.size:
            reads_all = node.operation != "gather" and (
                node.operation not in ("view", "pad") or _covers_its_input(node)
            )
            whole.update(node.inputs[:1] * reads_all + node.inputs[1:] * (node.operation != "pad"))
    return whole


def _covers_its_input(view: Node) -> bool:
    return math.prod(x.span[1] - x.span[0] for x in view.detail.sub_axes if x.stride) == view.inputs[0].size
