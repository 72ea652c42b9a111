"""Lets a kernel write to an input of an ATen graph in place.

PyTorch makes such a call functional: it runs on a clone, which the end of the graph copies back. For a cache of which
the kernel writes one row, those two copies would be nearly all the work.
"""

from __future__ import annotations

import operator
from collections.abc import Container
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, auto_functionalized_v2_dense

from rockwise.torch.examples import value_of
from rockwise.torch.kernel_ops import KERNEL_OPS

_COPY = torch.ops.aten.copy_.default


def call_updating_kernel(op: Any, cloned: tuple[int, ...], /, **arguments: Any) -> Any:
    """Gives the op's results, and then the arrays that it has written."""
    return auto_functionalized_v2_dense(op, cloned, **arguments)


def update_inputs_in_place(module: Any) -> None:
    graph = module.graph
    calls = graph.find_nodes(op="call_function", target=auto_functionalized_v2)
    cloned = {call: set(range(len(call.kwargs["_all_bases"]))) for call in calls if call.args[0] in KERNEL_OPS}
    for copy in graph.find_nodes(op="call_function", target=_COPY):
        if updates := _updates_before(copy, cloned):
            for call, position in updates:
                cloned[call].remove(position)
            copy.replace_all_uses_with(copy.args[1])
            graph.erase_node(copy)
    for call, positions in cloned.items():
        with graph.inserting_before(call):
            direct = graph.call_function(call_updating_kernel, (call.args[0], tuple(positions)), call.kwargs)
        call.replace_all_uses_with(direct, propagate_meta=True)
        graph.erase_node(call)


def _updates_before(copy: Any, calls: Container[Any]) -> list[tuple[Any, int]]:
    """The calls that lead from an input to the value which is copied into it, with its position in each.

    There are none if anything else reads an earlier value, since that reader might be moved past an update.
    """
    (target, value), updates = copy.args[:2], []
    while getattr(value, "target", None) is operator.getitem and (call := value.args[0]) in calls:
        bases, others = call.kwargs["_all_bases"], [x for name, x in call.kwargs.items() if name != "_all_bases"]
        if (position := value.args[1] - (len(value_of(call)) - len(bases))) < 0:
            return []
        if (value := bases[position]) in others or set(value.users) - {call, copy}:
            return []
        updates.append((call, position))
    return updates if value is target and target.op == "placeholder" else []
