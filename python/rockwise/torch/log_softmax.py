"""Keeps an f32 log-softmax of 16-bit logits out of memory.

A language model's loss takes one over the whole vocabulary, and the partitioner would save it for the backward pass.
The logits are half its size, and with two numbers for each row, pointwise work restores it.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from rockwise.graph.tensor import Tensor
from rockwise.ops.reductions import SOFTMAX, Lines
from rockwise.torch.examples import memory_order, shape_of, value_of
from rockwise.torch.lowerings import LOWERINGS, Kind
from rockwise.torch.lowerings.table import Lowering
from rockwise.torch.saved_values import RECOMPUTED

_aten = torch.ops.aten
_RESHAPES = (_aten.view.default, _aten._unsafe_view.default, _aten.slice.Tensor, _aten.clone.default)
_ALIASES = (_aten.detach.default, _aten.alias.default)


def _max_and_sum(x: torch.Tensor, axis: int) -> tuple[torch.Tensor, torch.Tensor]:
    row_max = x.amax(axis, keepdim=True)
    return row_max, (x - row_max).exp().sum(axis, keepdim=True)


def _lower_max_and_sum(x: Tensor, axis: int) -> list[Tensor]:
    return Lines(x, axis).reduce(SOFTMAX, x.dtype, [0, 0])


torch.library.custom_op("rockwise::softmax_max_and_sum", _max_and_sum, mutates_args=()).register_fake(_max_and_sum)
_MAX_AND_SUM = torch.ops.rockwise.softmax_max_and_sum.default
LOWERINGS[_MAX_AND_SUM] = Lowering(Kind.OTHER, _lower_max_and_sum)


def recompute_wide_log_softmax(joint: Any) -> None:
    for node in joint.graph.find_nodes(op="call_function", target=_aten._log_softmax.default):
        x, axis, widens = node.args
        result, between = value_of(node), []
        while x.target in _RESHAPES or (x.target is _aten._to_copy.default and value_of(x).dtype == result.dtype):
            between.append(x)
            x = x.args[0]
        is_checkpointed = any("recompute" in each.meta for each in (node, *between))
        is_plain = result.ndim and not has_free_unbacked_symbols(result)
        if is_checkpointed or not is_plain or value_of(x).element_size() >= result.element_size():
            continue
        if 0 not in shape_of(result) and not memory_order(value_of(node.args[0])):
            for each in between + _spell_out(node, axis, widens):
                each.meta |= RECOMPUTED


def _spell_out(node: Any, axis: int, widens: bool) -> list[Any]:
    """Gives the new nodes that are as large as the result."""
    graph = node.graph

    def add(target: Any, *arguments: Any, **keywords: Any) -> Any:
        new = graph.call_function(target, arguments, keywords)
        new.meta = node.meta | {"val": target(*torch.fx.map_arg(arguments, value_of), **keywords)}
        return new

    with graph.inserting_before(node), enable_python_dispatcher():
        x = add(_aten._to_copy.default, node.args[0], dtype=value_of(node).dtype) if widens else node.args[0]
        both = add(_MAX_AND_SUM, x, axis)
        row_max, row_sum = (add(operator.getitem, both, position) for position in (0, 1))
        shifted = add(_aten.sub.Tensor, x, row_max)
        result = add(_aten.sub.Tensor, shifted, add(_aten.log.default, row_sum))
    node.replace_all_uses_with(result)
    graph.erase_node(node)
    large = [result]
    for each in large:  # Autograd saves a result as an alias of it.
        large += [user for user in each.users if user.target in _ALIASES]
    return [*large, shifted, *[x] * widens]
