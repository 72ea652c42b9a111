"""Replaces the launches of a stage with one launch of a graph.

The graph is built node by node from packed arguments, so it captures no stream, copies no input and reuses no result.
"""

from __future__ import annotations

from collections.abc import Hashable

from rockwise.runtime.context import DeviceContext, LaunchGraph, Packed
from rockwise.runtime.packing import Template

FEWEST_LAUNCHES = 4  # Launching a graph costs the host as much as a few plain launches.
_PLAIN_CALLS = 2  # A stage that runs only once or twice does not repay the building of a graph.
_MOST_GRAPHS = 4  # For one stream.
_MOST_STREAMS = 16


class Replayer:
    """The graphs of one template. Launches of one graph wait for each other, so each stream has graphs of its own.

    A thread takes a graph out of the table while it uses it. So no lock is needed, and an interrupt cannot leave a
    graph there that is half updated.
    """

    def __init__(self, context: DeviceContext, template: Template) -> None:
        self._context, self._template, self._calls = context, template, 0
        self._graphs: dict[int, dict[Hashable, tuple[LaunchGraph, Packed]]] = {}

    def replay(self, key: Hashable, packed: Packed, stream: int, has_run_before: bool) -> bool:
        """False if the caller has to make the launches itself."""
        self._calls += 1
        if self._calls <= _PLAIN_CALLS or self._context.may_be_capturing(stream):
            return False
        if (graphs := self._graphs.get(stream)) is None:
            if len(self._graphs) >= _MOST_STREAMS:
                self._graphs.clear()
            graphs = self._graphs.setdefault(stream, {})
        if (found := graphs.pop(key, None)) is None:
            found = self._graph_for(packed, graphs, has_run_before), packed
        found[0].launch(stream)
        graphs[key] = found
        return True

    def _graph_for(
        self, packed: Packed, graphs: dict[Hashable, tuple[LaunchGraph, Packed]], has_run_before: bool
    ) -> LaunchGraph:
        """Arguments that come again get a graph of their own. Others take over the one that has waited longest."""
        keys = list(graphs)
        if keys and not (has_run_before and len(keys) < _MOST_GRAPHS) and (oldest := graphs.pop(keys[0], None)):
            graph, before = oldest
            graph.update(packed, self._template.arguments_that_differ(before, packed))
            return graph
        return self._context.build_graph(packed)
