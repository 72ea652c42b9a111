"""A score or mask graph of `flex_attention`, as a function of traced tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from rockwise.base.errors import UnsupportedError
from rockwise.torch.examples import value_of
from rockwise.torch.lowerings import LOWERINGS


class ScalarGraph:
    """`lower` makes the `LoweredNode` of each of its nodes. `gives` says which of its results are not None."""

    def __init__(self, module: Any, lower: Callable[[Any], Any]) -> None:
        self._lower = lower
        self._graph, (returned,) = module.graph, module.graph.output_node().args
        self.gives = [x is not None for x in (returned if isinstance(returned, tuple | list) else [returned])]
        calls = [x for x in module.graph.nodes if x.op == "call_function"]
        self.is_always_true = [x.target for x in calls] == [torch.ops.aten.new_ones.default]

    @functools.cached_property
    def _lowered(self) -> tuple[Any, dict[Any, Any]]:
        """PyTorch traced it on a score in the dtype of the queries, but runs it on one in f32."""
        graph = torch.fx.Graph()
        graph.output(graph.graph_copy(self._graph, {}))
        first = next(iter(graph.nodes))
        with value_of(first).fake_mode, torch.no_grad():
            first.meta["val"] = value_of(first).float() if value_of(first).is_floating_point() else value_of(first)
            for node in (x for x in graph.nodes if x.op not in ("placeholder", "output")):
                if node.op != "call_function":
                    raise UnsupportedError("its score or mask function holds a constant tensor")
                arguments, keywords = torch.fx.map_arg((node.args, node.kwargs), value_of)
                node.meta["val"] = node.target(*arguments, **keywords)
        calls = [x for x in graph.nodes if x.op == "call_function"]
        if missing := [x.target for x in calls if x.target not in LOWERINGS and x.target is not operator.getitem]:
            raise UnsupportedError(f"its score or mask function uses {missing[0]}")
        return graph, {node: self._lower(node) for node in calls}

    def __call__(self, *arguments: Any) -> Any:
        graph, lowered = self._lowered
        values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node, each in lowered.items():
            is_lookup = node.target is torch.ops.aten.index.Tensor
            if is_lookup and all(x is not None and not values[x].shape for x in node.args[1]):
                # One axis at a time, so that an index that is a coordinate becomes a view.
                values[node] = functools.reduce(operator.getitem, map(values.get, node.args[1]), values[node.args[0]])
            else:
                values[node] = each.trace(values.__getitem__)
        (returned,) = graph.output_node().args
        return values[returned[0] if isinstance(returned, tuple | list) else returned]
