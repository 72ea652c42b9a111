"""Writes an ATen graph again, with one call in place of each region."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from rockwise.torch.examples import tensors_in, value_of
from rockwise.torch.lowerings import Kind
from rockwise.torch.regions import REPEATED, Region
from rockwise.torch.steps import FusedPart
from rockwise.torch.support import WHOLE_KERNELS


def with_regions_fused(module: Any, kinds: dict[Any, Kind], regions: Sequence[Region]) -> Any:
    return torch.fx.GraphModule(module, _Rewriter(module.graph, kinds, regions).graph)


def _aligned(tensor: Any) -> Any:
    """A checkpoint that is mapped from its file leaves weights at any address. A CPU reads those; kernels do not."""
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor


class _Rewriter:
    def __init__(self, old: Any, kinds: dict[Any, Kind], regions: Sequence[Region]) -> None:
        self.graph, self._kinds, self._values = torch.fx.Graph(), kinds, dict[Any, Any]()
        self._positions = {node: position for position, node in enumerate(old.nodes)}
        parts = {region.last: self._part(region.members) for region in regions}
        self._wanted = {x for _, inputs in parts.values() for x in inputs}
        self._wanted |= set(
            self._reach([x for node in old.nodes if node not in kinds for x in node.all_input_nodes], [])[1]
        )
        for node in old.nodes:
            if node.target in WHOLE_KERNELS:
                self._values[node] = copy = self.graph.node_copy(node, functools.partial(self._operand, node))
                copy.target = WHOLE_KERNELS[node.target]  # Past the dispatcher, which is slow.
            elif node not in kinds:
                self._values[node] = self.graph.node_copy(node, self._value)
            elif node in parts:
                body, inputs = parts[node]
                self._call(body, inputs, [x for x in body if x in self._wanted])

    def _part(self, members: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        items = [x for member in members for x in member.users if x.target is operator.getitem]
        return self._reach([*members, *items], [*members, *items])

    def _reach(self, roots: Sequence[Any], members: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The members and the repeated nodes that the roots need, in order; and the other nodes that those read."""
        body, inputs, pending = set(), dict[Any, None](), list(roots)
        while pending:
            if (node := pending.pop()) not in members and self._kinds.get(node) not in REPEATED:
                inputs[node] = None
            elif node not in body:
                body.add(node)
                pending += node.all_input_nodes
        ordered = sorted(body, key=self._positions.__getitem__)
        by_first_use = dict.fromkeys(x for node in ordered for x in node.all_input_nodes if x in inputs)
        return ordered, list(by_first_use | inputs)

    def _value(self, node: Any) -> Any:
        """PyTorch makes a view when it needs one, so outputs alias just what they do in eager mode."""
        if node not in self._values and self._kinds[node] is Kind.VIEW:
            self._values[node] = self.graph.node_copy(node, self._value)
        elif node not in self._values:
            assert self._kinds[node] is Kind.CREATION, f"{node} is needed before its region has run"
            self._call(*self._part([node]), [node])
        return self._values[node]

    def _operand(self, reader: Any, node: Any) -> Any:
        """The value, for one of our kernels to read."""
        is_on_host = tensors_in(value_of(node)) and tensors_in(value_of(reader))[0].is_cpu
        return self.graph.call_function(_aligned, (self._value(node),)) if is_on_host else self._value(node)

    def _call(self, body: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if outputs:
            part = FusedPart(inputs, body, outputs)
            results = self.graph.call_function(part, tuple(self._operand(outputs[0], x) for x in part.inputs))
            for position, node in enumerate(outputs):
                self._values[node] = self.graph.call_function(operator.getitem, (results, position))
