"""A call on shards: plain recipes, with the devices' exchanges between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rockwise.fusion.recipe import Recipe
from rockwise.graph.graph import Graph, Node, reachable
from rockwise.graph.sharding import Exchange, ShardedGraph
from rockwise.runtime.arrays import read_arrays
from rockwise.runtime.memory import Layout, layout_of, row_major_strides
from rockwise.runtime.simulation import Target


class _Stage(NamedTuple):
    recipe: Recipe
    exchanges: list[Exchange]  # Of its first outputs. Any others are kept on this device for later stages.


class ShardedRecipe:
    def __init__(
        self, sharded: ShardedGraph, inputs: Sequence[Layout], aligned: Sequence[bool], target: Target
    ) -> None:
        graph, place = sharded.graph, inputs[0].device
        layouts, self.outputs = list(inputs), sharded.outputs
        arrays = {node: node.detail for node in graph.input_strides if node.detail < len(inputs)}
        pending = list(sharded.exchanges)
        self._stages: list[_Stage] = []
        while True:
            ready = [x for x in pending if all(node in arrays for node in _reads([x.before.node], arrays))]
            pending = [x for x in pending if x not in ready]
            sent = [exchange.before.node for exchange in ready]
            later = reachable([*(x.before.node for x in pending), *graph.outputs, *graph.updates.values()], arrays)
            # Pointwise work is done again where it is needed again, but that would cost too much for these.
            kept = [x for x in reachable(sent, arrays) if x.operation in ("product", "call") and x in later]
            kept = [node for node in kept if node not in arrays]
            part = _part(arrays, sent + kept, {}) if ready else _part(arrays, graph.outputs, graph.updates)
            flags = [*aligned, *[True] * (len(layouts) - len(aligned))]
            self._stages.append(_Stage(Recipe(part, tuple(layouts), flags, place, target), ready))
            if not ready:
                break
            for node in [exchange.after.node for exchange in ready] + kept:
                arrays[node] = len(layouts)
                layouts.append(layout_of(node.shape, row_major_strides(node.shape), node.dtype, place))
        self.structure = tuple(stage.recipe.structure for stage in self._stages)
        self.groups = [group for stage in self._stages for group in stage.recipe.groups]

    def run(self, shards: Sequence[Any], numbers: Sequence[Any], exchange: Callable[[Exchange, Any], Any]) -> list[Any]:
        """`exchange` gives a new row-major array."""
        arrays, outputs = list(shards), list[Any]()
        for recipe, exchanges in self._stages:
            library, leader, stream, addresses, _ = read_arrays(arrays, ["a shard"] * len(arrays))
            outputs = recipe.run(library, leader, stream, addresses, numbers)
            arrays += [*map(exchange, exchanges, outputs), *outputs[len(exchanges) :]]
        return outputs


def _reads(roots: Sequence[Node], arrays: dict[Node, int]) -> list[Node]:
    return [node for node in reachable(roots, arrays) if node.operation == "input"]


def _part(arrays: dict[Node, int], outputs: Sequence[Node], updates: dict[Node, Node]) -> Graph:
    """A graph that computes these nodes from the arrays at hand."""
    part, copies = Graph(), dict[Node, Node]()
    for node in reachable([*outputs, *updates, *updates.values()], arrays):
        if node in arrays:
            copies[node] = part.add("input", [], node.shape, node.dtype, arrays[node])
        else:
            copies[node] = part.add(
                node.operation, [copies[x] for x in node.inputs], node.shape, node.dtype, node.detail
            )
    part.outputs = [copies[node] for node in outputs]
    part.updates = {copies[target]: copies[value] for target, value in updates.items()}
    return part
