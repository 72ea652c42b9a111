"""Helps the partitioner to choose what the forward pass saves for the backward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

RECOMPUTED = {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}  # As checkpointing marks a node.


def is_backward(node: Any) -> bool:
    """The nodes of a custom backward function have no tag."""
    return node.meta.get("partitioner_tag") not in ("is_forward", "must_be_in_forward")


def skip_detaches_of_saved_values(joint: Any) -> None:
    """Autograd detaches a result that it saves. The partitioner never computes a detach again, so it would store it."""
    for node in reversed(joint.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default)):
        if all(user.op != "output" and is_backward(user) for user in node.users):
            node.replace_all_uses_with(node.args[0])
            joint.graph.erase_node(node)
