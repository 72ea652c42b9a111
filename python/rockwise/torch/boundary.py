"""How a compiled graph takes its inputs from PyTorch, and hands its outputs back."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput, IntermediateBaseAOTOutput, PlainAOTOutput
from torch._prims_common import clone_preserve_strides
from torch.utils import _pytree as pytree

from rockwise.torch.examples import value_of

_aten = torch.ops.aten


def watch_for_views(module: Any) -> set[int]:
    """Once Dynamo's graph has been traced, the set holds the positions of the outputs that are views in eager mode."""
    views, output = set[int](), module.graph.output_node()

    def note_views(*outputs: Any) -> None:
        views.update(position for position, x in enumerate(outputs) if isinstance(x, torch.Tensor) and x._is_view())

    with module.graph.inserting_before(output):
        module.graph.call_function(note_views, tuple(pytree.tree_leaves(output.args)))
    module.recompile()
    return views


def detach_false_views(module: Any, views: Collection[int]) -> None:
    """A decomposition may end in a view, and so does an update through one. Autograd lets no one update those."""
    output, detached = module.graph.output_node(), dict[Any, Any]()
    results = list(output.args[0])
    for position, (node, role) in enumerate(zip(results, output.meta.get("desc", ()), strict=False)):
        is_base = role.idx not in views if isinstance(role, PlainAOTOutput) else type(role) is IntermediateBaseAOTOutput
        if is_base and isinstance(node, torch.fx.Node) and _is_view(node):
            if node not in detached:
                with module.graph.inserting_before(output):
                    detached[node] = module.graph.call_function(_aten.detach.default, (node,))
                detached[node].meta["val"] = value_of(node)
            results[position] = detached[node]
    output.args = (tuple(results),)


def _is_view(node: Any) -> bool:
    return getattr((node.args[0] if node.target is operator.getitem else node).target, "is_view", False)


def updated_inputs(joint: Any) -> set[str]:
    """The names of those that PyTorch overwrites once the forward graph has run."""
    roles = joint.graph.output_node().meta.get("desc", ())
    updated = [role.mutated_input for role in roles if isinstance(role, InputMutationAOTOutput)]
    return {node.name for node in joint.graph.find_nodes(op="placeholder") if node.meta.get("desc") in updated}


def save_copies_of(inputs: Collection[str], forward: Any, num_fwd_outputs: int) -> None:
    """The partitioner may save such an input, or a view of it, for a backward pass that needs its old values."""
    graph, output, copies = forward.graph, forward.graph.output_node(), dict[Any, Any]()

    def on_a_copy(node: Any) -> Any:
        if node not in copies:
            copies[node] = node
            if node.name in inputs:
                copies[node] = graph.call_function(clone_preserve_strides, (node,))
                copies[node].meta["val"] = value_of(node)
            elif _shares_memory(node) and (source := on_a_copy(node.args[0])) is not node.args[0]:
                copies[node] = graph.node_copy(node, lambda x: source if x is node.args[0] else x)
        return copies[node]

    with graph.inserting_before(output):
        output.args = ((*output.args[0][:num_fwd_outputs], *map(on_a_copy, output.args[0][num_fwd_outputs:])),)
    forward.recompile()


def _shares_memory(node: Any) -> bool:
    return _is_view(node) or node.target is _aten._unsafe_view.default
