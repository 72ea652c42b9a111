"""Under checkpointing, a custom op runs again from the generators' old states, as in eager mode.

It may draw without saying so. To save its results, as those of a known draw are, would undo the checkpoint.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx.node import has_side_effect

from rockwise.torch.eager import run_eagerly
from rockwise.torch.examples import tensors_in, value_of


def generator_state(device: Any) -> Any:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


@has_side_effect
def _swap_state(device: Any, state: Any) -> Any:
    old = generator_state(device)
    if device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)
    return old


def _replayed(states: Any, op: Any, arguments: Any, keywords: Any) -> Any:
    """The partitioner may call it on fake tensors, to estimate its cost."""
    return op(*arguments, **keywords)


def _keep(result: Any) -> None:
    """Holds the op in the forward pass, where it advances the generators."""


def make_replayable(node: Any) -> list[Any]:
    """The op becomes a pure function of the states. The result is the new nodes, which are effects."""
    graph, states = node.graph, []
    values = [x for each in (node, *node.all_input_nodes) for x in tensors_in(value_of(each))]
    for device in dict.fromkeys([torch.device("cpu"), *(x.device for x in values if x.is_cuda)]):
        with graph.inserting_before(node):
            states.append((device, state := graph.call_function(generator_state, (device,))))
        state.meta["val"] = _example_state(device, detect_fake_mode(values))
    node.target, node.args, node.kwargs = _replayed, (states, node.target, node.args, node.kwargs), {}
    with graph.inserting_after(node):
        keeper = graph.call_function(_keep, (node,))
    keeper.meta["val"] = value_of(states[0][1])  # Any tensor will do.
    effects = [*(state for _, state in states), keeper]
    for effect in effects:
        effect.meta["partitioner_tag"] = "is_forward"
    return effects


def _example_state(device: Any, fake_mode: Any) -> Any:
    size = run_eagerly(lambda: len(generator_state(device)))
    with fake_mode:
        return torch.empty(size, dtype=torch.uint8, device="cpu")


def restore_replayed(module: Any, is_backward: bool) -> None:
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=_keep):
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=_replayed):
        states, *call = node.args
        with graph.inserting_before(node):
            current = [(x, graph.call_function(_swap_state, (x, state))) for x, state in states if is_backward]
            restored = graph.call_function(*call)
            for pair in current:
                graph.call_function(_swap_state, pair)
        restored.meta = node.meta
        node.replace_all_uses_with(restored)
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=generator_state):
        if not node.users:
            graph.erase_node(node)
